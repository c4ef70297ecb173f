"""metrics.jsonl: one record per step and one per validation."""

from contextlib import ExitStack, closing
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.runs.folder import METRICS, JsonLinesWriter, Record
from launcher.training.duties.duty import Duty


class MetricsWriter(Duty):
    """Makes the records on every rank, for the loop's state, and writes them on rank 0. `stack` closes the file."""

    def __init__(self, several_phases: bool, stack: ExitStack) -> None:
        self._several_phases, self._stack = several_phases, stack
        self._file: JsonLinesWriter | None = None

    def on_start(self, model: torch.nn.Module) -> None:
        if self.run.rank == 0:
            self._file = self._stack.enter_context(closing(JsonLinesWriter(self.run.run_dir / METRICS)))

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        run = self.run
        phases = {name: _fields(each) for name, each in run.results.items()}
        record = {"kind": "train", "step": run.step, "batches": run.position.batches, "epoch": run.epoch}
        record |= next(iter(phases.values()))
        if self._several_phases:
            record |= {"skipped": any(each.skipped for each in run.results.values()), "phases": phases}
        if run.spiked:
            record["loss_spike"] = run.spiked
        run.loop.skipped += bool(record["skipped"])
        run.loop.last_step = record
        if self._file:
            self._file.add(record)

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        if self._file and self.run.loop.validation:
            self._file.add(self.run.loop.validation)


def _fields(result: StepResult) -> Record:
    fields = {key: getattr(result, key) for key in ("loss", "count", "lr", "grad_norm", "loss_scale", "skipped")}
    return fields | result.metrics | ({"overflow": result.overflow} if result.overflow else {})
