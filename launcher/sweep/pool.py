"""The slot pool: runs several of a sweep's jobs at the same time on this machine's GPUs or cores."""

import math
import os
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fractions import Fraction
from multiprocessing.connection import wait

from launcher.config.hydra.job import JobCallbacks
from launcher.errors import Refusal, TrainingError, refusal
from launcher.launch.cores import own_threads, threads_per_slot, usable_cores
from launcher.launch.forkserver.client import ForkServers
from launcher.launch.job import POLL_SECONDS, Job
from launcher.launch.plan import Plan
from launcher.reporting.terminal import Silent
from launcher.sweep.results import JobRecord

# A job keeps the threads that it would have alone, because their number changes the rounding. Idle threads sleep,
# so this many threads may share one core.
_THREADS_PER_CORE = 4


@dataclass
class RunnableJob:
    """A job that passed the checks and is not finished yet, with the GPUs that the pool gives it."""

    record: JobRecord
    plan: Plan
    callbacks: JobCallbacks | None = None
    number: int = 0  # its `hydra.job.num`
    gpus: dict[str, Fraction] = field(default_factory=dict)
    display: Silent = field(default_factory=Silent)

    @property
    def slots(self) -> int:
        return int(self.plan.config.slots or 1)

    @property
    def cores(self) -> int:
        if self.plan.config.device == "cuda":
            return 0
        threads = self.slots * (1 if self.plan.config.reproducible else threads_per_slot(self.slots))
        return threads if own_threads() else max(self.slots, math.ceil(threads / _THREADS_PER_CORE))


# Gives a job that was not known at the start, or None for now. Its argument tells whether a job could start at once.
NextJob = Callable[[Callable[[RunnableJob], bool]], RunnableJob | None]


def check_pool_settings(max_jobs: object, fail_fast: object) -> None:
    if not (max_jobs is None or (type(max_jobs) is int and max_jobs > 0)) or not isinstance(fail_fast, bool):
        what = f"hydra.launcher.max_jobs={max_jobs} with fail_fast={fail_fast}"
        why = "max_jobs must be a whole number from 1, or null. fail_fast must be true or false."
        raise refusal(what, why, "For example, use hydra.launcher.max_jobs=2 hydra.launcher.fail_fast=true.")


def shared_variables(runnables: list[RunnableJob], searched: Collection[str]) -> dict[str, str]:
    """The part of `env_set` that all jobs have. The sweep's own process gets it too, for the pool and the loggers.

    Later jobs of a search may have other values for the keys in `searched`.
    """
    sets = [runnable.plan.config.env_set for runnable in runnables]
    varying = {key.rpartition("env_set.")[2] for key in searched if "env_set." in key}
    sets.append({name: value for name, value in sets[0].items() if name not in varying})
    on_gpus = any(runnable.plan.config.device == "cuda" for runnable in runnables)
    if on_gpus and len({each.get("CUDA_VISIBLE_DEVICES") for each in sets}) > 1:
        why = "It differs between the jobs, but the slot pool chooses each job's GPUs."
        raise refusal(
            "env_set.CUDA_VISIBLE_DEVICES", why, "Give all jobs one value, with the GPUs that the pool may use."
        )
    return {name: value for name, value in sets[0].items() if all(each.get(name) == value for each in sets)}


class Pool:
    """A queue of jobs. It starts them in order, each as soon as enough GPUs or cores are free."""

    def __init__(self, servers: ForkServers, gpus: int, max_jobs: int | None, fail_fast: bool) -> None:
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        # The part of each GPU that no job has. With `slots_per_gpu=N`, a worker takes 1/N of its GPU.
        self._free = dict.fromkeys((visible or [str(index) for index in range(gpus)])[:gpus], Fraction(1))
        self._gpus, self._cores = gpus, usable_cores()
        self._servers, self._max_jobs, self._fail_fast = servers, max_jobs or math.inf, fail_fast
        self._running: dict[Job, RunnableJob] = {}
        self.is_stopping = False

    def run(
        self,
        runnables: list[RunnableJob],
        signals: list[int],
        on_end: Callable[[RunnableJob], None],
        next_job: NextJob = lambda has_room: None,
    ) -> None:
        """Runs until all jobs have ended. When a signal is added to `signals`, stops the jobs and starts no more.

        Whenever the queue is empty, `next_job` may give another job.
        """
        waiting, forwarded = list(runnables), 0
        try:
            while True:
                for number in signals[forwarded:]:
                    self._stop_all(number)
                    forwarded += 1
                while not (self.is_stopping or signals):
                    if not waiting and (runnable := next_job(self._has_room)):
                        waiting.append(runnable)
                    if not (waiting and self._has_room(waiting[0])):
                        break
                    self._start(waiting.pop(0), on_end)
                if not self._running:
                    return
                wait([handle for job in self._running for handle in job.wait_handles], POLL_SECONDS)
                for job in list(self._running):
                    self._poll(job, on_end)
        finally:
            for job in self._running:
                job.close()

    def _shares_of(self, runnable: RunnableJob) -> list[Fraction]:
        """How much the job takes of each of its GPUs, the largest first. It may have more slots than there is room."""
        config, per_gpu = runnable.plan.config, runnable.plan.config.slots_per_gpu
        firsts = range(0, runnable.slots, per_gpu)[: self._gpus if config.device == "cuda" else 0]
        return [Fraction(min(per_gpu, runnable.slots - first), per_gpu) for first in firsts]

    def _gpus_for(self, runnable: RunnableJob) -> dict[str, Fraction]:
        """The least used GPUs, with the share that the job would take of each."""
        return dict(zip(sorted(self._free, key=lambda gpu: -self._free[gpu]), self._shares_of(runnable), strict=False))

    def _has_room(self, runnable: RunnableJob) -> bool:
        cores = sum(other.cores for other in self._running.values()) + runnable.cores
        has_gpus = all(share <= self._free[gpu] for gpu, share in self._gpus_for(runnable).items())
        fits = len(self._running) < self._max_jobs and has_gpus
        return not self._running or (fits and (cores <= self._cores or not runnable.cores))

    def _start(self, runnable: RunnableJob, on_end: Callable[[RunnableJob], None]) -> None:
        runnable.gpus = {}  # A job that goes on after a rung has had some before.
        try:
            job = Job(runnable.plan, runnable.display, runnable.callbacks)
        except (Refusal, TrainingError) as error:
            self._end(runnable, {"status": "failed", "error": str(error)}, on_end)
            return
        runnable.gpus = self._gpus_for(runnable)
        for gpu, share in runnable.gpus.items():
            self._free[gpu] -= share
        self._running[job] = runnable
        job.start(self._servers, {"CUDA_VISIBLE_DEVICES": ",".join(runnable.gpus)} if self._gpus else None)

    def _poll(self, job: Job, on_end: Callable[[RunnableJob], None]) -> None:
        try:
            result = job.poll()
            summary = result.summary if result else {}
        except Refusal as error:
            summary = {"status": "refused", "error": str(error)}
        if summary:
            job.close()
            self._end(self._running.pop(job), summary, on_end)

    def _end(self, runnable: RunnableJob, summary: dict, on_end: Callable[[RunnableJob], None]) -> None:
        for gpu, share in runnable.gpus.items():
            self._free[gpu] += share
        runnable.record.read_summary(summary)
        if runnable.record.status == "refused":
            runnable.record.folder = None
        on_end(runnable)
        if self._fail_fast and runnable.record.status == "failed":
            self._stop_all(signal.SIGTERM)

    def _stop_all(self, number: int) -> None:
        self.is_stopping = True
        for job in self._running:
            job.stop(number)
