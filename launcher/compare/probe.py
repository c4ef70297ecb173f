"""What the workers of a compared job run. They take one step per request, and answer with a snapshot of it."""

import itertools
import math
import pickle
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.build.engine import build_engine, validation_loss
from launcher.checks.overflow.watch import OverflowWatch
from launcher.compare.same_draws import SameDraws
from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.config.amp import AMPConfig
from launcher.config.schema import Config
from launcher.data.batches import StepData
from launcher.distributed.context import Context
from launcher.engine.batch_loss.functions import wrapped
from launcher.errors import refusal
from launcher.evaluation.scoring import scorer_for
from launcher.structure import map_tensors
from launcher.training.hooks.caller import HookCaller


@dataclass(frozen=True)
class Orders:
    """What the comparer wants from a job's workers."""

    address: str  # of the comparer's socket
    evaluates: bool  # run validation batches in place of training steps
    gradients: bool
    outputs: bool
    retake: bool  # repeat a step that overflows while the default loss scale is still coming down
    same_draws: bool = False  # draw the same random numbers in every dtype and on every device
    packed_data: bytes | None = None  # a pickled dataset and collate function, to use in place of the recipe's


def run_probe(recipe: Recipe, config: Config, context: Context, orders: Orders) -> dict[str, Any]:
    """Serves the comparer's requests.

    A request says whether tensors are wanted, and may have weights to start from. The answer is a snapshot, or empty
    bytes when the data have ended.
    """
    with context.heartbeat.long_timeout():
        probe = Probe(recipe, config, context, orders)
        connection = Client(orders.address, "AF_UNIX") if context.rank == 0 else None
    snapshot: Snapshot | None = Snapshot(0, probe.state(), buffers=probe.buffers)

    def answer_and_receive() -> Any:
        assert connection is not None
        connection.send_bytes(snapshot.to_bytes() if snapshot else b"")
        return connection.recv()

    while True:
        # All ranks wait here, so that this job uses no CPU while the comparer runs another.
        with context.heartbeat.long_timeout():
            wanted, weights = context.run_on_rank_0(answer_and_receive)
        if weights:
            probe.load_weights(Snapshot.from_bytes(weights).tensors)
        snapshot = probe.advance(wanted)


class Probe:
    """Runs a recipe step by step on one rank, and collects its weights, gradients and outputs."""

    def __init__(self, recipe: Recipe, config: Config, context: Context, orders: Orders) -> None:
        if orders.packed_data is not None:
            dataset, collate = pickle.loads(orders.packed_data)
            vars(recipe)["dataset"] = lambda split: dataset
            vars(recipe).update({"collate": collate} if collate else {})
        self._orders, self._context = orders, context
        # It stays installed until the worker ends.
        self._draws = SameDraws(context.device, config.compile) if orders.same_draws else None
        self._engine, self._data = build_engine(recipe, config, context)
        self._overflows = OverflowWatch(self._engine)
        if self._draws:
            for phase in self._engine.phases.values():
                phase.compiled_loss = wrapped(phase.compiled_loss, self._draws.watch)
        self._validation_loss = validation_loss(recipe, self._engine)
        self._hooks = HookCaller(recipe, self._engine)
        self._hooks.start(self._data)
        model = self._engine.model
        self.buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        self._outputs: dict[tuple[int, int], dict[str, torch.Tensor]] = {}
        # A container of several models has no forward of its own.
        roots = dict(model.named_children()) if isinstance(model, torch.nn.ModuleDict) else {"model": model}
        for name, root in roots.items() if orders.outputs else ():
            root.register_forward_hook(partial(self._keep_output, name))
        if orders.evaluates:
            if self._data.validation is None:
                raise refusal("an Evaluator", 'Its dataset("validation") is None.', "Give it data through `loaders`.")
            # Of several sets, the first is used, as for the objective. `validate.batches` may exceed its one epoch.
            first_set = next(iter(self._data.validation.values()))
            self._validation_steps = itertools.takewhile(lambda step: step.epoch == 0, first_set)

    def state(self) -> dict[str, torch.Tensor]:
        return self._engine.whole_weights()

    def load_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        self._engine.load_model_state(self._engine.model_state()[1] | tensors, Path("the baseline"))

    def advance(self, wanted: bool) -> Snapshot | None:
        step = next(self._validation_steps, None) if self._orders.evaluates else self._data.next_step()
        if step is None:
            return None
        self._outputs = {}
        tensors, facts = self._evaluate(step) if self._orders.evaluates else self._train(step, wanted)
        if wanted:
            tensors = self.state() | tensors | self._joined_outputs()
        facts["unequal_draws"] = sorted(self._draws.unequal) if self._draws else []
        return Snapshot(step.number, tensors if wanted else {}, step.examples, buffers=self.buffers, **facts)

    def _train(self, step: StepData, wanted: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        engine, amp = self._engine, self._engine.settings.amp
        retaken: list[float] = []
        tensors: dict[str, torch.Tensor] = {}
        has_default_scale = amp.dynamic_loss_scaling and amp.init_scale == AMPConfig.default().init_scale

        def after_phase(name: str, result: StepResult) -> bool:
            """Returns whether to repeat the phase."""
            scale_can_drop = result.loss_scale > amp.min_scale and not engine.loss_scale(name).exhausted
            lower_scale_may_help = result.skipped and scale_can_drop and math.isfinite(result.loss or 0)
            if self._orders.retake and has_default_scale and lower_scale_may_help:
                retaken.append(result.loss_scale)
                return True
            if wanted and result.count and not result.skipped:
                tensors.update(self._phase_tensors(name, result))
            return False

        self._hooks.run.begin_step(step)
        self._hooks.call("before_step")
        step, results, _ = engine.train_step(step, self._data.halve_micro_batches, repeat=after_phase)
        self._overflows.check(step, results)
        self._hooks.run.results, self._hooks.run.position = results, self._data.train.position
        self._hooks.call("after_step", next(reversed(results.values())))
        worst = max(results.values(), key=lambda result: result.skipped)
        return tensors, {"skipped": worst.skipped, "loss_scale": worst.loss_scale, "retaken": retaken}

    def _phase_tensors(self, name: str, result: StepResult) -> dict[str, torch.Tensor]:
        tensors, prefix = {}, f"{name}." if len(self._engine.phases) > 1 else ""
        if self._orders.gradients:
            for parameter, gradient in self._engine.gradients(name).items():
                tensors[GRADIENT + parameter] = gradient.float() if gradient.element_size() < 4 else gradient.clone()
            tensors[f"{GRADIENT}{prefix}(norm)"] = torch.tensor(result.grad_norm)
        if self._orders.outputs:
            tensors[f"{OUTPUT}{prefix}loss"] = torch.tensor(result.loss)
        return tensors

    def _evaluate(self, step: StepData) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        scorer = scorer_for(self._engine, self._validation_loss)
        with self._engine.evaluating():
            for micro in map(self._engine.made, step.local_micro_batches()):
                if micro.count:
                    scorer.add(micro)
            scorer.end_group()
        total, items = self._context.sum(scorer.sums.totals.get("loss", [0.0, 0]))
        return {f"{OUTPUT}loss": torch.tensor(total / items)} if items else {}, {}

    def _keep_output(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        micro, found = self._engine.runner.current_micro_batch, []
        if micro is None or self._hooks.running:  # A hook has called the model.
            return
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
