"""A sweep: checking its jobs, giving each a folder, running what is not finished, and ranking the results."""

import importlib
import math
import os
import shlex
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, env_override

from launcher.config.compose.composer import Request, compose
from launcher.config.compose.quoting import shell_override
from launcher.config.compose.sweep import HydraSweep, determined_overrides
from launcher.config.hydra.files import reading_files_once
from launcher.config.schema import Config, Prune, flatten
from launcher.config.secrets import typed_secrets
from launcher.config.yaml_file import read_yaml
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus, signal_name
from launcher.launch.forkserver.client import shared_servers
from launcher.launch.job import STOPPING, check_on_machine
from launcher.launch.plan import Plan
from launcher.lifetime import catching_stops, passing_on_ctrl_z
from launcher.reporting.terminal import Display, count
from launcher.runs import folder as files
from launcher.runs.resume import check_folder
from launcher.storage.start import check_stores
from launcher.sweep.check_many import check_together
from launcher.sweep.folder import SweepFolder
from launcher.sweep.other_launcher import hand_over
from launcher.sweep.pool import NextJob, Pool, RunnableJob, check_pool_settings, shared_variables
from launcher.sweep.pruning import Pruner
from launcher.sweep.results import JobRecord, label, table_text, write_results
from launcher.sweep.search_settings import read_search_settings, require_optuna


class _EndSweep(BaseException):
    """Ends the sweeper early. It is no `Exception`, so the sweeper's own handlers do not catch it."""


