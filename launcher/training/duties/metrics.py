"""metrics.jsonl: one record per step and one per validation."""

from contextlib import ExitStack, closing
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.runs.folder import METRICS, JsonLinesWriter, Record
from launcher.training.state import Callback


class MetricsWriter(Callback):
    """Makes the records on every rank, for the loop's state, and writes them on rank 0. `stack` closes the file."""

    def __init__(self, several_phases: bool, stack: ExitStack) -> None:
        self._several_phases, self._stack = several_phases, stack
        self._file: JsonLinesWriter | None = None

    def on_start(self, model: torch.nn.Module) -> None:
        if self.progress.rank == 0:
            self._file = self._stack.enter_context(closing(JsonLinesWriter(self.progress.run_dir / METRICS)))

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        progress = self.progress
        phases = {name: _fields(each) for name, each in progress.results.items()}
        record = {"kind": "train", "step": progress.step, "batches": progress.position.batches, "epoch": progress.epoch}
        record |= next(iter(phases.values()))
        if self._several_phases:
            record |= {"skipped": any(each.skipped for each in progress.results.values()), "phases": phases}
        progress.state.skipped += bool(record["skipped"])
        progress.state.last_step = record
        if self._file:
            self._file.add(record)

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        if self._file and self.progress.state.validation:
            self._file.add(self.progress.state.validation)


def _fields(result: StepResult) -> Record:
    fields = {key: getattr(result, key) for key in ("loss", "count", "lr", "grad_norm", "loss_scale", "skipped")}
    return fields | result.metrics | ({"overflow": result.overflow} if result.overflow else {})
