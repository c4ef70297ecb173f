"""Running a step's micro-batches again, to trace their ops or to find the cause of an overflow."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import seed_generators
from launcher.engine.batch_loss.accumulate import WholeStepAccumulator, whole_step_weight
from launcher.engine.engine import Engine
from launcher.engine.loss import LossFunction, call_loss
from launcher.engine.step import TrainingPhase, accumulation_scale, loss_weights
from launcher.model.state_walk import preserving_values
from launcher.precision.diagnose.fixes import lower_scales
from launcher.precision.diagnose.isolation import frozen, restoring_attributes
from launcher.precision.diagnose.recorder import OpRecord
from launcher.precision.diagnose.replay import Pass, ReplayFailed, StepReplay
from launcher.precision.diagnose.trace import diagnose, trace


def trace_ops(engine: Engine, name: str, micro: MicroBatch) -> list[OpRecord]:
    """The ops that the phase's loss runs on one micro-batch, with their dtypes and magnitudes."""
    return trace(engine.model, engine.precision, partial(bare_loss, engine, engine.phases[name].loss, micro))


def find_cause(engine: Engine, phase: TrainingPhase, step: StepData, result: StepResult, recipe: Any) -> str:
    """Why the step was skipped, and what to try."""
    with _replaying(engine, phase, step, recipe) as replay:
        cause = diagnose(replay, result.loss_scale)
    return cause or "When the micro-batches were run again one by one, none of them overflowed inside the model."


def overflows_at_any_scale(engine: Engine, phase: TrainingPhase, step: StepData, scale: float, recipe: Any) -> bool:
    with _replaying(engine, phase, step, recipe) as replay, suppress(ReplayFailed):
        return replay.overflow(lower_scales(scale)[-1]) is not None
    return False


@contextmanager
def _replaying(engine: Engine, phase: TrainingPhase, step: StepData, recipe: Any) -> Iterator[StepReplay]:
    """All ranks must enter it together. The run stays as it was."""
    settings, context = engine.settings, engine.context

    def replayed_loss(loss: LossFunction, micro: MicroBatch) -> torch.Tensor:
        with restoring_attributes(recipe), restoring_attributes(getattr(phase.loss, "__self__", None)):
            return bare_loss(engine, loss, micro)

    def gather(value: Any) -> list[Any]:
        context.heartbeat.beat()
        return context.gather(value)

    passes: list[Pass | None] = []
    for place, (micro, share) in enumerate(zip(step.micro_steps, loss_weights(settings, step, 1), strict=True)):
        if micro is None:
            passes.append(None)
            continue
        loss = phase.loss
        if isinstance(phase.stages, WholeStepAccumulator):
            loss, share = phase.stages.replayed_loss(engine.runner, phase, place), whole_step_weight(settings, step)
        passes.append(Pass(partial(replayed_loss, loss, micro), accumulation_scale(settings, step) * share))
    passes += [None] * (max(gather(len(passes))) - len(passes))
    inside = {id(parameter) for parameter in engine.model.parameters()}
    outside = [parameter for parameter in phase.optimizer.parallel.parameters if id(parameter) not in inside]
    with context.heartbeat.long_timeout(), frozen([*phase.other_parameters, *outside]), _restoring_state(recipe):
        yield StepReplay(engine.model, engine.precision, passes, gather, engine.strategy.replaying)


@contextmanager
def _restoring_state(recipe: Any) -> Iterator[None]:
    state = copy.deepcopy(recipe.state_dict()) if recipe else None
    with preserving_values(recipe):
        yield
    if state:
        recipe.load_state_dict(state)


def bare_loss(engine: Engine, loss: LossFunction, micro: MicroBatch) -> torch.Tensor:
    """The loss without compilation and without autocast, since a diagnosis tries several precisions."""
    seed_generators(micro.seed, engine.context.device)
    return engine.strategy.run(partial(call_loss, loss, engine.model, micro.on(engine.context.device)))[0]