def _folder_layer(folder: Path, overrides: list[str]) -> dict[str, str | None]:
    """A new job takes over a run that it finds at `upload_to` only if the user has asked for that."""
    resumes = files.holds_run(folder) or "resume=auto" in overrides
    return {"run_dir": str(folder).replace("${", "\\${"), "resume": "auto" if resumes else None}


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

    With `hydra/sweeper=optuna`, a `Search` takes the sweeper's place, and passes them to `add_job` one by one.
    """

    def __init__(self, request: Request, check_only: bool, stack: ExitStack) -> None:
        self._hydra, self._display = HydraSweep(request), Display()
        self._request, self._check_only = replace(request, hydra_overrides=self._hydra.own_overrides), check_only
        self._servers = stack.enter_context(shared_servers())
        self._jobs: list[JobRecord] = []
        self._problems: list[Problem] = []
        self._signals: list[int] = []
        self._warned: set[str] = set()
        self._unshown_refusals: list[JobRecord] = []
        self._runnables: list[RunnableJob] = []
        self._wants_report, self._late_refusals = True, 0
        self.pruner: Pruner | None = None
        self._first_config: Config | None = None
        self._store_is_down = False
        for note in self._hydra.notes:
            self._warn_once(note)
        self._searched: set[str] = set()  # the keys whose values a search chooses
        self._planned = 0  # the number of jobs that a search will have
        example = self._example_config()
        self._objective, self.prunes = example.objective, example.prune.name != "none"
        if self._hydra.uses_optuna:
            require_optuna()
        asked = self._hydra.folder or (stack.enter_context(TemporaryDirectory()) if check_only else None)
        self._folders = stack.enter_context(closing(SweepFolder(asked)))
        if edited := self._folders.edited:
            paths = ", ".join(sorted({path for each in edited.values() for path in each}))
            change = f"The code has changed since {count(len(edited), 'job')} of this sweep finished: {paths}."
            if self._hydra.searches or self.prunes:
                fix = "Their results would choose the next jobs. Undo the change, or choose another hydra.sweep.dir."
                raise refusal(f"the sweep in {self.folder}", change, fix)
            self._warn_once(f"{change} They are not ranked with new jobs. To repeat them, give a new hydra.sweep.dir.")

    @property
    def folder(self) -> Path:
        return self._folders.path

    @property
    def is_stopping(self) -> bool:
        return bool(self._signals)

    def _example_config(self) -> Config:
        """For what all jobs have in common. The checks of the jobs themselves report any mistake."""
        for overrides in (self._hydra.example_overrides, self._hydra.fixed_overrides):
            with suppress(Refusal):
                return compose(replace(self._request, overrides=overrides(), job_number=0), check=False).config
        return Config()

    def run(self) -> int:
        with suppress(_EndSweep), self._hydra.running(str(self.folder)):
            if self._hydra.uses_optuna:
                self._search()
            else:
                self._hydra.run_sweeper(self, self._objective.mode)
        if self._check_only:
            return 0
        self._write_results()
        self._display.line(f"\n{table_text(self._jobs, self._objective)}")
        if self._wants_report:
            from launcher.reporting.page import write_report

            write_report([self.folder], self.folder / files.REPORT)
        if pruned := sum(job.status == "pruned" for job in self._jobs):
            steps = count(sum(job.steps or 0 for job in self._jobs), "step")
            self._display.line(f"Pruned {pruned:,} of {count(len(self._jobs), 'job')}. All jobs together have {steps}.")
        self._display.line(f"Sweep folder: {self.folder}")
        statuses = {job.status for job in self._jobs}
        if self._signals or "stopped" in statuses:
            how = f" by {signal_name(self._signals[0])}" if self._signals else ""
            place = shell_override("hydra.sweep.dir", self.folder)
            self._display.line(f"Stopped{how}. To continue, run the same command with {place}")
        if self._signals:
            return 128 + self._signals[0]
        if "failed" in statuses or self._late_refusals:
            return 1
        if "pruned" in statuses and "completed" not in statuses:
            self._display.warn(f"No job was completed: none kept a finite {self._objective.metric} at the rungs.")
            return 1
        return 128 + signal.SIGTERM if "stopped" in statuses else 0 if "completed" in statuses else 2

    def __call__(self, _: Any) -> None:
        raise TypeError("A sweep's jobs are started by its launcher plugin.")

    def launch(self, batch: Sequence[Sequence[str]], max_jobs: int | None, fail_fast: bool) -> list[JobReturn]:
        check_pool_settings(max_jobs, fail_fast)
        # Sweepers put a backslash before a colon. It is not needed, and it would show in every table.
        jobs = [JobRecord([*self._hydra.shared, *(text.replace("\\:", ":") for text in texts)]) for texts in batch]
        before, self._jobs = len(self._jobs), self._jobs + jobs
        with reading_files_once():
            runnables = [each for number, job in enumerate(jobs, before) if (each := self._check(job, number))]
        if runnables and self._hydra.uses_pool:
            if self._wants_report:
                # Import it now, while this process waits for the fork server to import torch.
                importlib.import_module("launcher.reporting.page")
            runnables = self._check_all_on_machine(runnables)
        refused = [job for job in jobs if job.status == "refused"]
        if not before and (error := self.refusal_of_all_jobs()):
            raise error
        done = sum(job.status == "completed" for job in jobs)
        paused = sum(job.status == "paused" for job in jobs)
        counts = [f"{len(runnables) - paused} to run", *([f"{done} finished before"] if done else [])]
        counts += [*([f"{paused} at a rung"] if paused else []), f"{len(refused)} refused"]
        self._display.line(f"{count(len(jobs), 'job')}: {', '.join(counts)}.")
        self._show_refused()
        if self._check_only:
            raise _EndSweep
        self._folders.save()
        self._write_results()
        self._run_jobs(runnables, lambda _: self.pruner.promote() if self.pruner else None, max_jobs, fail_fast)
        return [self._to_job_return(job) for job in jobs]

    def refusal_of_all_jobs(self) -> Refusal | None:
        """A search goes on if its first values only break a rule. Any other mistake would refuse every trial."""
        can_recover = self._hydra.searches and all(problem.rule for problem in self._problems)
        if can_recover or any(job.status != "refused" for job in self._jobs):
            return None
        return Refusal(*dict.fromkeys(self._problems))

    def _show_refused(self) -> None:
        for job in self._unshown_refusals:
            self._display.line(f"Skipping {label(job, self._jobs)}\n  " + str(job.error).replace("\n", "\n  "))
        self._unshown_refusals.clear()

    def _search(self) -> None:
        # These import Optuna, which is an extra.
        from launcher.sweep.search import Search, open_study

        settings, (max_jobs, fail_fast) = read_search_settings(self._hydra), self._hydra.pool_settings()
        check_pool_settings(max_jobs, fail_fast)
        folder = None if self._check_only else self._folders
        study, space = open_study(settings, self._hydra, self._objective, folder, self._warn_once)
        search = Search(self, study, space.fixed, settings.n_trials, self._hydra.config)
        self._planned, self._searched = search.n_trials, {key.lstrip("+") for key in space.distributions}
        runnables = search.start()
        earlier = f", which has {count(study.earlier_trials, 'trial')} so far" if study.earlier_trials else ""
        self._display.line(f"A search of {count(search.n_trials, 'trial')}, in the study {study.name}{earlier}.")
        self._show_refused()
        if self._check_only:
            raise _EndSweep

        def next_job(has_room: Callable[[RunnableJob], bool]) -> RunnableJob | None:
            runnable = search.next_job(has_room)
            self._show_refused()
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

    def add_job(self, overrides: list[str], may_run: bool) -> tuple[JobRecord, RunnableJob | None]:
        """Checks one more job of a search. The second result is None if it is refused, or has finished before."""
        self._jobs.append(job := JobRecord([*self._hydra.shared, *overrides]))
        runnable = self._check(job, len(self._jobs) - 1)
        if runnable and may_run and self._hydra.uses_pool and not self._check_on_machine(runnable):
            runnable = None
        if job.folder and not self._check_only:
            self._folders.save()
        return job, runnable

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
        if self.pruner:
            self.pruner.finish()

    def _check(self, job: JobRecord, number: int) -> RunnableJob | None:
        """Composes and checks the job. Returns None if it is refused, or if it has finished before."""
        name = self._folders.choose_name(job.overrides, lambda: self._hydra.subfolder(number, job.overrides))
        try:
            request = replace(self._request, overrides=job.overrides, job_number=number, job_folder=name)
            composed = compose(replace(request, layers=[_folder_layer(self.folder / name, job.overrides)]))
            # Pruning belongs to the sweep. A job's saved config is that of its single run.
            plan, callbacks = Plan(replace(composed.config, prune=Prune())), composed.callbacks(self._hydra.callbacks)
            if any(text.lstrip("+").startswith("resume=") and text != "resume=auto" for text in job.overrides):
                raise refusal(
                    "resume= in a sweep",
                    "A sweep resumes its own jobs.",
                    "Use init_from=RUN, or hydra.sweep.dir=SWEEP.",
                )
            checked = check_folder(plan.config, self._warn_once)
            # Waiting for a store that is down takes a while, so that is done for one job only.
            self._store_is_down = self._store_is_down or check_stores(plan.config, self._warn_once).is_down
            if self._hydra.uses_pool and plan.config.node_range[1] > 1:
                why = "The slot pool runs its jobs on this node."
                raise refusal(f"nodes={plan.config.nodes} in a sweep", why, "Use hydra/launcher=submitit_slurm.")
            summary = files.read_json(self.folder / name / files.SUMMARY)
            is_finished = summary.get("status") == "completed" and _is_saved_config(checked)
        except (Refusal, TrainingError) as error:
            self._reject(job, error)
            return None
        for note in composed.notes:
            self._warn_once(note)
        self._folders.assign(name, job.overrides)
        job.folder, self._wants_report = name, plan.config.report
        self._objective = self._objective if self._hydra.searches else plan.config.objective
        if is_finished:
            job.read_summary(summary)
            job.edited = self._folders.edited.get(name, [])
        runnable = RunnableJob(job, plan, callbacks, number)
        if pruner := self._pruner_for(composed.config):
            pruner.add(runnable)
        if is_finished:
            return None
        if self._hydra.uses_pool:
            # Start the fork server, so that it imports torch meanwhile. `_check_on_machine` reports a refusal.
            with suppress(Refusal):
                self._servers.for_job(plan.config)
        self._runnables.append(runnable)
        return runnable

    def _pruner_for(self, config: Config) -> Pruner | None:
        """The sweep's pruner, which the first job's config decides. A smoke run is too short to be pruned."""
        first = self._first_config = self._first_config or config
        if "asha" not in (first.prune.name, config.prune.name) or config.smoke:
            return None
        if (first.prune, first.objective) != (config.prune, config.objective):
            why = "Pruning compares the jobs, so they need the same prune.* and objective.*."
            raise refusal("a pruned sweep over prune or objective", why, "Run one sweep for each value.")
        self._hydra.require_all_jobs_at_once()
        self.pruner = self.pruner or Pruner(self._folders, config.prune, config.objective, not self._hydra.searches)
        return self.pruner

    def _check_all_on_machine(self, runnables: list[RunnableJob]) -> list[RunnableJob]:
        results: Sequence[Plan | Refusal | None] = [None] * len(runnables)
        with suppress(Refusal):  # A fork server cannot start. Each job's own check reports that.
            results = check_together([runnable.plan for runnable in runnables], self._servers)
        passed = []
        for runnable, result in zip(runnables, results, strict=True):
            if isinstance(result, Refusal):
                self._reject(runnable.record, result)
            elif result or self._check_on_machine(runnable):
                runnable.plan = result or runnable.plan
                passed.append(runnable)
        return passed

    def _check_on_machine(self, runnable: RunnableJob) -> bool:
        """Whether the job passes the checks that need its recipe's class or the devices."""
        try:
            runnable.plan = check_on_machine(runnable.plan, self._servers)
        except (Refusal, TrainingError) as error:
            self._reject(runnable.record, error)
            return False
        return True

    def _reject(self, job: JobRecord, error: Refusal | TrainingError) -> None:
        job.status, job.error, job.folder = "refused" if isinstance(error, Refusal) else "failed", str(error), None
        if isinstance(error, Refusal):
            self._problems += error.problems
            self._unshown_refusals.append(job)
        else:
            self._display.warn(f"{label(job, self._jobs)} failed.\n{error}")

    def _run_in_pool(
        self, waiting: list[RunnableJob], next_job: NextJob, max_jobs: int | None, fail_fast: bool
    ) -> None:
        on_gpus = "device" in self._searched or any(each.plan.config.device == "cuda" for each in self._runnables)
        gpus = self._servers.for_device("cuda").call("launcher.launch.worker:count_gpus") if on_gpus else 0
        pool = Pool(self._servers, gpus, max_jobs, fail_fast)

        def on_signal(number: int) -> None:
            if not self._signals:
                with suppress(OSError):  # After SIGHUP, the terminal is gone.
                    os.write(2, f"{STOPPING}\n".encode())
            self._signals.append(number)

        def on_end(ended: RunnableJob) -> None:
            self._on_end(ended)
            # The pool starts more jobs now, and the sweep's folder may have been renamed.
            folder = self.folder
            for each in self._runnables:
                if each.record.folder and each.plan.config.run_dir != (run_dir := str(folder / each.record.folder)):
                    each.plan = replace(each.plan, config=replace(each.plan.config, run_dir=run_dir))

        with catching_stops(on_signal), passing_on_ctrl_z(self._servers.set_paused):
            pool.run(waiting, self._signals, on_end, next_job)
        if pool.is_stopping or self._signals:
            raise _EndSweep

    def _run_with_other_launcher(self, runnables: list[RunnableJob]) -> None:
        if any(typed_secrets(asdict(each.plan.config)) for each in runnables):
            # submitit stores each job's command line there, so only the owner may read it.
            (self.folder / ".submitit").mkdir(exist_ok=True)
            (self.folder / ".submitit").chmod(0o700)
        for runnable in hand_over(runnables, self._request, self._hydra, self._display, self._count_ended()):
            self._on_end(runnable)

    def _on_end(self, runnable: RunnableJob) -> None:
        job = runnable.record
        if self.pruner:
            self.pruner.on_end(runnable)
        self._late_refusals += job.status == "refused"
        for warning in runnable.display.warnings:
            self._warn_once(warning)
        value = "" if job.objective is None else f", {self._objective.metric} {job.objective:.5g}"
        error = f"\n  {ExitStatus.failure('', job.error).headline}" if job.error else ""
        status = f"paused at step {job.steps}" if job.status == "paused" else job.status
        place = f"[{self._count_ended()}/{max(len(self._jobs), self._planned)}]"
        self._display.line(f"{place} {label(job, self._jobs)}: {status}{value}{error}")
        self._write_results()

    def _count_ended(self) -> int:
        """With pruning, it counts the jobs that have reached their first rung."""
        return sum(job.status != "pending" or bool(job.rungs) for job in self._jobs)

    def _to_job_return(self, job: JobRecord) -> JobReturn:
        """A job without a result gets the worst value, so that a search avoids similar settings."""
        value = job.objective if job.status == "completed" else None
        worst = -math.inf if self._objective.mode == "max" else math.inf
        return JobReturn(job.overrides, status=JobStatus.COMPLETED, _return_value=worst if value is None else value)

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._display.warn(text)

    def _write_results(self) -> None:
        write_results(self.folder, self._jobs, self._objective)


def _is_saved_config(config: Config) -> bool:
    """Compares what `check_folder` leaves open: the length, and which arguments are given."""
    saved = read_yaml(Path(str(config.run_dir)) / files.CONFIG)
    same_names = all(set(saved.get(group) or ()) == set(getattr(config, group)) for group in ("recipe", "optimizer"))
    return same_names and flatten(saved.get("max_length") or {}) == vars(config.max_length)
