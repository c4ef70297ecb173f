"""One optimizer step: count, accumulate, reduce, agree, unscale, clip, update."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed import accelerator
from launcher.errors import TrainingError
from launcher.precision.scale import LossScale
from launcher.training.agreement import Accumulated, Agreement, ControlFlags, FlagSource, agree
from launcher.training.loss import LossFunction
from launcher.training.metrics import MetricSums
from launcher.training.optimizers.managed import ManagedOptimizer
from launcher.training.overflow.locate import locate_overflow
from launcher.training.settings import Settings

if TYPE_CHECKING:
    from launcher.training.engine import Engine


@dataclass(frozen=True)
class StepResult:
    """What a step did. It is the same on all ranks. `loss` and `grad_norm` are None for a step without items."""

    loss: float | None
    count: float  # an int, unless `count()` gives fractions
    lr: float | None
    grad_norm: float | None
    loss_scale: float
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    overflow: dict[str, Any] | None = None


@dataclass
class TrainingPhase:
    """A phase as the engine runs it: one loss, one loss scale, its optimizers, and the stage that accumulates."""

    name: str
    every: int
    loss: LossFunction
    compiled_loss: LossFunction  # `loss` itself without `compile=true`
    scale: LossScale
    optimizer: ManagedOptimizer
    other_parameters: list[torch.Tensor]  # those that only other phases train
    accumulate: Callable[[Engine, TrainingPhase, StepData, float], Accumulated]


class OutOfMemory(Exception):
    """Raised on all ranks when any ran out of memory with `micro_batch_size=auto`. The step has changed nothing."""


def take_step(
    engine: Engine, phase: TrainingPhase, step: StepData, flags: FlagSource, meanwhile: Callable[[], None] | None
) -> tuple[StepResult, ControlFlags]:
    """One update of one phase. The ranks agree on `flags` in the same all-reduce as on the overflow."""
    settings, context, state = engine.settings, engine.context, engine.strategy.state
    optimizer, parallel = phase.optimizer, phase.optimizer.parallel
    if optimizer.scheduler:
        optimizer.scheduler.begin_step(step.epoch)
    count, lr, loss_scale = step.count, optimizer.lr, phase.scale.value
    if count == 0:
        return StepResult(None, 0, lr, None, loss_scale), flags().agree(context)
    scale = loss_scale * accumulation_scale(settings, step)
    # After running out of memory, the GPU may have no room for the sum.
    sums_on_device = accelerator.is_gpu(context.device) and parallel.overlaps and not settings.shrink_on_out_of_memory

    def compute_gradients(flags: FlagSource) -> tuple[Accumulated, Agreement, float]:
        local = phase.accumulate(engine, phase, step, scale)
        local.found_state = state.has_news()
        gradients, used = parallel.reducer.reduce()
        local.used, local.norms = used, parallel.local_norms(gradients)
        if accelerator.is_gpu(context.device):  # A skipped step needs them, and must not wait a second time.
            local.own_norms = parallel.reducer.own_norms()
        if meanwhile:
            meanwhile()
        agreed = agree(context, engine.metric_names, local, flags, on_device=sums_on_device)
        if agreed.out_of_memory:
            state.restore()
            raise OutOfMemory
        if agreed.found_state and state.share_news():
            state.restore()
            return compute_gradients(flags)
        norm = agreed.scaled_norm / scale
        if math.isfinite(norm + agreed.loss):
            state.merge_weights()
            clip = settings.clip_norm / norm if norm > settings.clip_norm else 1.0
            parallel.set_gradients(clip / scale, agreed.used)  # One multiplication unscales and clips.
        return local, agreed, norm

    def closure() -> float:
        # An optimizer such as L-BFGS calls this to get the loss and the gradients at its trial weights.
        parallel.copy_masters_to_model()
        state.restore(weights=False)
        return compute_gradients(ControlFlags)[1].loss

    state.begin(phase.name)
    local, agreed, norm = compute_gradients(flags)
    if not math.isfinite(norm + agreed.loss):
        state.restore()
        phase.scale = phase.scale.update(overflowed=True, loss_is_finite=math.isfinite(agreed.loss))
        overflow = locate_overflow(context, optimizer, local, agreed)
        return StepResult(agreed.loss, count, lr, norm, loss_scale, True, agreed.metrics, overflow), agreed.flags
    if any(agreed.used):
        # An optimizer that draws random numbers must draw the same ones on all ranks.
        seed_generators(derive_seed(settings.seed, "update", step.number), context.device)
        optimizer.update(closure)
        phase.scale = phase.scale.update(overflowed=False)
    state.commit()
    return StepResult(agreed.loss, count, lr, norm, loss_scale, False, agreed.metrics), agreed.flags


def accumulation_scale(settings: Settings, step: StepData) -> int:
    """The loss is multiplied by the number of micro-batches, which is divided out in fp32 after the all-reduce.

    Small fp16 gradients then do not underflow, and overflow does not depend on the number of slots. O3 has no fp32
    gradients to divide, so it does without.
    """
    return 1 if settings.amp.level == "O3" else step.micro_batches_per_batch


def accumulate_gradients(engine: Engine, phase: TrainingPhase, step: StepData, scale: float) -> Accumulated:
    """Runs the forward and backward pass of this rank's micro-batches, each weighted by its share of the items."""
    reducer, local = phase.optimizer.parallel.reducer, Accumulated(MetricSums(), out_of_memory=False)
    totals = total_counts(engine.settings, step)

    def weighted_loss(place: int, micro: MicroBatch) -> torch.Tensor | None:
        loss, metrics = engine.forward(phase.compiled_loss, micro)
        local.sums.add(loss, metrics, micro.count)
        weight = scale * micro.count / totals[place]
        return if_differentiable(engine, loss if weight == 1.0 else loss * weight)

    reducer.begin()
    run_micro_steps(engine, phase, step, local, weighted_loss, reducer.backward)
    return local


