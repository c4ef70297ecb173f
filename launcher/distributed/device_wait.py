"""Telling a GPU's own work from its wait for other ranks.

The host only queues a collective, and later blocks in one sync for all that the GPU has to do. Two events around the
collective show which part of that time the GPU spent waiting.
"""

import threading
from collections import deque
from dataclasses import dataclass

import torch

from launcher.distributed import accelerator
from launcher.distributed.heartbeat import RankStatus

_WATCH_SECONDS = 0.25


@dataclass
class _Collective:
    """The GPU events before and after one collective."""

    reached: torch.Event  # done when the GPU has finished all that was queued before the collective
    finished: torch.Event | None = None

    @property
    def is_over(self) -> bool:
        return self.finished is not None and self.finished.query()


class DeviceWait:
    """A context for collectives on GPU tensors. It never blocks the host."""

    def __init__(self, status: RankStatus, device: torch.device) -> None:
        self._status, self._device = status, device
        self._queued: deque[_Collective] = deque()
        self._seconds = 0.0
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def __enter__(self) -> None:
        self._collect_finished()
        self._queued.append(_Collective(accelerator.record_event(self._device)))

    def __exit__(self, *_: object) -> None:
        self._queued[-1].finished = accelerator.record_event(self._device)
        self._status.beats += 1

    @property
    def seconds(self) -> float:
        """The total time that the GPU has spent in the collectives that are over."""
        self._collect_finished()
        return self._seconds

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(1.0)

    def _collect_finished(self) -> None:
        # A collective without an end was left by an error, such as running out of memory in the backward pass.
        while self._queued and (self._queued[0].finished is None or self._queued[0].is_over):
            first = self._queued.popleft()
            if first.finished is not None:
                self._seconds += first.reached.elapsed_time(first.finished) / 1000

    def _watch(self) -> None:
        # A thread that asks about an event would otherwise create a CUDA context on GPU 0.
        accelerator.set_device(self._device)
        while not self._closed.wait(_WATCH_SECONDS):
            current = next((each for each in self._queued.copy() if not each.is_over), None)
            self._status.waiting_on_device = current is not None and current.reached.query()
