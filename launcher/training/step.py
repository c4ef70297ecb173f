"""The step: count, accumulate, reduce, agree, unscale, clip, update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.data.loader import Step
from launcher.data.micro_batches import MicroBatch
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.parallel.buffer_sync import BufferSync
from launcher.precision.levels import Precision
from launcher.training.metrics import LossFunction, MetricSums, call_loss
from launcher.training.optimizer import ManagedOptimizer

Riders = Callable[[], Sequence[float]]


@dataclass(frozen=True)
class StepResult:
    """What a step did. It is the same on all ranks. `loss` and `grad_norm` are None for a step of no items."""

    loss: float | None
    count: int
    lr: float | None
    grad_norm: float | None
    loss_scale: float
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    overflow: dict[str, Any] | None = None


@dataclass
class Rig:
    """What all of a model's optimizers work with."""

    model: torch.nn.Module
    context: Context
    precision: Precision
    buffers: BufferSync
    config: Config
    every_rank_must_run: bool
    gradient_is_optional: bool
    metric_names: list[str] = field(default_factory=lambda: ["loss"])
    running: MicroBatch | None = None  # for hooks on the model, which are not told what they see

    def evaluate(self, loss_function: LossFunction, micro: MicroBatch) -> tuple[torch.Tensor, Any]:
        self.running = micro
        seed_generators(micro.seed, self.context.device)
        with self.precision.forward():
            return call_loss(loss_function, self.model, micro.on(self.context.device))


class OutOfMemory(Exception):
    """Raised on all ranks when any ran out of memory under `micro_batch_size=auto`. The step changed nothing."""


@dataclass(frozen=True)
class _Agreed:
    means: dict[str, float]
    norm: float
    used: list[bool]
    riders: list[float]
    own_loss_is_finite: bool


def take_step(
    rig: Rig, learner: ManagedOptimizer, step: Step, loss_function: LossFunction, riders: Riders = tuple
) -> tuple[StepResult, list[float]]:
    """One update. `riders` are summed over the ranks along with the overflow decision, and returned."""
    count, lr, scale = sum(batch.count for batch in step._batches), learner.lr, learner.scale.value
    if count == 0:
        return StepResult(None, 0, lr, None, scale), rig.context.sum(riders())
    # Each mean is weighted as if its batch were its own to average, and the sum is divided afterwards, in fp32. Small
    # fp16 gradients so survive, and overflow does not depend on the slots. O3 has no fp32 to divide in.
    lift = 1 if rig.config.amp.level == "O3" else step._micro_batches_a_batch

    def gradient(riders: Riders = tuple) -> tuple[_Agreed, float]:
        tally, fits = _accumulate(rig, learner, step, loss_function, scale * lift, count)
        summed, used = learner.exchange.reduce()
        agreed = _agree(rig, tally, learner.partial_norms(summed), used, fits, riders)
        norm = agreed.norm / (scale * lift)
        if math.isfinite(norm + agreed.means["loss"]):
            limit = rig.config.clip_norm
            clip = limit / norm if limit is not None and norm > limit else 1.0
            learner.set_gradients(learner.exchange.scaled(clip / (scale * lift)), agreed.used)
        return agreed, norm

    def closure() -> float:
        learner.refresh()
        rig.buffers.restore()
        return gradient()[0].means["loss"]

    rig.buffers.begin()
    agreed, norm = gradient(riders)
    metrics = dict(agreed.means)
    loss = metrics.pop("loss")
    if not math.isfinite(norm + loss):
        rig.buffers.restore()
        learner.scale = learner.scale.update(overflowed=True)
        overflow = _place_overflow(rig, learner, agreed.own_loss_is_finite)
        return StepResult(loss, count, lr, norm, scale, True, metrics, overflow), agreed.riders
    if any(agreed.used):
        # An optimizer that draws noise must draw the same on all ranks.
        seed_generators(derive_seed(rig.config.seed, "update", step.number), rig.context.device)
        learner.update(closure)
        learner.scale = learner.scale.update(overflowed=False)
    rig.buffers.commit()
    return StepResult(loss, count, lr, norm, scale, False, metrics), agreed.riders


