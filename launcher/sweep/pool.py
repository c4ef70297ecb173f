"""The slot pool: a sweep's jobs side by side on this machine's GPUs or cores."""

import math
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from launcher.errors import Refusal, TrainingError
from launcher.launch.cores import own_threads, threads_per_slot, usable_cores
from launcher.launch.forkserver.client import ForkServers
from launcher.launch.job import POLL_SECONDS, Job
from launcher.launch.plan import Plan
from launcher.runs.progress import Silent
from launcher.sweep.results import Cell

# A job keeps the threads that it would have alone, because their number changes the rounding. They sleep when idle,
# and this many of them may share a core.
_THREADS_A_CORE = 4


@dataclass
class Entry:
    """A runnable cell. Its plan has been placed on this machine."""

    cell: Cell
    plan: Plan
    gpus: list[str] = field(default_factory=list)
    display: Silent = field(default_factory=Silent)

    @property
    def slots(self) -> int:
        return int(self.plan.config.slots or 1)

    @property
    def cores(self) -> int:
        if self.plan.config.device == "cuda":
            return 0
        threads = self.slots * (1 if self.plan.config.reproducible else threads_per_slot(self.slots))
        return threads if own_threads() else max(self.slots, math.ceil(threads / _THREADS_A_CORE))


class Pool:
    def __init__(self, servers: ForkServers, gpus: int, max_jobs: int | None, fail_fast: bool) -> None:
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        self._free_gpus = (visible or [str(index) for index in range(gpus)])[:gpus]
        self._gpus, self._cores = gpus, usable_cores()
        self._servers, self._max_jobs, self._fail_fast = servers, max_jobs or math.inf, fail_fast
        self._running: dict[Job, Entry] = {}
        self.is_stopping = False

    def run(self, entries: list[Entry], caught: list[int], ended: Callable[[Entry], None]) -> None:
        """Returns when all have ended, or when the running ones have stopped after a signal that came into `caught`."""
        waiting, passed_on = list(entries), 0
        try:
            while True:
                for number in caught[passed_on:]:
                    self._stop_all(number)
                    passed_on += 1
                while waiting and not self.is_stopping and self._has_room(waiting[0]):
                    self._start(waiting.pop(0), ended)
                if not self._running:
                    return
                wait([handle for job in self._running for handle in job.wait_handles], POLL_SECONDS)
                for job in list(self._running):
                    self._poll(job, ended)
        finally:
            for job in self._running:
                job.close()

    def _gpus_for(self, entry: Entry) -> int:
        return min(entry.slots, self._gpus) if entry.plan.config.device == "cuda" else 0

    def _has_room(self, entry: Entry) -> bool:
        cores = sum(other.cores for other in self._running.values()) + entry.cores
        fits = len(self._running) < self._max_jobs and self._gpus_for(entry) <= len(self._free_gpus)
        return not self._running or (fits and (cores <= self._cores or not entry.cores))

    def _start(self, entry: Entry, ended: Callable[[Entry], None]) -> None:
        try:
            job = Job(entry.plan, entry.display)
        except (Refusal, TrainingError) as error:
            self._end(entry, {"status": "failed", "error": str(error)}, ended)
            return
        entry.gpus = [self._free_gpus.pop(0) for _ in range(self._gpus_for(entry))]
        self._running[job] = entry
        job.start(self._servers, {"CUDA_VISIBLE_DEVICES": ",".join(entry.gpus)} if self._gpus else None)

    def _poll(self, job: Job, ended: Callable[[Entry], None]) -> None:
        try:
            result = job.poll()
            summary = result.summary if result else {}
        except Refusal as error:
            summary = {"status": "refused", "error": str(error)}
        if summary:
            job.close()
            self._end(self._running.pop(job), summary, ended)

    def _end(self, entry: Entry, summary: dict, ended: Callable[[Entry], None]) -> None:
        self._free_gpus += entry.gpus
        entry.cell.take(summary)
        if entry.cell.status == "refused":
            entry.cell.folder = None
        ended(entry)
        if self._fail_fast and entry.cell.status == "failed":
            self._stop_all(signal.SIGTERM)

    def _stop_all(self, number: int) -> None:
        self.is_stopping = True
        for job in self._running:
            job.stop(number)
