"""Telling a GPU's own work from its wait for other ranks.

The host only queues a collective, and later blocks in one sync for all that the GPU has to do. Two events around the
collective show which part of that time the GPU spent waiting.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from launcher.distributed import accelerator
from launcher.distributed.heartbeat import NO_ANSWER, RankStatus

_WATCH_SECONDS = 0.25
# The built-in loop collects the finished collectives once per step. This bounds their number in other loops.
_MAX_UNCOLLECTED = 256


@dataclass(slots=True)
class Collective:
    """The GPU events before and after one collective."""

    reached: torch.Event  # done when the GPU has finished all that was queued before the collective
    finished: torch.Event | None = None
    is_timed: bool = True
    needed: torch.Event | None = None  # where the compute stream waits for a collective of another stream

    @property
    def is_over(self) -> bool:
        return self.finished is not None and self.finished.query() and (self.needed is None or self.needed.query())

    def stall(self) -> float:
        """The seconds for which the compute stream stood still."""
        if self.finished is None or not self.is_timed:
            return 0.0
        milliseconds = self.reached.elapsed_time(self.finished)
        if self.needed is not None:
            milliseconds = min(milliseconds, max(0.0, self.needed.elapsed_time(self.finished)))
        return milliseconds / 1000


class DeviceWait:
    """A context for collectives that the compute stream waits for. It never blocks the host."""

    def __init__(self, status: RankStatus, device: torch.device) -> None:
        self._status, self._device = status, device
        self._queued: deque[Collective] = deque()
        self._seconds = 0.0
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def __enter__(self) -> None:
        if len(self._queued) >= _MAX_UNCOLLECTED:
            self._collect_finished()
        self._queued.append(Collective(accelerator.record_event(self._device)))

    def __exit__(self, *_: object) -> None:
        self._queued[-1].finished = accelerator.record_event(self._device)
        self._status.beats += 1

    @contextmanager
    def overlapped(self) -> Iterator[Collective]:
        """For a collective on another stream. It shows who waits in a hang, but has no seconds until `count`."""
        with self:
            self._queued[-1].is_timed = False
            yield self._queued[-1]

    def count(self, overlapped: Collective, needed: torch.Event) -> None:
        """Counts the part of a collective that comes after `needed`, an event of the compute stream."""
        self._queued.append(Collective(overlapped.reached, overlapped.finished, needed=needed))

    @property
    def seconds(self) -> float:
        """The total time that the compute stream has waited for the collectives that are over."""
        self._collect_finished()
        return self._seconds

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(1.0)

    def _collect_finished(self) -> None:
        # A collective without an end was left by an error, such as running out of memory in the backward pass.
        while self._queued and (self._queued[0].finished is None or self._queued[0].is_over):
            self._seconds += self._queued.popleft().stall()

    def _watch(self) -> None:
        # A thread that asks about an event would otherwise create a CUDA context on GPU 0.
        accelerator.set_device(self._device)
        while not self._closed.wait(_WATCH_SECONDS):
            # While the main thread waits in a copy such as `.item()`, the driver does not answer other threads.
            self._status.waiting_on_device = NO_ANSWER
            with suppress(RuntimeError):  # A kernel has failed, which the main thread reports.
                current = next((each for each in self._queued.copy() if not each.is_over), None)
                self._status.waiting_on_device = current is not None and current.reached.query()
