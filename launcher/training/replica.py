"""One rank's copy of what is trained: the model at its precision, and its optimizers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.data.loader import Step
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal
from launcher.memory import reuse_freed_memory
from launcher.parallel.buffer_sync import BufferSync
from launcher.precision.diagnose.trace import diagnose
from launcher.precision.levels import Precision
from launcher.training.metrics import LossFunction, call_loss
from launcher.training.optimizer import ManagedOptimizer
from launcher.training.step import Riders, Rig, StepResult, take_step
from launcher.training.weights import Weights


class Replica:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Mapping[str, torch.optim.Optimizer],
        schedulers: Mapping[str, Any],
        context: Context,
        config: Config,
    ) -> None:
        self.model, self.context = model, context
        reuse_freed_memory()
        held = {id(p): p for each in optimizers.values() for group in each.param_groups for p in group["params"]}
        precision = Precision(config.amp, context.device)
        self.weights = Weights(model, precision, held, context)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        sparse = any(getattr(module, "sparse", None) is True for module in model.modules())
        self.learners = {
            name: ManagedOptimizer(
                optimizer, schedulers.get(name), names, self.weights.masters, context, config, sparse
            )
            for name, optimizer in optimizers.items()
        }
        synchronised = context.size > 1 and any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules())
        buffers = BufferSync(model, context, ordered=config.reproducible)
        self.rig = Rig(model, context, precision, buffers, config, synchronised, len(optimizers) > 1)
        self._others = {
            name: [held[key] for key in held.keys() - set(map(id, learner.parameters))]
            for name, learner in self.learners.items()
        }
        self._left_out = {names[id(p)]: p for p in model.parameters() if not p.requires_grad and id(p) not in held}

    def step(self, name: str, step: Step, loss: LossFunction, riders: Riders = tuple) -> tuple[StepResult, list[float]]:
        """One update by the named optimizer. The other optimizers' parameters get no gradients from it."""
        learner = self.learners[name]
        paused = [parameter.requires_grad_(False) for parameter in self._others[name] if parameter.requires_grad]
        try:
            result, agreed = take_step(self.rig, learner, step, loss, riders)
        finally:
            for parameter in paused:
                parameter.requires_grad_(True)
        for left_out, parameter in self._left_out.items():
            if parameter.grad is not None:
                raise TrainingError(
                    f"{left_out} was frozen at the start, so no optimizer has it, and now it has a gradient.\n"
                    "  To train it from a later step on, list it in the optimizer's parameter groups."
                )
        return result, agreed

    def check_skips(self, name: str, step: Step, loss: LossFunction, result: StepResult) -> None:
        """Raises on all ranks once `amp.max_skips` is reached, with the cause that a replay finds."""
        scale, overflow = self.learners[name].scale, result.overflow
        if not (scale.exhausted and overflow):
            return
        ranks = overflow["ranks"]
        with self.context.heartbeat.long_timeout():
            replays = ranks[:1] == [self.context.rank] and not self.rig.every_rank_must_run
            cause = "".join(self.context.gather(self._replay(step, loss, result) if replays else ""))
        where = f"on rank {', rank '.join(map(str, ranks[:8]))}" if ranks else "only in the sum over the ranks"
        what = "the loss itself was NaN or infinite" if overflow["loss_nonfinite"] else "the gradient was not finite"
        hit = f" First hit: {', '.join(overflow['parameters'])}." if overflow["parameters"] else ""
        whose = f" of {name}" if len(self.learners) > 1 else ""
        lines = [
            f"{scale.skips_in_a_row} steps{whose} in a row were skipped, up to step {step.number}, "
            f"which is amp.max_skips={scale.amp.max_skips}.",
            f"At loss scale {result.loss_scale:g}, {what} {where}.{hit}",
            *cause.splitlines(),
        ]
        raise TrainingError("\n  ".join(lines))

    def _replay(self, step: Step, loss: LossFunction, result: StepResult) -> str:
        lift = 1 if self.rig.config.amp.level == "O3" else step._micro_batches_a_batch
        for micro in (micro for batch in step._batches for micro in batch.turns if micro):

            def run(micro: Any = micro) -> torch.Tensor:
                seed_generators(micro.seed, self.context.device)
                return call_loss(loss, self.model, micro.on(self.context.device))[0]

            scale = result.loss_scale * max(1.0, lift * micro.count / result.count)
            if cause := diagnose(self.model, self.rig.precision, run, scale):
                return cause
        return ""

    def averages(self) -> dict[int, torch.Tensor]:
        """The EMA of each trained parameter, by its `id`. Empty without `ema.decay`."""
        pairs = (pair for each in self.learners.values() for pair in zip(each.parameters, each.ema or (), strict=False))
        return {id(parameter): average for parameter, average in pairs}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model in eval mode, with its EMA if it has one. Afterwards it is as it was."""
        modes = [(module, module.training) for module in self.model.modules()]
        averages = self.averages()
        live = [(p.detach(), p.detach().clone(), averages[id(p)]) for p in self.model.parameters() if id(p) in averages]
        self.rig.buffers.begin()
        self.model.eval()
        for weight, _, average in live:
            weight.copy_(average)
        try:
            yield
        finally:
            for weight, saved, _ in live:
                weight.copy_(saved)
            self.rig.buffers.restore()
            # A module's own train() may do more than set the flag.
            self.model.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def load(self, model: dict[str, Any], ranks: list[dict[str, Any]], source: Path) -> None:
        """Takes the weights, and the learners' state from every rank that saved."""
        self.weights.load(model, source)
        shared = ranks[0]["learners"]
        try:
            if list(shared) != list(self.learners):
                raise ValueError(f"It has {', '.join(shared)}, and now there are {', '.join(self.learners)}")
            for name, learner in self.learners.items():
                learner.load_state(
                    shared[name], [piece for rank in ranks for piece in rank["optimizers"].get(name, ())]
                )
        except ValueError as error:
            fix = "Build the optimizers as they were, or start a new run with init_from=."
            raise refusal(f"the optimizers in {source} do not fit", f"{error}.", fix) from None

    def close(self) -> None:
        self.rig.precision.close()
