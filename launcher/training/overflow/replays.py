"""Running a step's micro-batches again, to trace their ops or to find the cause of an overflow."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import seed_generators
from launcher.precision.diagnose.isolation import frozen, restoring_attributes
from launcher.precision.diagnose.replay import Pass, StepReplay
from launcher.precision.diagnose.trace import OpRecord, diagnose, trace
from launcher.training.loss import call_loss
from launcher.training.step import StepResult, TrainingPhase, accumulation_scale

if TYPE_CHECKING:
    from launcher.training.engine import Engine


def trace_ops(engine: Engine, name: str, micro: MicroBatch) -> list[OpRecord]:
    """The ops that the phase's loss runs on one micro-batch, with their dtypes and magnitudes."""
    return trace(engine.model, engine.precision, partial(_bare_loss, engine, engine.phases[name], micro))


def find_cause(engine: Engine, phase: TrainingPhase, step: StepData, result: StepResult, recipe: Any) -> str:
    """Why the step was skipped, and what to try. All ranks must call it. The run stays as it was."""
    settings, context = engine.settings, engine.context

    def replayed_loss(micro: MicroBatch) -> torch.Tensor:
        with restoring_attributes(recipe), restoring_attributes(getattr(phase.loss, "__self__", None)):
            return _bare_loss(engine, phase, micro)

    def gather(value: Any) -> list[Any]:
        context.heartbeat.beat()
        return context.gather(value)

    passes: list[Pass | None] = []
    for batch in step.batches:
        total = step.count if settings.average_aggregated_gradients else batch.count
        for micro in batch.micro_batches:
            weight = accumulation_scale(settings, step) * micro.count / total if micro else 0.0
            passes.append(micro and Pass(partial(replayed_loss, micro), weight))
    passes += [None] * (max(gather(len(passes))) - len(passes))
    inside = {id(parameter) for parameter in engine.model.parameters()}
    outside = [parameter for parameter in phase.optimizer.parallel.parameters if id(parameter) not in inside]
    with context.heartbeat.long_timeout(), frozen([*phase.other_parameters, *outside]), _restoring_state(recipe):
        cause = diagnose(StepReplay(engine.model, engine.precision, passes, gather), result.loss_scale)
    return cause or "When the micro-batches were run again one by one, none of them overflowed inside the model."


@contextmanager
def _restoring_state(recipe: Any) -> Iterator[None]:
    state = copy.deepcopy(recipe.state_dict()) if recipe else None
    yield
    if state:
        recipe.load_state_dict(state)


def _bare_loss(engine: Engine, phase: TrainingPhase, micro: MicroBatch) -> torch.Tensor:
    """The loss without compilation and without autocast, since a diagnosis tries several precisions."""
    seed_generators(micro.seed, engine.context.device)
    return call_loss(phase.loss, engine.model, micro.on(engine.context.device))[0]
