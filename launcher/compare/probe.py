"""The comparer's task in an engine's workers: take steps when told to, and show what they did."""

import math
import pickle
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch

from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.config.amp import AMPConfig
from launcher.config.schema import Config
from launcher.data.loader import Step
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.structure import map_tensors
from launcher.training.assembly import Assembly
from launcher.training.evaluate import evaluate_without_gradients
from launcher.training.metrics import MetricSums
from launcher.training.recipe import Recipe
from launcher.training.step import StepResult


@dataclass(frozen=True)
class Orders:
    """`retake`: a step that overflows while the default scale is finding its level is taken again at the lower one."""

    address: str
    evaluates: bool
    gradients: bool
    outputs: bool
    retake: bool
    packed_data: bytes | None = None


def run_probe(recipe: Recipe, config: Config, context: Context, orders: Orders) -> dict[str, Any]:
    """Gets whether tensors are wanted, and weights to start from. Answers with a snapshot, or no bytes at the end."""
    with context.heartbeat.long_timeout():
        probe = Probe(recipe, config, context, orders)
        line = Client(orders.address, "AF_UNIX") if context.rank == 0 else None
    snapshot: Snapshot | None = Snapshot(0, probe.state(), buffers=probe.buffers)

    def exchange() -> Any:
        assert line is not None
        line.send_bytes(snapshot.to_bytes() if snapshot else b"")
        return line.recv()

    while True:
        # All ranks wait here, so that an engine whose turn it is not computes nothing.
        with context.heartbeat.long_timeout():
            wanted, weights = context.run_on_rank_0(exchange)
        if weights:
            probe.job.replica.weights.load(
                probe.job.replica.weights.state()[1] | Snapshot.from_bytes(weights).tensors, Path("the baseline")
            )
        snapshot = probe.advance(wanted)


class Probe:
    def __init__(self, recipe: Recipe, config: Config, context: Context, orders: Orders) -> None:
        if orders.packed_data is not None:
            dataset, collate = pickle.loads(orders.packed_data)
            vars(recipe)["dataset"] = lambda split: dataset
            vars(recipe).update({"collate": collate} if collate else {})
        self.job, self._orders, self._context = Assembly(recipe, config, context), orders, context
        model = self.job.replica.model
        self.buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        self._outputs: dict[tuple[int, int], dict[str, torch.Tensor]] = {}
        # A container of several models has no forward of its own.
        roots = dict(model.named_children()) if isinstance(model, torch.nn.ModuleDict) else {"model": model}
        for name, root in roots.items() if orders.outputs else ():
            root.register_forward_hook(partial(self._note_output, name))
        if orders.evaluates and self.job.validation is None:
            raise refusal("an Evaluator", 'Its dataset("validation") is None.', "Give it data through `loaders`.")
        if orders.evaluates and self.job.validation:
            self.job.validation._shuffle = False
            self._held_out = iter(self.job.validation)

    def state(self) -> dict[str, torch.Tensor]:
        return self.job.replica.weights.state()[0]

    def advance(self, wanted: bool) -> Snapshot | None:
        step = next(self._held_out, None) if self._orders.evaluates else self.job.next_step()
        if step is None:
            return None
        self._outputs = {}
        tensors, facts = self._evaluate(step) if self._orders.evaluates else self._train(step, wanted)
        if wanted:
            tensors = self.state() | tensors | self._joined_outputs()
        examples = sum(batch.examples for batch in step._batches)
        return Snapshot(step.number, tensors if wanted else {}, examples, buffers=self.buffers, **facts)

    def _train(self, step: Step, wanted: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        job, retaken, tensors = self.job, [], {}
        amp = job.config.amp
        finds_its_level = amp.dynamic_loss_scaling and amp.init_scale == AMPConfig.default().init_scale

        def again(phase: str, result: StepResult) -> bool:
            learner, prefix = job.replica.learners[phase], f"{phase}." if len(job.phases) > 1 else ""
            may_pass = (
                result.loss_scale > amp.min_scale and math.isfinite(result.loss or 0) and not learner.scale.exhausted
            )
            if result.skipped and self._orders.retake and finds_its_level and may_pass:
                retaken.append(result.loss_scale)
                return True
            if wanted and result.count and not result.skipped:
                if self._orders.gradients:
                    tensors.update(
                        {
                            GRADIENT + name: value.float() if value.element_size() < 4 else value.clone()
                            for name, value in learner.gradients().items()
                        }
                    )
                    tensors[f"{GRADIENT}{prefix}(norm)"] = torch.tensor(result.grad_norm)
                if self._orders.outputs:
                    tensors[f"{OUTPUT}{prefix}loss"] = torch.tensor(result.loss)
            return False

        step, results, _ = job.train(step, again=again)
        job.check_skips(step, results)
        worst = max(results.values(), key=lambda result: result.skipped)
        return tensors, {"skipped": worst.skipped, "loss_scale": worst.loss_scale, "retaken": retaken}

    def _evaluate(self, step: Step) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tally, replica = MetricSums(), self.job.replica
        with replica.evaluating():
            for micro in (micro for batch in step._batches for micro in batch.turns if micro):
                tally.add(*evaluate_without_gradients(replica.rig, self.job.validation_loss, micro), micro.count)
            tally.settle([])
        total, items = self._context.sum(tally.sums.get("loss", [0.0, 0]))
        return {f"{OUTPUT}loss": torch.tensor(total / items)} if items else {}, {}

    def _note_output(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        micro, found = self.job.replica.rig.running, []
        assert micro is not None
        map_tensors(lambda tensor: found.append(tensor.detach().cpu()) or tensor, output)  # type: ignore[func-returns-value]
        kept = self._outputs.setdefault((micro.offset, micro.seed), {})
        kept.update({f"{OUTPUT}{name}" + (f".{index}" if len(found) > 1 else ""): t for index, t in enumerate(found)})

    def _joined_outputs(self) -> dict[str, torch.Tensor]:
        """Each output of the step's micro-batches, in the order of the data."""
        if not self._orders.outputs:
            return {}
        parts: dict[str, list[torch.Tensor]] = {}
        every = {place: kept for own in self._context.gather_on_rank_0(self._outputs) for place, kept in own.items()}
        for place in sorted(every):
            for key, tensor in every[place].items():
                parts.setdefault(key, []).append(torch.atleast_1d(tensor))
        return {
            key: torch.cat(own if len({part.shape[1:] for part in own}) == 1 else [part.flatten() for part in own])
            for key, own in parts.items()
        }
