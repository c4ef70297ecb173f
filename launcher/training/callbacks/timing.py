"""timing.jsonl: where each rank's time goes."""

import time
from contextlib import ExitStack, closing
from typing import Any

import torch

from launcher.distributed.context import Context
from launcher.runs.folder import TIMING, JsonLinesWriter
from launcher.training.callbacks.base import Callback
from launcher.training.step import StepResult

_SECONDS_PER_RECORD = 1.0


class Timing(Callback):
    """Splits the time into loading data, computing, and waiting for other ranks. Validation and saving are left out."""

    def __init__(self, context: Context, stack: ExitStack) -> None:
        self._context, self._stack = context, stack
        self._file: JsonLinesWriter | None = None
        # On GPUs the host does not block in a collective, so the GPU's own wait is measured as well.
        self._on_gpus = context.collective is not context.heartbeat.waiting
        self._lap_start = self._host_waited = self._device_waited = self._compute_before_step = 0.0
        self._clear()

    def on_start(self, model: torch.nn.Module) -> None:
        if self.progress.rank == 0:
            self._file = self._stack.enter_context(closing(JsonLinesWriter(self.progress.run_dir / TIMING)))
        self.restart()

    def before_step(self, model: torch.nn.Module) -> None:
        self._data += self._lap()
        self._compute_before_step = self._compute

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self.count_as_compute()
        if self._on_gpus:
            before, self._device_waited = self._device_waited, self._context.collective.seconds
            device_wait = min(self._device_waited - before, self._compute - self._compute_before_step)
            self._compute -= device_wait
            self._wait += device_wait
        self._steps += 1
        self._examples += self.progress.data.examples
        if self.progress.flags.timing_due or self.progress.step == 1:
            self.write_record()

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        self.restart()

    def count_as_compute(self) -> None:
        """For work after the step, which would otherwise count as loading the next step's data."""
        self._compute += self._lap()

    def count_as_data(self) -> None:
        self._data += self._lap()

    def restart(self) -> None:
        """Leaves out the time since the last hook."""
        self._lap_start, self._host_waited = time.perf_counter(), self._context.heartbeat.waiting.seconds
        self._device_waited = self._context.collective.seconds

    def is_due(self) -> bool:
        return self._data + self._compute + self._wait >= _SECONDS_PER_RECORD

    def write_record(self) -> None:
        """Writes the times of all ranks since the last record. All ranks must call it."""
        if not self._steps:
            return
        rank, size, own = self._context.rank, self._context.size, (self._data, self._compute, self._wait)
        # Each rank fills only its own column, so the sum gathers the times.
        table = [seconds if column == rank else 0.0 for seconds in own for column in range(size)]
        times = [round(seconds, 6) for seconds in self._context.sum(table)]
        if self._file:
            counts = {"step": self.progress.step, "steps": self._steps, "examples": self._examples}
            per_rank = {"data": times[:size], "compute": times[size : 2 * size], "wait": times[2 * size :]}
            self._file.add({**counts, "seconds": round(sum(own), 6), **per_rank})
        self._clear()

    def _lap(self) -> float:
        """The seconds since the last lap. The host's wait for other ranks is taken out, and added to the wait."""
        now, waited = time.perf_counter(), self._context.heartbeat.waiting.seconds
        elapsed, wait = now - self._lap_start, waited - self._host_waited
        self._lap_start, self._host_waited = now, waited
        self._wait += wait
        return elapsed - wait

    def _clear(self) -> None:
        self._data = self._compute = self._wait = 0.0
        self._steps = self._examples = 0
