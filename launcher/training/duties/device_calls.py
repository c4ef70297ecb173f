"""What a step asks of a simulated GPU. Only a run with `device=simulated` imports this."""

import linecache
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict

import torch

from launcher.api.step_result import StepResult
from launcher.distributed.context import Context
from launcher.runs.folder import Record
from launcher.simulated.calls import DeviceCalls, device_calls, watching_syncs
from launcher.training.duties.duty import Duty


class DeviceCallCounter(Duty):
    """Counts the launches, syncs and collectives per step, and names the user's lines that wait for the device."""

    def __init__(self, context: Context, stack: ExitStack) -> None:
        self._context = context
        self._at_start_of_step: DeviceCalls | None = None
        self._steady: Counter[DeviceCalls] = Counter()
        self._is_warm = False
        self._sync_lines: list[str] = []
        stack.enter_context(watching_syncs(self._on_sync))

    def before_step(self, model: torch.nn.Module) -> None:
        self._at_start_of_step = device_calls()

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        assert self._at_start_of_step is not None
        calls, self._at_start_of_step = device_calls() - self._at_start_of_step, None
        if not any(each.skipped for each in self.run.results.values()):
            # The first update is not steady, because it creates the optimizer's state.
            self._steady[calls] += self._is_warm
            self._is_warm = True

    def after_loop(self) -> None:
        for lines in self._context.gather(self._sync_lines):
            for line in lines:
                self._add_line(line)

    def summary(self) -> Record:
        """The most frequent counts of this rank's steady steps. A run that had no such step has None."""
        steady = (+self._steady).most_common(1)
        return {"device_calls": asdict(steady[0][0]) if steady else None, "sync_lines": self._sync_lines}

    def _on_sync(self, line: str) -> None:
        if self._at_start_of_step is not None:
            self._add_line(line)

    def _add_line(self, line: str) -> None:
        if line not in self._sync_lines:
            self._sync_lines.append(line)
            file, _, number = line.rpartition(":")
            print(f"{line} makes the host wait for the GPU during a step:")
            print(f"    {linecache.getline(file, int(number)).strip()}")
            print("  That slows a real GPU down. Keep values on the device. loss() may return its metrics as tensors.")
