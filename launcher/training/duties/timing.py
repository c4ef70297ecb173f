"""timing.jsonl: where each rank's time goes."""

import time
from contextlib import ExitStack, closing
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.distributed import fetch
from launcher.distributed.context import Context
from launcher.runs.folder import TIMING, JsonLinesWriter
from launcher.training.duties.duty import Duty

_SECONDS_PER_RECORD = 1.0


class Timing(Duty):
    """Splits the time into loading data, computing, and waiting for other ranks. Validation and saving are left out.

    `device` is the part of computing in which the host only waited for its GPU. A step pays a few reads of the clock.
    """

    def __init__(self, context: Context, stack: ExitStack) -> None:
        self._context, self._heartbeat, self._stack = context, context.heartbeat, stack
        self._file: JsonLinesWriter | None = None
        # On GPUs the host does not block in a collective, so the GPU's own wait is measured as well.
        self._on_gpus = context.collective is not context.heartbeat.waiting
        self._lap_start = self._host_waited = self._waited_for_gpu = self._gpu_waited = self._compute_before_step = 0.0
        self._first_step = 0
        self._clear()

    def _clear(self) -> None:
        self._data = self._compute = self._wait = self._device = 0.0
        self._steps = self._examples = 0
        self._items: float = 0

    def on_start(self, model: torch.nn.Module) -> None:
        if self.run.rank == 0:
            self._file = self._stack.enter_context(closing(JsonLinesWriter(self.run.run_dir / TIMING)))
        self._first_step = self.run.step + 1
        self.restart()

    def before_step(self, model: torch.nn.Module) -> None:
        self._data += self._lap()
        self._compute_before_step = self._compute

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        run = self.run
        self._compute += self._lap()
        if self._on_gpus:
            before, self._gpu_waited = self._gpu_waited, self._context.collective.seconds
            stall = min(self._gpu_waited - before, self._compute - self._compute_before_step)
            self._compute -= stall
            self._device = max(0.0, self._device - stall)
            self._wait += stall
        self._steps += 1
        for batch in run.data.batches:
            self._examples += batch.examples
            self._items += batch.count

    def after_all_hooks(self) -> None:
        run = self.run
        if run.flags.timing_due or run.step in (self._first_step, run.total_steps):
            self.write_record()

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        self.restart()

    def count_as_compute(self) -> None:
        """For work after the step, which would otherwise count as loading the next step's data."""
        self._compute += self._lap()

    def count_as_data(self) -> None:
        self._data += self._lap()

    def count_as_device(self) -> None:
        """For a time in which the GPU was busy throughout. What the host did or waited for then has cost nothing."""
        self._host_waited = self._heartbeat.waiting.seconds
        seconds = self._lap()
        self._compute += seconds
        self._device += seconds

    def restart(self) -> None:
        """Leaves out the time since the last hook."""
        self._lap_start, self._host_waited = time.perf_counter(), self._heartbeat.waiting.seconds
        self._waited_for_gpu, self._gpu_waited = fetch.seconds_waited, self._context.collective.seconds

    def is_due(self) -> bool:
        return self._data + self._compute + self._wait >= _SECONDS_PER_RECORD

    def write_record(self) -> None:
        """Writes the times of all ranks since the last record. All ranks must call it."""
        if not self._steps:
            return
        rank, size = self._context.rank, self._context.size
        seconds = self._data + self._compute + self._wait
        device = min(self._device, self._compute)
        own = {"data": self._data, "compute": self._compute, "wait": self._wait, "device": device}
        # Each rank fills only its own column, so the sum gathers the times.
        table = [part if column == rank else 0.0 for part in own.values() for column in range(size)]
        times = [round(part, 6) for part in self._context.sum(table)]
        if self._file:
            counts = {"step": self.run.step, "steps": self._steps, "examples": self._examples}
            per_rank = {name: times[row * size : (row + 1) * size] for row, name in enumerate(own)}
            self._file.add({**counts, "items": self._items, "seconds": round(seconds, 6), **per_rank})
        self._clear()

    def _lap(self) -> float:
        """The seconds since the last lap. The host's wait for other ranks is taken out, and added to the wait."""
        now, waited, for_gpu = time.perf_counter(), self._heartbeat.waiting.seconds, fetch.seconds_waited
        elapsed, wait = now - self._lap_start, waited - self._host_waited
        self._wait += wait
        self._device += for_gpu - self._waited_for_gpu
        self._lap_start, self._host_waited, self._waited_for_gpu = now, waited, for_gpu
        return elapsed - wait
