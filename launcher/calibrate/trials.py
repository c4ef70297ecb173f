"""Running a job's steps at any precision, on copies of its fp32 weights. No weight is updated."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from launcher.checks.overflow.replays import bare_loss
from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.config.amp import AMPConfig
from launcher.data.batches import MicroBatch, StepData
from launcher.engine.engine import Engine
from launcher.engine.step import accumulation_scale, loss_weights
from launcher.precision.diagnose.isolation import frozen, isolated, restoring_attributes
from launcher.precision.diagnose.recorder import OpRecord
from launcher.precision.diagnose.replay import record_ops
from launcher.precision.levels import Precision

LOSS, NORM = f"{OUTPUT}loss", f"{GRADIENT}(norm)"


@dataclass(frozen=True, eq=False)
class Pass:
    """One phase's loss on one micro-batch. `share` is its part of the step's loss, which is scaled by `factor`."""

    phase: str
    micro: MicroBatch
    share: float
    factor: int


class Trials:
    """`engine` has the model in fp32, on one slot."""

    def __init__(self, engine: Engine, recipe: Any) -> None:
        self._engine, self._recipe = engine, recipe
        self.model = engine.model

    def passes(self, step: StepData) -> list[list[Pass]]:
        """The step's passes, by phase. A step without items has none."""
        settings = self._engine.settings
        pairs = zip(step.micro_steps, loss_weights(settings, step, 1), strict=True)
        shares = [(micro, share) for micro, share in pairs if micro]
        factor = accumulation_scale(settings, step)
        return [[Pass(phase, *each, factor) for each in shares] for phase in self._engine.phases if shares]

    @contextmanager
    def at(self, amp: AMPConfig) -> Iterator[Precision]:
        """Inside, the model has copies of its weights at this precision. The other methods need it."""
        device = self._engine.context.device
        with isolated(self.model, device, widen=True), closing(Precision(amp, device)) as precision:
            precision.apply(self.model)
            yield precision

    def loss(self, each: Pass) -> torch.Tensor:
        """Call it inside `precision.forward()`."""
        with restoring_attributes(self._recipe):
            return bare_loss(self._engine, self._engine.loss_function(each.phase), each.micro)

    def ops(self, precision: Precision, each: Pass) -> list[OpRecord]:
        return record_ops(self.model, precision, partial(self.loss, each))

    def backward(self, precision: Precision, each: Pass, scale: float) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The pass's loss, and the gradients that a step at this loss scale would get from it."""
        trained, named = self._engine.trained_names(each.phase), dict(self.model.named_parameters())
        with frozen(parameter for name, parameter in named.items() if name not in trained):
            with precision.forward():
                loss = self.loss(each)
            if loss.requires_grad:
                (loss * (scale * each.factor * each.share)).backward()
        gradients = {name: p.grad.to_dense() for name, p in named.items() if p.grad is not None}
        self.model.zero_grad()
        return loss.detach(), gradients

    def step(self, amp: AMPConfig, passes: Sequence[Pass]) -> Snapshot:
        """The loss and the unscaled gradients of one phase's step, on the CPU."""
        scale = amp.init_scale if amp.enabled and amp.init_scale else 1.0
        total, sums = 0.0, dict[str, torch.Tensor]()
        with self.at(amp) as precision:
            for each in passes:
                loss, gradients = self.backward(precision, each, scale)
                total += loss.item() * each.share
                for name, gradient in gradients.items():
                    wide = gradient.to("cpu", torch.promote_types(gradient.dtype, torch.float32)) / (
                        scale * each.factor
                    )
                    sums[GRADIENT + name] = wide + sums.get(GRADIENT + name, 0)
        norm = torch.tensor([float(gradient.norm()) for gradient in sums.values()]).norm()
        return Snapshot(0, sums | {LOSS: torch.tensor(total), NORM: norm})
