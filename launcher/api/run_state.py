"""The launcher's own record of where a run stands. `Progress` is what the user's code sees of it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from launcher.api.step_result import StepResult
    from launcher.data.batches import StepData
    from launcher.data.position import Position
    from launcher.runs.folder import Record
    from launcher.runs.ownership import FolderToken


class RunningEngine(Protocol):
    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]: ...

    def whole_weights(self) -> dict[str, torch.Tensor]: ...


class AgreedFlags(Protocol):
    """What the ranks have agreed on in a step's all-reduce."""

    stop_signal: int
    stop_requested: bool
    timing_due: bool
    validation_due: bool
    checkpoint_due: bool
    out_of_time: bool


@dataclass
class LoopState:
    """What the loop and its duties keep in a checkpoint. The field names are stored there."""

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
    spike_windows: dict[str, Record] = field(default_factory=dict)  # by phase, the fields of a `SpikeWindow`
    steps_before_spikes: list[int] = field(default_factory=list)  # Their checkpoints are kept.


@dataclass(eq=False, repr=False)
class RunState:
    """Where the run stands, and what is asked of the loop. The defaults describe a job that has not begun to train."""

    # Of this rank.
    rank: int = field(default_factory=lambda: int(os.environ.get("RANK", 0)))
    folder: FolderToken | str = "."
    callbacks: dict[str, Any] = field(default_factory=dict)  # the user's, by name
    # Weak references. The engine holds the recipe, which must be freed at the end so that its files are closed.
    engine: Callable[[], RunningEngine | None] = lambda: None
    model: Callable[[], torch.nn.Module | None] = lambda: None  # set before there is an engine
    log: Callable[[str, Any], None] = lambda name, value: None
    was_used: bool = False  # through `Progress`. A CUDA graph cannot replay a pass that does so.
    stop_called: bool = False
    deadline: float = math.inf  # of `max_time`, by `time.monotonic`
    data: StepData = field(init=False)  # of the running step

    # The same on all ranks.
    step: int = 0  # the running one, from 1
    epoch: int = 0
    total_steps: int | None = None
    changes: list[Record] = field(default_factory=list)  # of the settings, since the checkpoint that was loaded
    loop: LoopState = field(default_factory=LoopState)
    # The positions in the data before and after the last step that ended, and what that step gave.
    previous_position: Position = field(init=False)
    position: Position = field(init=False)
    results: dict[str, StepResult] = field(default_factory=dict)
    spiked: list[str] = field(default_factory=list)  # the phases in which that step is named as a loss spike
    flags: AgreedFlags = field(init=False)
    validation_is_scheduled: bool = False  # false for the extra validation at the end of a run
    save_requested: bool = False
    out_of_patience: bool = False
    stop_signal: int = 0
    stop_requested: bool = False  # Any rank has called `progress.stop()`.
    limit: str | None = None  # "max_time", "smoke" or "rung", once that ends the run

    @property
    def run_dir(self) -> Path:
        """The run folder. Read this before each write: it raises if the folder no longer belongs to this worker."""
        return Path(self.folder) if isinstance(self.folder, str) else self.folder.locate()

    @property
    def is_validated(self) -> bool:
        return self.loop.validation is not None and self.loop.validation["step"] == self.step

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

    def start_at(self, position: Position) -> None:
        self.previous_position = self.position = position
        self.step, self.epoch = position.steps, (self.loop.last_step or {}).get("epoch", 0)

    def begin_step(self, data: StepData) -> None:
        self.data, self.step, self.epoch, self.save_requested = data, data.number, data.epoch, False

    def end_step(self, data: StepData, position: Position, results: dict[str, StepResult], flags: AgreedFlags) -> None:
        self.previous_position, self.position = self.position, position
        self.data, self.results, self.flags, self.stop_signal = data, results, flags, flags.stop_signal
        self.stop_requested = flags.stop_requested
