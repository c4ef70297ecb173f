"""One optimizer step: count, accumulate, reduce, agree, unscale, clip, update."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch

from launcher.api.step_result import StepResult
from launcher.data.batches import MicroBatch, StepData
from launcher.data.examples import UNKNOWN
from launcher.data.micro_batches import whole_if_possible
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed import accelerator
from launcher.engine.agreement import Accumulated, Agreement, ControlFlags, FlagSource, agree
from launcher.engine.locate_overflow import locate_overflow
from launcher.engine.loss import LossFunction
from launcher.engine.metrics import MetricSums
from launcher.engine.runner import Runner
from launcher.engine.settings import Settings
from launcher.errors import TrainingError
from launcher.optim.managed import ManagedOptimizer
from launcher.parallel.norms import Norms
from launcher.parallel.reducers.base import Gradients
from launcher.precision.scale import LossScale


@dataclass
class TrainingPhase:
    """A phase as the engine runs it: one loss, one loss scale, its optimizers, and the stages of its step."""

    name: str
    every: int
    loss: LossFunction
    compiled_loss: LossFunction  # `loss` itself without `compile=true`
    scale: LossScale
    optimizer: ManagedOptimizer
    other_parameters: list[torch.Tensor]  # those that only other phases train
    stages: Stages
    has_closure: bool  # The optimizer runs more passes during its update.
    is_spike: Callable[[float, float, float], bool] | None = None  # with `skip_spikes`: of the loss, norm and count


class StepWatch:
    """Is told how far a step has come, so that it knows whether the step before can still be saved."""

    def around_hooks(self) -> AbstractContextManager[object]:
        """Goes right around the user's code between steps."""
        return nullcontext()

    def before_phases(self, count: int) -> None:
        """Comes before the first of so many phases."""

    def before_passes(self) -> None:
        """From here on, `ForwardState` can undo all that the phase changes."""

    def before_update(self) -> None:
        """From here on, it cannot."""


class Stages:
    """The work of a step that launches kernels. A loss over the whole step and CUDA graphs do it in other ways."""

    def accumulate(self, runner: Runner, phase: TrainingPhase, step: StepData, scale: float) -> Accumulated:
        """Runs the passes of this rank's micro-batches, each weighted by its share of the items."""
        reducer, local = phase.optimizer.parallel.reducer, Accumulated(MetricSums(), out_of_memory=False)
        weights = loss_weights(runner.settings, step, scale)

        def weighted_loss(place: int, micro: MicroBatch) -> torch.Tensor | None:
            loss, metrics = runner.forward(phase.compiled_loss, micro)
            local.sums.add(loss, metrics, micro.count)
            return if_differentiable(runner, loss if weights[place] == 1.0 else loss * weights[place])

        reducer.begin()
        run_micro_steps(runner, phase, step, local, weighted_loss, reducer.backward)
        return local

    def norms(self, phase: TrainingPhase, gradients: Gradients, used: list[bool]) -> Norms:
        return phase.optimizer.parallel.local_norms(gradients)

    def after_reading_ahead(self, runner: Runner, upcoming: MicroBatch | None) -> None:
        """Comes while the GPU works on the step's last pass. `upcoming` is the next step's first, if it is read."""

    def update(
        self, runner: Runner, phase: TrainingPhase, factor: float, used: Sequence[bool], closure: Callable[[], float]
    ) -> None:
        phase.optimizer.parallel.set_gradients(factor, used)
        phase.optimizer.update(closure)


@dataclass(frozen=True)
class Decision:
    """What becomes of a step's summed gradient. One multiplication by `factor` unscales and clips it."""

    skip: bool
    norm: float
    factor: float


def decide(agreed: Agreement, scale: float, clip_norm: float) -> Decision:
    norm = agreed.scaled_norm / scale
    clip = clip_norm / norm if norm > clip_norm else 1.0
    return Decision(skip=not math.isfinite(norm + agreed.loss), norm=norm, factor=clip / scale)


class OutOfMemory(Exception):
    """Raised on all ranks when any ran out of memory with `micro_batch_size=auto`. The step has changed nothing."""


def take_step(
    runner: Runner,
    phase: TrainingPhase,
    step: StepData,
    flags: FlagSource,
    meanwhile: Callable[[], MicroBatch | None] | None,
    watch: StepWatch,
) -> tuple[StepResult, ControlFlags]:
    """One update of one phase. The ranks agree on `flags` in the same all-reduce as on the overflow."""
    settings, context, state = runner.settings, runner.context, runner.strategy.state
    optimizer, parallel = phase.optimizer, phase.optimizer.parallel
    if optimizer.scheduler:
        optimizer.scheduler.begin_step(step.epoch)
    count, lr, loss_scale = step.count, optimizer.lr, phase.scale.value
    if count == 0:
        return StepResult(None, 0, lr, None, loss_scale), flags().agree(context)
    scale = loss_scale * accumulation_scale(settings, step)

    def decide_on(agreed: Agreement) -> Decision:
        # If the passes have divided by an assumed count, the real one now takes its place.
        return decide(agreed, scale * (agreed.count / count) if step.count_is_assumed else scale, settings.clip_norm)

    def closure() -> float:
        # An optimizer such as L-BFGS calls this to get the loss and the gradients at its trial weights.
        parallel.copy_masters_to_model()
        state.restore(weights=False)
        _, agreed = _sum_gradients(runner, phase, step, scale, ControlFlags, meanwhile)
        if not (decision := decide_on(agreed)).skip:
            state.merge_weights()
            parallel.set_gradients(decision.factor, agreed.used)
        return agreed.loss

    state.begin(phase.name)
    watch.before_passes()
    local, agreed = _sum_gradients(runner, phase, step, scale, flags, meanwhile)
    if not agreed.count:
        state.restore()
        return StepResult(None, 0, lr, None, loss_scale), agreed.flags
    decision, overflow = decide_on(agreed), None
    items = whole_if_possible(agreed.count) if step.count_is_assumed else count
    if phase.is_spike and phase.is_spike(agreed.loss, decision.norm, items):
        state.restore()  # Even if the gradient has overflowed, the loss scale is not the cause.
        decision = replace(decision, skip=True)
    elif decision.skip:
        overflow = locate_overflow(context, optimizer, local, agreed)
        watch.before_update()
        state.restore()
        phase.scale = phase.scale.update(overflowed=True, loss_is_finite=math.isfinite(agreed.loss))
    else:
        # With the collectives before the update, a rank that begins the update can finish it without the others.
        if not phase.has_closure:
            state.share()
        watch.before_update()
        state.merge_weights()
        if any(agreed.used):
            # An optimizer that draws random numbers must draw the same ones on all ranks.
            seed_generators(derive_seed(settings.seed, "update", step.number), context.device)
            phase.stages.update(runner, phase, decision.factor, agreed.used, closure)
            phase.scale = phase.scale.update(overflowed=False)
        else:
            parallel.set_gradients(decision.factor, agreed.used)
        if phase.has_closure:
            state.share()
        state.commit()
    result = StepResult(agreed.loss, items, lr, decision.norm, loss_scale, decision.skip, agreed.metrics, overflow)
    return result, agreed.flags


