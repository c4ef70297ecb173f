"""The hooks of a callback, and the progress that all callbacks share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from launcher.api.progress import RunView
from launcher.api.step_result import StepResult
from launcher.data.batches import StepData
from launcher.data.position import Position
from launcher.engine.agreement import ControlFlags
from launcher.runs.folder import Record
from launcher.runs.ownership import FolderToken


@dataclass
class LoopState:
    """What the loop and its built-in callbacks keep in a checkpoint. The field names are stored there."""

    schedule_steps: int | None = None  # the schedule's length, as the first start fixed it
    skipped: int = 0
    last_step: Record | None = None
    validation: Record | None = None  # the latest one
    validation_owed: bool = False  # one is due, and has not finished yet
    objective: Record | None = None  # the setting that `best` refers to
    best: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    # For each objective that the run had before: its `objective`, `best` and `best_step`.
    earlier_bests: list[Record] = field(default_factory=list)


class Progress:
    """Where the run stands, and what the callbacks ask of the loop. Apart from `rank`, all ranks hold the same."""

    data: StepData  # of the running step

    def __init__(
        self, token: FolderToken, rank: int, total_steps: int | None, state: LoopState, position: Position
    ) -> None:
        self._token, self.rank, self.total_steps, self.state = token, rank, total_steps, state
        self.step, self.epoch = position.steps, position.epoch  # `step` is the running one, from 1
        # The positions in the data before and after the last step that ended, and what that step gave.
        self.previous_position = self.position = position
        self.results: dict[str, StepResult] = {}
        self.flags = ControlFlags()
        self.validation_is_scheduled = False  # false for the extra validation at the end of a run
        self.save_requested = False
        self.out_of_patience = False
        self.stop_signal = 0
        self.stop_requested = False  # by the user's code on any rank
        self.limit: str | None = None  # "max_time", "smoke" or "rung", once that ends the run
        self.deadline = math.inf  # of `max_time`, by this rank's `time.monotonic`
        self.view = RunView()  # what the user's code sees on this rank

    @property
    def run_dir(self) -> Path:
        """The run folder. Read this before each write: it raises if the folder no longer belongs to this worker."""
        return self._token.locate()

    @property
    def is_validated(self) -> bool:
        return self.state.validation is not None and self.state.validation["step"] == self.step

    @property
    def should_stop(self) -> bool:
        return bool(self.stop_signal or self.ended_by)

    @property
    def is_interrupted(self) -> bool:
        """Whether the run stops before its end, for a signal or at a rung, so that a resume would go on."""
        return bool(self.stop_signal) or self.ended_by == "rung"

    @property
    def ended_by(self) -> str | None:
        """What completes the run before its `max_length`."""
        return "stop" if self.stop_requested else "early_stop" if self.out_of_patience else self.limit

    def begin_step(self, data: StepData) -> None:
        self.data, self.step, self.epoch, self.save_requested = data, data.number, data.epoch, False

    def end_step(self, data: StepData, position: Position, results: dict[str, StepResult], flags: ControlFlags) -> None:
        self.previous_position, self.position = self.position, position
        self.data, self.results, self.flags, self.stop_signal = data, results, flags, flags.stop_signal
        self.stop_requested = flags.stop_requested


class Callback:
    """Code that the loop calls on every rank. `Loop` shows the order of the hooks."""

    progress: Progress

    def on_start(self, model: torch.nn.Module) -> None:
        """Called before the first step, also after a resume."""

    def before_step(self, model: torch.nn.Module) -> None:
        """Called once the step's data are loaded."""

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        """Called for skipped steps too. `result` is that of the last phase, and `progress.results` has all."""

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        """Not called for a validation that a stop signal interrupted."""

    def on_end(self, model: torch.nn.Module) -> None:
        """Called when the run completes or stops, before the last save. It is not called after an error."""


class Hooks:
    """For each hook, the methods of the callbacks that override it. The others are never called."""

    def __init__(self, callbacks: Sequence[Callback], progress: Progress) -> None:
        def overriding(name: str) -> list[Callable[..., None]]:
            methods = (getattr(callback, name) for callback in callbacks)
            return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, name)]

        for callback in callbacks:
            callback.progress = progress
        self.on_start = overriding("on_start")
        self.before_step = overriding("before_step")
        self.after_step = overriding("after_step")
        self.after_validation = overriding("after_validation")
        self.on_end = overriding("on_end")