def _accumulate(
    rig: Rig, learner: ManagedOptimizer, step: Step, loss_function: LossFunction, scale: float, count: int
) -> tuple[MetricSums, bool]:
    """Runs this rank's micro-batches. Returns their tally, and whether they fitted in memory."""
    tally, fits, exchange = MetricSums(), True, learner.exchange
    averaged = rig.config.average_aggregated_gradients
    turns = [(micro, count if averaged else batch.count) for batch in step._batches for micro in batch.turns]
    exchange.begin()
    for turn, (micro, total) in enumerate(turns, 1):
        if micro is None and rig.every_rank_must_run:
            raise TrainingError(
                f"Step {step.number} leaves a slot idle, and synchronised BatchNorm needs them all. Use drop_last=true "
                "and a batch that gives every slot as many micro-batches, each with items."
            )
        try:
            weighted = None
            if micro is not None and fits:
                loss, metrics = rig.evaluate(loss_function, micro)
                tally.add(loss, metrics, micro.count)
                weight = scale * micro.count / total
                weighted = _with_gradient(rig, loss if weight == 1.0 else loss * weight)
            exchange.backward(weighted, last=turn == len(turns))
        except (RuntimeError, MemoryError) as error:
            if rig.config.micro_batch_size != "auto" or not is_out_of_memory(error):
                raise
            fits = False
            exchange.backward(None, last=turn == len(turns))
        rig.buffers.after_turn(ran=micro is not None)
        rig.context.heartbeat.beat()
    return tally, fits


def _with_gradient(rig: Rig, loss: torch.Tensor) -> torch.Tensor | None:
    if not loss.requires_grad and not rig.gradient_is_optional:
        raise TrainingError(
            "loss() returned a tensor that does not depend on any trained parameter. "
            "Look for a .detach(), .item() or torch.no_grad() on its way."
        )
    return loss if loss.requires_grad else None


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and the CUDA libraries raise a plain RuntimeError.
    texts = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)


def _agree(
    rig: Rig, tally: MetricSums, norms: list[torch.Tensor], used: list[bool], fits: bool, riders: Riders
) -> _Agreed:
    """The one small all-reduce from which every decision comes. An overflow on any rank makes its norm non-finite."""
    square = math.fsum(norm * norm if math.isfinite(norm) else math.nan for norm in tally.settle(norms))
    while True:
        names = rig.metric_names
        sums = [value for name in names for value in tally.sums.get(name, (0.0, 0))]
        unheard = not tally.sums.keys() <= set(names)
        values = rig.context.sum([square, not fits, unheard, *sums, *used, *riders()])
        if values[1]:
            rig.buffers.restore()
            raise OutOfMemory
        if not values[2]:
            break
        # An idle rank cannot know the metrics' names, so each is announced when it first appears.
        rig.metric_names = list(
            dict.fromkeys([*names, *(n for own in rig.context.gather(list(tally.sums)) for n in own)])
        )
    sums, rest = values[3 : 3 + len(sums)], values[3 + len(sums) :]
    means = {name: total / items for name, total, items in zip(names, sums[::2], sums[1::2], strict=True) if items}
    own_loss = tally.sums.get("loss", (0.0, 0))[0]
    flags = [flag > 0 for flag in rest[: len(used)]]
    return _Agreed(means, math.sqrt(values[0]), flags, rest[len(used) :], math.isfinite(own_loss))


def _place_overflow(rig: Rig, learner: ManagedOptimizer, own_loss_is_finite: bool) -> dict[str, Any]:
    hit = [index for index, overflowed in enumerate(learner.exchange.local_overflows()) if overflowed]
    reports = rig.context.gather((own_loss_is_finite, hit))
    # The backward pass meets the last parameters first.
    first = sorted({index for _, indices in reports for index in indices}, reverse=True)[:5]
    return {
        "ranks": [rank for rank, (finite, indices) in enumerate(reports) if indices or not finite],
        "parameters": [learner.names[index] for index in first],
        "loss_nonfinite": not all(finite for finite, _ in reports),
    }
