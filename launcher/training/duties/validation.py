"""`validate.every` and `validate.at_start`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.checks.cut.trial import trial
from launcher.config.schema import Config
from launcher.data.batches import MicroBatch
from launcher.data.step_loader import StepLoader
from launcher.engine.agreement import ControlFlags
from launcher.engine.engine import Engine
from launcher.engine.loss import LossFunction
from launcher.errors import TrainingError, nearest
from launcher.evaluation.validate import find_count, validate_sets
from launcher.reporting.terminal import printable
from launcher.runs.folder import add_event
from launcher.runs.validation import NO_OBJECTIVE, count_fields, items_behind, metrics_of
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
        self._at_start, self._needs_objective = config.validate.at_start, _needs_objective(config, engine)
        self._has_named_no_objective = False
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

    def on_start(self, model: torch.nn.Module) -> None:
        if self._at_start and self._loaders is not None and self.run.step == 0 and not self.run.is_validated:
            self.run.loop.validation_owed = True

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
        elif run.step and run.loop.validation is None:
            self._checkpointing.save_and_wait()
        if (metrics := self.measure()) is not None:
            run.loop.validation = {"kind": "validation", "step": run.step, **metrics}
            run.loop.validation_owed, run.validation_is_scheduled = False, scheduled and run.step > 0
        return metrics

    def measure(self) -> dict[str, Any] | None:
        """As `validate`, but the run's state does not record it."""
        run, context = self.run, self._engine.context
        if self._loaders is None:
            return None
        self._started = time.monotonic()
        with self._keeping_first_model(), self._counting_items(next(iter(self._loaders.values()))):
            metrics = validate_sets(self._engine, self._loaders, self._loss, self._recipe)
        self.interval.restart()
        if metrics is None:
            run.stop_signal = ControlFlags(context.heartbeat.stop_signal).agree(context).stop_signal
            return None
        self._check_objective(metrics)
        return metrics

    @contextmanager
    def _keeping_first_model(self) -> Iterator[None]:
        """Before the first step, it is not known yet what a pass changes. A layer may set itself up from its data."""
        run, engine, log = self.run, self._engine, self.run.log
        # A sharded model may not change in a pass, and its gathering must not be undone.
        with nullcontext() if run.step or engine.sharded else trial(engine.runner, {"model": engine.model}):
            run.log = log
            yield

    @contextmanager
    def _counting_items(self, loader: StepLoader) -> Iterator[None]:
        """Before the first step has found what the loss is a mean over, a validation finds that for itself alone."""
        counter = self._engine.counter
        before = counter.state_dict()
        if counter.find:
            find_count(self._recipe, self._engine, loader)
        yield
        counter.load_state_dict(before)

    def _check_objective(self, metrics: dict[str, Any]) -> None:
        objective = self._objective.name_in(metrics)
        # A set without items has no metrics.
        counts = [items_behind(metrics, objective)] if objective in metrics else map(metrics.get, count_fields(metrics))
        if metrics.get(objective) is not None or not any(counts):
            return
        names = [name for name, value in metrics_of(metrics).items() if value is not None]
        guess = printable(nearest(objective, names) or next(iter(names), "NAME"))
        fix = f"objective.metric={guess}" + ("." if names else ", a metric that loss() or summarize() returns.")
        if self._objective.metric != "loss":
            given = printable(", ".join(name for name, value in metrics.items() if value is not None))
            why = f"objective.metric={objective}, but validation gives only {given}."
        elif self._needs_objective:
            why = f"{self._needs_objective} needs an objective, but loss() returned None in validation."
        else:
            if self.run.rank == 0 and not self._has_named_no_objective:
                print(f"Validation has no loss, so the run has no objective and no best weights. For them, set {fix}")
                add_event(self.run.run_dir, NO_OBJECTIVE, step=self.run.step)
            self._has_named_no_objective = True
            return
        self._checkpointing.save_and_wait()
        raise TrainingError(f"{why}\n  Step {self.run.step} is saved. Resume with {fix}")


def _needs_objective(config: Config, engine: Engine) -> str | None:
    """What would do nothing without one."""
    users = {
        "early_stop.patience": config.early_stop.patience,
        f"prune={config.prune.name}": config.prune.name != "none",
        "The scheduler": any(schedule.follows_objective for schedule in engine.schedules),
    }
    return next((name for name, is_used in users.items() if is_used), None)
