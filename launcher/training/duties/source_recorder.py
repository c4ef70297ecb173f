"""Noticing that the user's code has changed: a restart stops, a joining node is refused, and a resume names it."""

import os
import socket
import sys
from pathlib import Path

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.config.schema import Config
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal
from launcher.runs.checkpoints import is_checkpoint
from launcher.runs.ownership import FolderToken
from launcher.runs.sources import Sources, changed_files, current_sources, loaded_sources, read_record, write_record
from launcher.training.duties.duty import Duty

# Set to 1 in workers that torchrun has restarted. They lock the folder anew, so the folder cannot tell them that.
RESTARTED_VARIABLE = "LAUNCHER_RESTARTED"


def require_code_of_running_job(recipe: Recipe, run_dir: Path) -> None:
    """Refuses a node that wants to join with other code, before the job is interrupted for it."""
    record = read_record(run_dir)
    now = current_sources(record.sources, type(recipe).__module__) if record.is_live else {}
    if changed := changed_files(record.sources, now):
        why = f"These files differ from those that the running job started with: {', '.join(changed)}."
        raise refusal(f"the node {socket.gethostname()} has other code", why, "Restore them, and start it again.")


class SourceRecorder(Duty):
    """Compares the user's code with the record in the run folder, and keeps that record current. Rank 0 does both."""

    def __init__(self, recipe: Recipe, config: Config, context: Context, token: FolderToken) -> None:
        self._recipe_module, self._token, self._is_writer = type(recipe).__module__, token, context.rank == 0
        self._sources: Sources = {}
        self._written: Sources | None = None
        self._module_count = 0
        context.run_on_rank_0(lambda: self._compare(config.resume))

    def on_start(self, model: torch.nn.Module) -> None:
        self._record()

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        # A method of the recipe may import a module only when it is called.
        if len(sys.modules) != self._module_count:
            self._record()

    def _compare(self, resume: str | None) -> None:
        run_dir = self._token.locate()
        record = read_record(run_dir)
        is_restart = record.is_live or (bool(record.sources) and os.environ.get(RESTARTED_VARIABLE) == "1")
        if not record.sources and resume not in (None, "auto"):
            resumed = Path(str(resume))
            record = read_record(resumed.parent.parent if is_checkpoint(resumed) else resumed)
        self._sources = current_sources(record.sources, self._recipe_module)
        changed = ", ".join(changed_files(record.sources, self._sources))
        if changed and is_restart:
            raise TrainingError(
                f"The workers cannot restart, because the code has changed since the job started: {changed}.\n"
                f"  Undo the change or keep it, and then resume the run in {run_dir}."
            )
        if changed:
            consequence = "The results may not be bit-identical to an uninterrupted run."
            print(f"The code has changed since this run last started: {changed}. {consequence}")

    def _record(self) -> None:
        self._module_count = len(sys.modules)
        if self._is_writer:
            self._sources = self._sources | loaded_sources(self._recipe_module)
            if self._sources != self._written:
                write_record(self._token, self._sources)
                self._written = self._sources