def _sum_gradients(
    runner: Runner,
    phase: TrainingPhase,
    step: StepData,
    scale: float,
    flags: FlagSource,
    meanwhile: Callable[[], MicroBatch | None] | None,
) -> tuple[Accumulated, Agreement]:
    """Runs the passes, and sums over the ranks. The host waits for the GPU once, at the end."""
    context, state, parallel = runner.context, runner.strategy.state, phase.optimizer.parallel
    on_gpu = accelerator.is_gpu(context.device)
    # After running out of memory, the GPU may have no room for the sum.
    sums_on_device = on_gpu and parallel.overlaps and not runner.settings.shrink_on_out_of_memory
    while True:
        local = phase.stages.accumulate(runner, phase, step, scale)
        local.found_state, local.found_on_device = state.has_news(), state.changed_on_device()
        gradients, local.used = parallel.reducer.reduce()
        local.norms = phase.stages.norms(phase, gradients, local.used)
        if on_gpu:  # A skipped step needs them, and must not wait a second time.
            local.own_norms = parallel.reducer.own_norms()
        if meanwhile:
            phase.stages.after_reading_ahead(runner, meanwhile())
        agreed = agree(context, runner.metric_names, local, flags, on_device=sums_on_device)
        if agreed.out_of_memory:
            state.restore()
            raise OutOfMemory
        if not (agreed.found_state and state.share_news()):
            return local, agreed
        state.restore()  # The passes change state, and so run again, with the ranks taking turns.


def accumulation_scale(settings: Settings, step: StepData) -> int:
    """The loss is multiplied by the number of micro-batches, which is divided out in fp32 after the all-reduce.

    Small fp16 gradients then do not underflow, and overflow does not depend on the number of slots. O3 has no fp32
    gradients to divide, so it does without.
    """
    return 1 if settings.amp.level == "O3" else step.micro_batches_per_batch


def loss_weights(settings: Settings, step: StepData, scale: float) -> list[float]:
    """For each micro-step, `scale` times its share of the items."""
    step_count, averages = step.count, settings.average_aggregated_gradients
    return [
        scale * micro.count / (step_count if averages else batch.count) if micro else 0.0
        for batch in step.batches
        for micro in batch.micro_batches
    ]


def run_micro_steps(
    runner: Runner,
    phase: TrainingPhase,
    step: StepData,
    local: Accumulated,
    forward: Callable[[int, MicroBatch], torch.Tensor | None],
    backward: Callable[[torch.Tensor | None, bool], None],
) -> None:
    """Calls `forward(place, micro)` for each of this rank's micro-batches, and `backward(loss, last)` even if idle."""
    state, collectives = runner.strategy.state, runner.strategy.collectives
    micro_steps = step.micro_steps

    def loss_of(place: int, micro: MicroBatch | None) -> torch.Tensor | None:
        return None if micro is None or local.out_of_memory else forward(place, micro)

    for place, micro in enumerate(micro_steps):
        last, examples = place == len(micro_steps) - 1, micro.examples if micro else UNKNOWN
        try:
            if state.takes_turns:
                with state.turn(), examples:
                    if (loss := loss_of(place, micro)) is not None:
                        loss.backward()
                loss = None
            else:
                with collectives.micro_step(phase.name, step.number, is_idle=micro is None):
                    loss = loss_of(place, micro)
            with examples:
                backward(loss, last)
        except (RuntimeError, MemoryError) as error:
            if collectives.seen or not (runner.settings.shrink_on_out_of_memory and is_out_of_memory(error)):
                raise
            # This rank stays idle for the rest of the step, so that the other ranks do not wait for it.
            local.out_of_memory = True
            backward(None, last)
        state.after_micro_step(ran=micro is not None)
        runner.context.heartbeat.beat()


def if_differentiable(runner: Runner, loss: torch.Tensor, source: str = "loss()") -> torch.Tensor | None:
    """With several phases, one of them may have nothing to train in a micro-batch. With one, that is a mistake."""
    if loss.requires_grad:
        return loss
    if not runner.has_several_phases:
        raise TrainingError(
            f"{source} returned a tensor that does not depend on any trained parameter. "
            "Look for .detach(), .item() or torch.no_grad() in the code that computes it."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and the CUDA libraries raise a plain RuntimeError.
    texts = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)
