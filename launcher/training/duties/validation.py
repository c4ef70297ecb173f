"""`validate.every`."""

import time
from functools import partial
from typing import Any

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.config.schema import Config
from launcher.data.batches import MicroBatch
from launcher.data.step_loader import StepLoader
from launcher.engine.agreement import ControlFlags
from launcher.engine.engine import Engine
from launcher.engine.loss import LossFunction
from launcher.errors import TrainingError, nearest
from launcher.evaluation.validate import validate_sets
from launcher.reporting.terminal import printable
from launcher.runs.validation import count_fields
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty
from launcher.training.duties.interval import Interval

_SECONDS_TO_FIRST_LINE = 10.0


class Validation(Duty):
    """Marks when a validation is due, and runs it when the loop says so. Without `loaders` it does nothing."""

    def __init__(
        self,
        engine: Engine,
        loaders: dict[str, StepLoader] | None,
        recipe: Recipe,
        loss: LossFunction,
        config: Config,
        checkpointing: Checkpointing,
    ) -> None:
        self._engine, self._loaders, self._recipe, self._loss = engine, loaders, recipe, loss
        self._objective, self._checkpointing = config.objective, checkpointing
        self.interval = Interval(config.validate.every)
        self._started, self._next_line = 0.0, min(_SECONDS_TO_FIRST_LINE, config.timeout)
        self._hint = "" if config.validate.batches else " To shorten it, or if it has no end, set validate.batches."
        for loader in loaders.values() if loaders and engine.context.rank == 0 else ():
            loader.on_micro_batch = partial(self._show_progress, loader.name)

    def _show_progress(self, name: str, micro: MicroBatch) -> None:
        """The time between lines doubles, also from one validation to the next."""
        if (seconds := time.monotonic() - self._started) >= self._next_line:
            self._next_line = 2 * seconds
            print(f"Validating: {micro.offset:,} examples of {name} in {seconds:.0f} s.{self._hint}", flush=True)

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        run = self.run
        due = self.interval.is_due(run.previous_position, run.position, run.flags.validation_due)
        if due and self._loaders is not None:
            run.loop.validation_owed = True

    def validate(self, scheduled: bool, is_last: bool) -> dict[str, Any] | None:
        """The metrics. None if there is no validation set, or if a stop signal interrupted the validation."""
        run = self.run
        if self._loaders is None:
            return None
        # A mistake in the validation's code must not cost the training. The first validation is where one shows.
        if is_last:
            self._checkpointing.save_final()
        elif run.loop.validation is None:
            self._checkpointing.save_and_wait()
        if (metrics := self.measure()) is not None:
            run.loop.validation = {"kind": "validation", "step": run.step, **metrics}
            run.loop.validation_owed, run.validation_is_scheduled = False, scheduled
        return metrics

    def measure(self) -> dict[str, Any] | None:
        """As `validate`, but the run's state does not record it."""
        run, context = self.run, self._engine.context
        if self._loaders is None:
            return None
        self._started = time.monotonic()
        metrics = validate_sets(self._engine, self._loaders, self._loss, self._recipe)
        self.interval.restart()
        if metrics is None:
            run.stop_signal = ControlFlags(context.heartbeat.stop_signal).agree(context).stop_signal
            return None
        objective = self._objective.name_in(metrics)
        # A set without items has no metrics.
        if objective not in metrics and any(metrics[field] for field in count_fields(metrics)):
            self._checkpointing.save_and_wait()
            guess = nearest(objective, metrics)
            raise TrainingError(
                f"objective.metric={objective}, but validation gives only {printable(', '.join(metrics))}.\n"
                f"  Step {run.step} is saved. Resume with objective.metric={printable(guess or 'loss')}."
            )
        return metrics
