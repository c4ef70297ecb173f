"""A sweep: running its jobs that are not finished, and ranking the results."""

import math
import os
import shlex
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, env_override

from launcher.config.compose.composer import Request
from launcher.config.compose.quoting import shell_override
from launcher.config.compose.sweep import HydraSweep, determined_overrides
from launcher.config.secrets import typed_secrets
from launcher.errors import refusal
from launcher.launch.exit_status import ExitStatus, signal_name
from launcher.launch.forkserver.client import shared_servers
from launcher.launch.job import STOPPING
from launcher.lifetime import catching_stops, passing_on_ctrl_z
from launcher.reporting.terminal import Display, count
from launcher.runs import folder as files
from launcher.sweep.jobs import Jobs
from launcher.sweep.other_launcher import hand_over
from launcher.sweep.pool import NextJob, Pool, RunnableJob, check_pool_settings, shared_variables
from launcher.sweep.results import JobRecord, label, table_text, write_results
from launcher.sweep.search_settings import read_search_settings


class _EndSweep(BaseException):
    """Ends the sweeper early. It is no `Exception`, so the sweeper's own handlers do not catch it."""


def run_sweep(request: Request, check_only: bool = False) -> int:
    if request.cluster.rank is not None:
        why = f"{request.cluster.name} has started several workers, and each of them would run the whole sweep."
        raise refusal("-m inside another launch", why, "Run `python -m launcher -m` by itself.")
    request = replace(request, in_sweep=True)
    if added := determined_overrides(request):
        Display().line(f"The Determined file adds: {shlex.join(added)}")
    with ExitStack() as stack:
        return Sweep(replace(request, overrides=[*request.overrides, *added]), check_only, stack).run()