def total_counts(settings: Settings, step: StepData) -> list[float]:
    """For each micro-step, the number of items of which its loss is a share."""
    step_count = step.count
    averages = settings.average_aggregated_gradients
    return [step_count if averages else batch.count for batch in step.batches for _ in batch.micro_batches]


def run_micro_steps(
    engine: Engine,
    phase: TrainingPhase,
    step: StepData,
    local: Accumulated,
    forward: Callable[[int, MicroBatch], torch.Tensor | None],
    backward: Callable[[torch.Tensor | None, bool], None],
) -> None:
    """Calls `forward(place, micro)` for each of this rank's micro-batches, and `backward(loss, last)` even if idle."""
    state, collectives = engine.strategy.state, engine.strategy.collectives
    micro_steps = [micro for batch in step.batches for micro in batch.micro_batches]

    def loss_of(place: int, micro: MicroBatch | None) -> torch.Tensor | None:
        return None if micro is None or local.out_of_memory else forward(place, micro)

    for place, micro in enumerate(micro_steps):
        last = place == len(micro_steps) - 1
        try:
            if state.takes_turns:
                with state.turn():
                    if (loss := loss_of(place, micro)) is not None:
                        loss.backward()
                loss = None
            else:
                with collectives.micro_step(phase.name, step.number, is_idle=micro is None):
                    loss = loss_of(place, micro)
            backward(loss, last)
        except (RuntimeError, MemoryError) as error:
            if collectives.seen or not (engine.settings.shrink_on_out_of_memory and is_out_of_memory(error)):
                raise
            # This rank stays idle for the rest of the step, so that the other ranks do not wait for it.
            local.out_of_memory = True
            backward(None, last)
        state.after_micro_step(ran=micro is not None)
        engine.context.heartbeat.beat()


def if_differentiable(engine: Engine, loss: torch.Tensor, source: str = "loss()") -> torch.Tensor | None:
    """With several phases, one of them may have nothing to train in a micro-batch. With one, that is a mistake."""
    if loss.requires_grad:
        return loss
    if len(engine.phases) == 1:
        raise TrainingError(
            f"{source} returned a tensor that does not depend on any trained parameter. "
            "Look for .detach(), .item() or torch.no_grad() in the code that computes it."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and the CUDA libraries raise a plain RuntimeError.
    texts = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)
