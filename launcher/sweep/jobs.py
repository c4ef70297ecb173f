"""The jobs of a sweep: checking each, giving it a folder, and finding out whether it has finished before."""

import importlib
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.config.compose.composer import Request, compose
from launcher.config.compose.sweep import HydraSweep
from launcher.config.hydra.files import reading_files_once
from launcher.config.schema import Config, Prune, flatten
from launcher.config.yaml_file import read_yaml
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.launch.forkserver.client import ForkServers
from launcher.launch.job import check_on_machine
from launcher.launch.plan import Plan
from launcher.reporting.terminal import Display, count
from launcher.runs import folder as files
from launcher.runs.resume import check_folder
from launcher.storage.start import check_stores
from launcher.sweep.check_many import check_together
from launcher.sweep.folder import SweepFolder
from launcher.sweep.pool import RunnableJob
from launcher.sweep.pruning import Pruner
from launcher.sweep.results import JobRecord, label
from launcher.sweep.search_settings import require_optuna


class Jobs:
    """All jobs that a sweep has been given so far. `records` has the refused and the finished ones too."""

    def __init__(
        self, request: Request, hydra: HydraSweep, servers: ForkServers, check_only: bool, stack: ExitStack
    ) -> None:
        self._request, self._hydra, self._check_only, self._display = request, hydra, check_only, Display()
        self._servers = servers
        self.records: list[JobRecord] = []
        self._problems: list[Problem] = []
        self.signals: list[int] = []  # the stop signals that the sweep has got
        self._warned: set[str] = set()
        self._unshown_refusals: list[JobRecord] = []
        self.runnables: list[RunnableJob] = []
        self.wants_report = True
        self.pruner: Pruner | None = None
        self._first_config: Config | None = None
        self._store_is_down = False
        for note in self._hydra.notes:
            self.warn_once(note)
        example = self._example_config()
        self.objective, self.prunes = example.objective, example.prune.name != "none"
        if self._hydra.uses_optuna:
            require_optuna()
        asked = self._hydra.folder or (stack.enter_context(TemporaryDirectory()) if check_only else None)
        self.folders = stack.enter_context(closing(SweepFolder(asked)))
        if edited := self.folders.edited:
            paths = ", ".join(sorted({path for each in edited.values() for path in each}))
            change = f"The code has changed since {count(len(edited), 'job')} of this sweep finished: {paths}."
            if self._hydra.searches or self.prunes:
                fix = "Their results would choose the next jobs. Undo the change, or choose another hydra.sweep.dir."
                raise refusal(f"the sweep in {self.folder}", change, fix)
            self.warn_once(f"{change} They are not ranked with new jobs. To repeat them, give a new hydra.sweep.dir.")

    @property
    def folder(self) -> Path:
        return self.folders.path

    @property
    def is_stopping(self) -> bool:
        return bool(self.signals)

    def _example_config(self) -> Config:
        """For what all jobs have in common. The checks of the jobs themselves report any mistake."""
        for overrides in (self._hydra.example_overrides, self._hydra.fixed_overrides):
            with suppress(Refusal):
                return compose(replace(self._request, overrides=overrides(), job_number=0), check=False).config
        return Config()

    def add_batch(self, jobs: list[JobRecord]) -> list[RunnableJob]:
        """Checks the jobs that a sweeper gives at once. Returns those that are neither refused nor finished."""
        before, self.records = len(self.records), self.records + jobs
        with reading_files_once():
            runnables = [each for number, job in enumerate(jobs, before) if (each := self._check(job, number))]
        if runnables and self._hydra.uses_pool:
            if self.wants_report:
                # Import it now, while this process waits for the fork server to import torch.
                importlib.import_module("launcher.reporting.page")
            runnables = self._check_all_on_machine(runnables)
        if not before and (error := self.refusal_of_all_jobs()):
            raise error
        return runnables

    def add_job(self, overrides: list[str], may_run: bool) -> tuple[JobRecord, RunnableJob | None]:
        """Checks one more job of a search. The second result is None if it is refused, or has finished before."""
        self.records.append(job := JobRecord([*self._hydra.shared, *overrides]))
        runnable = self._check(job, len(self.records) - 1)
        if runnable and may_run and self._hydra.uses_pool and not self._check_on_machine(runnable):
            runnable = None
        if job.folder and not self._check_only:
            self.folders.save()
        return job, runnable

    def refusal_of_all_jobs(self) -> Refusal | None:
        """A search goes on if its first values only break a rule. Any other mistake would refuse every trial."""
        can_recover = self._hydra.searches and all(problem.rule for problem in self._problems)
        if can_recover or any(job.status != "refused" for job in self.records):
            return None
        return Refusal(*dict.fromkeys(self._problems))

    def show_refused(self) -> None:
        for job in self._unshown_refusals:
            self._display.line(f"Skipping {label(job, self.records)}\n  " + str(job.error).replace("\n", "\n  "))
        self._unshown_refusals.clear()

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._display.warn(text)

    def _check(self, job: JobRecord, number: int) -> RunnableJob | None:
        """Composes and checks the job. Returns None if it is refused, or if it has finished before."""
        name = self.folders.choose_name(job.overrides, lambda: self._hydra.subfolder(number, job.overrides))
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
            checked = check_folder(plan.config, self.warn_once)
            # Waiting for a store that is down takes a while, so that is done for one job only.
            self._store_is_down = self._store_is_down or check_stores(plan.config, self.warn_once).is_down
            if self._hydra.uses_pool and plan.config.node_range[1] > 1:
                why = "The slot pool runs its jobs on this node."
                raise refusal(f"nodes={plan.config.nodes} in a sweep", why, "Use hydra/launcher=submitit_slurm.")
            summary = files.read_json(self.folder / name / files.SUMMARY)
            is_finished = summary.get("status") == "completed" and _is_saved_config(checked)
        except (Refusal, TrainingError) as error:
            self._reject(job, error)
            return None
        for note in composed.notes:
            self.warn_once(note)
        self.folders.assign(name, job.overrides)
        job.folder, self.wants_report = name, plan.config.report
        self.objective = self.objective if self._hydra.searches else plan.config.objective
        if is_finished:
            job.read_summary(summary)
            job.edited = self.folders.edited.get(name, [])
        runnable = RunnableJob(job, plan, callbacks, number)
        if pruner := self._pruner_for(composed.config):
            pruner.add(runnable)
        if is_finished:
            return None
        if self._hydra.uses_pool:
            # Start the fork server, so that it imports torch meanwhile. `_check_on_machine` reports a refusal.
            with suppress(Refusal):
                self._servers.for_job(plan.config)
        self.runnables.append(runnable)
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
        self.pruner = self.pruner or Pruner(self.folders, config.prune, config.objective, not self._hydra.searches)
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
            self._display.warn(f"{label(job, self.records)} failed.\n{error}")


def _folder_layer(folder: Path, overrides: list[str]) -> dict[str, str | None]:
    """A new job takes over a run that it finds at `upload_to` only if the user has asked for that."""
    resumes = files.holds_run(folder) or "resume=auto" in overrides
    return {"run_dir": str(folder).replace("${", "\\${"), "resume": "auto" if resumes else None}


def _is_saved_config(config: Config) -> bool:
    """Compares what `check_folder` leaves open: the length, and which arguments are given."""
    saved = read_yaml(Path(str(config.run_dir)) / files.CONFIG)
    same_names = all(set(saved.get(group) or ()) == set(getattr(config, group)) for group in ("recipe", "optimizer"))
    return same_names and flatten(saved.get("max_length") or {}) == vars(config.max_length)