class Sweep:
    """One `-m` command. Hydra's sweeper chooses the overrides, and passes them to `launch` in batches.

    With `hydra/sweeper=optuna`, a `Search` takes the sweeper's place, and adds them to the `Jobs` one by one.
    """

    def __init__(self, request: Request, check_only: bool, stack: ExitStack) -> None:
        self._hydra, self._display = HydraSweep(request), Display()
        self._request, self._check_only = replace(request, hydra_overrides=self._hydra.own_overrides), check_only
        self._servers = stack.enter_context(shared_servers())
        self._jobs = Jobs(self._request, self._hydra, self._servers, check_only, stack)
        self._late_refusals = 0
        self._searched: set[str] = set()  # the keys whose values a search chooses
        self._planned = 0  # the number of jobs that a search will have

    def run(self) -> int:
        with suppress(_EndSweep), self._hydra.running(str(self._jobs.folder)):
            if self._hydra.uses_optuna:
                self._search()
            else:
                self._hydra.run_sweeper(self, self._jobs.objective.mode)
        if self._check_only:
            return 0
        self._write_results()
        self._display.line(f"\n{table_text(self._jobs.records, self._jobs.objective)}")
        if self._jobs.wants_report:
            from launcher.reporting.page import write_report

            write_report([self._jobs.folder], self._jobs.folder / files.REPORT)
        if pruned := sum(job.status == "pruned" for job in self._jobs.records):
            steps = count(sum(job.steps or 0 for job in self._jobs.records), "step")
            jobs = count(len(self._jobs.records), "job")
            self._display.line(f"Pruned {pruned:,} of {jobs}. All jobs together have {steps}.")
        self._display.line(f"Sweep folder: {self._jobs.folder}")
        statuses = {job.status for job in self._jobs.records}
        if self._jobs.signals or "stopped" in statuses:
            how = f" by {signal_name(self._jobs.signals[0])}" if self._jobs.signals else ""
            place = shell_override("hydra.sweep.dir", self._jobs.folder)
            self._display.line(f"Stopped{how}. To continue, run the same command with {place}")
        if self._jobs.signals:
            return 128 + self._jobs.signals[0]
        if "failed" in statuses or self._late_refusals:
            return 1
        if "pruned" in statuses and "completed" not in statuses:
            self._display.warn(f"No job was completed: none kept a finite {self._jobs.objective.metric} at the rungs.")
            return 1
        return 128 + signal.SIGTERM if "stopped" in statuses else 0 if "completed" in statuses else 2

    def __call__(self, _: Any) -> None:
        raise TypeError("A sweep's jobs are started by its launcher plugin.")

    def launch(self, batch: Sequence[Sequence[str]], max_jobs: int | None, fail_fast: bool) -> list[JobReturn]:
        check_pool_settings(max_jobs, fail_fast)
        # Sweepers put a backslash before a colon. It is not needed, and it would show in every table.
        jobs = [JobRecord([*self._hydra.shared, *(text.replace("\\:", ":") for text in texts)]) for texts in batch]
        runnables = self._jobs.add_batch(jobs)
        refused = [job for job in jobs if job.status == "refused"]
        done = sum(job.status == "completed" for job in jobs)
        paused = sum(job.status == "paused" for job in jobs)
        counts = [f"{len(runnables) - paused} to run", *([f"{done} finished before"] if done else [])]
        counts += [*([f"{paused} at a rung"] if paused else []), f"{len(refused)} refused"]
        self._display.line(f"{count(len(jobs), 'job')}: {', '.join(counts)}.")
        self._jobs.show_refused()
        if self._check_only:
            raise _EndSweep
        self._jobs.folders.save()
        self._write_results()
        self._run_jobs(
            runnables, lambda _: self._jobs.pruner.promote() if self._jobs.pruner else None, max_jobs, fail_fast
        )
        return [self._to_job_return(job) for job in jobs]

    def _search(self) -> None:
        # These import Optuna, which is an extra.
        from launcher.sweep.search import Search, open_study

        settings, (max_jobs, fail_fast) = read_search_settings(self._hydra), self._hydra.pool_settings()
        check_pool_settings(max_jobs, fail_fast)
        folder = None if self._check_only else self._jobs.folders
        study, space = open_study(settings, self._hydra, self._jobs.objective, folder, self._jobs.warn_once)
        search = Search(self._jobs, study, space.fixed, settings.n_trials, self._hydra.config)
        self._planned, self._searched = search.n_trials, {key.lstrip("+") for key in space.distributions}
        runnables = search.start()
        earlier = f", which has {count(study.earlier_trials, 'trial')} so far" if study.earlier_trials else ""
        self._display.line(f"A search of {count(search.n_trials, 'trial')}, in the study {study.name}{earlier}.")
        self._jobs.show_refused()
        if self._check_only:
            raise _EndSweep

        def next_job(has_room: Callable[[RunnableJob], bool]) -> RunnableJob | None:
            runnable = search.next_job(has_room)
            self._jobs.show_refused()
            if runnable:
                self._write_results()
            return runnable

        self._write_results()
        limits = [limit for limit in (max_jobs, settings.n_jobs) if limit]
        try:
            self._run_jobs(runnables, next_job, min(limits, default=None if self._hydra.uses_pool else 2), fail_fast)
        except _EndSweep:
            search.finish()
            raise
        search.finish()

    def _run_jobs(self, runnables: list[RunnableJob], next_job: NextJob, max_jobs: int | None, fail_fast: bool) -> None:
        """Runs those of `runnables` that are pending, and all that `next_job` gives."""
        waiting = [runnable for runnable in runnables if runnable.record.status == "pending"]
        if runnables and self._hydra.uses_pool:
            with env_override(shared_variables(runnables, self._searched)):
                self._run_in_pool(waiting, next_job, max_jobs, fail_fast)
        elif runnables:
            # That launcher returns only when all its jobs have ended, so they run in rounds.
            size = max_jobs if self._hydra.uses_optuna else None
            while batch := list(islice(chain(waiting, iter(lambda: next_job(lambda _: True), None)), size)):
                self._run_with_other_launcher(batch)
                waiting = waiting[len(batch) :]
        if self._jobs.pruner:
            self._jobs.pruner.finish()

    def _run_in_pool(
        self, waiting: list[RunnableJob], next_job: NextJob, max_jobs: int | None, fail_fast: bool
    ) -> None:
        on_gpus = "device" in self._searched or any(each.plan.config.device == "cuda" for each in self._jobs.runnables)
        gpus = self._servers.for_device("cuda").call("launcher.launch.worker:count_gpus") if on_gpus else 0
        pool = Pool(self._servers, gpus, max_jobs, fail_fast)

        def on_signal(number: int) -> None:
            if not self._jobs.signals:
                with suppress(OSError):  # After SIGHUP, the terminal is gone.
                    os.write(2, f"{STOPPING}\n".encode())
            self._jobs.signals.append(number)

        def on_end(ended: RunnableJob) -> None:
            self._on_end(ended)
            # The pool starts more jobs now, and the sweep's folder may have been renamed.
            folder = self._jobs.folder
            for each in self._jobs.runnables:
                if each.record.folder and each.plan.config.run_dir != (run_dir := str(folder / each.record.folder)):
                    each.plan = replace(each.plan, config=replace(each.plan.config, run_dir=run_dir))

        with catching_stops(on_signal), passing_on_ctrl_z(self._servers.set_paused):
            pool.run(waiting, self._jobs.signals, on_end, next_job)
        if pool.is_stopping or self._jobs.signals:
            raise _EndSweep

    def _run_with_other_launcher(self, runnables: list[RunnableJob]) -> None:
        if any(typed_secrets(asdict(each.plan.config)) for each in runnables):
            # submitit stores each job's command line there, so only the owner may read it.
            (self._jobs.folder / ".submitit").mkdir(exist_ok=True)
            (self._jobs.folder / ".submitit").chmod(0o700)
        for runnable in hand_over(runnables, self._request, self._hydra, self._display, self._count_ended()):
            self._on_end(runnable)

    def _on_end(self, runnable: RunnableJob) -> None:
        job = runnable.record
        if self._jobs.pruner:
            self._jobs.pruner.on_end(runnable)
        self._late_refusals += job.status == "refused"
        for warning in runnable.display.warnings:
            self._jobs.warn_once(warning)
        value = "" if job.objective is None else f", {self._jobs.objective.metric} {job.objective:.5g}"
        error = f"\n  {ExitStatus.failure('', job.error).headline}" if job.error else ""
        status = f"paused at step {job.steps}" if job.status == "paused" else job.status
        place = f"[{self._count_ended()}/{max(len(self._jobs.records), self._planned)}]"
        self._display.line(f"{place} {label(job, self._jobs.records)}: {status}{value}{error}")
        self._write_results()

    def _count_ended(self) -> int:
        """With pruning, it counts the jobs that have reached their first rung."""
        return sum(job.status != "pending" or bool(job.rungs) for job in self._jobs.records)

    def _to_job_return(self, job: JobRecord) -> JobReturn:
        """A job without a result gets the worst value, so that a search avoids similar settings."""
        value = job.objective if job.status == "completed" else None
        worst = -math.inf if self._jobs.objective.mode == "max" else math.inf
        return JobReturn(job.overrides, status=JobStatus.COMPLETED, _return_value=worst if value is None else value)

    def _write_results(self) -> None:
        write_results(self._jobs.folder, self._jobs.records, self._jobs.objective)
