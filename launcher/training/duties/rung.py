"""Pausing a job at a rung of a pruned sweep."""

from fractions import Fraction

import torch

from launcher.api.step_result import StepResult
from launcher.config.period import rung_step
from launcher.config.schema import Objective
from launcher.errors import refusal
from launcher.runs.folder import Record, add_event
from launcher.runs.validation import objective_in
from launcher.training.duties.duty import Duty
from launcher.training.duties.validation import Validation


class RungLimit(Duty):
    """Ends the loop after `share` of the run's length. If the job may go on, the sweep resumes it."""

    def __init__(self, share: Fraction, total_steps: int | None) -> None:
        if total_steps is None:
            why = "A job pauses at a share of its length, and the number of steps in this stream is not known."
            raise refusal("prune=asha", why, "Give the length as max_length.steps or max_length.batches.")
        self._step = rung_step(share, total_steps)

    def on_start(self, model: torch.nn.Module) -> None:
        run = self.run
        if self._step is not None and run.step >= self._step and run.step != run.total_steps:
            run.limit = "rung"

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self.on_start(model)

    def measure(self, validation: Validation, objective: Objective) -> Record:
        """The fields of the summary. Call it after the last save, so that this validation cannot change the run."""
        run = self.run
        record = run.loop.validation
        if not run.is_validated:
            metrics = validation.measure()
            record = metrics and {"kind": "validation", "step": run.step, **metrics}
        if run.stop_signal:
            return {"status": "stopped", "signal": run.stop_signal}
        value = objective_in(record or run.loop.last_step or {}, objective)
        if run.rank == 0:
            add_event(run.run_dir, "rung", step=run.step, objective=value)
        return {"status": "pruned", "validation": record, "objective": value}
