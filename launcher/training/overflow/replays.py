"""Running a step's micro-batches again, to trace their ops or to find the cause of an overflow."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import seed_generators
from launcher.precision.diagnose.trace import OpRecord, diagnose, trace
from launcher.training.loss import call_loss
from launcher.training.step import StepResult, TrainingPhase, accumulation_scale

if TYPE_CHECKING:
    from launcher.training.engine import Engine


def trace_ops(engine: Engine, name: str, micro: MicroBatch) -> list[OpRecord]:
    """The ops that the phase's loss runs on one micro-batch, with their dtypes and magnitudes."""
    return trace(engine.model, engine.precision, partial(_bare_loss, engine, engine.phases[name], micro))


def find_cause(engine: Engine, phase: TrainingPhase, step: StepData, result: StepResult) -> str:
    for micro in step.local_micro_batches():
        scale = result.loss_scale * max(1.0, accumulation_scale(engine.settings, step) * micro.count / result.count)
        if cause := diagnose(engine.model, engine.precision, partial(_bare_loss, engine, phase, micro), scale):
            return cause
    return ""


def _bare_loss(engine: Engine, phase: TrainingPhase, micro: MicroBatch) -> torch.Tensor:
    """The loss without compilation and without autocast, since a diagnosis tries several precisions."""
    seed_generators(micro.seed, engine.context.device)
    return call_loss(phase.loss, engine.model, micro.on(engine.context.device))[0]
