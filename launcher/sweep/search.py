"""`hydra/sweeper=optuna`: a new trial for each free slot, and each result told to the study."""

from collections.abc import Callable

from omegaconf import DictConfig

from launcher.config.compose.composer import hydra_errors
from launcher.config.compose.sweep import HydraSweep
from launcher.config.schema import Objective
from launcher.errors import refusal
from launcher.reporting.records import read_records
from launcher.runs import folder as files
from launcher.runs.validation import NO_OBJECTIVE
from launcher.sweep.folder import SweepFolder
from launcher.sweep.jobs import Jobs
from launcher.sweep.pool import RunnableJob
from launcher.sweep.results import JobRecord
from launcher.sweep.search_settings import SearchSettings
from launcher.sweep.space import Space, read_space
from launcher.sweep.study import Study, Trial

# If this many trials in a row are refused at the start, the mistake is taken to be in the command.
_REFUSALS_AT_START = 5


def open_study(
    settings: SearchSettings,
    hydra: HydraSweep,
    objective: Objective,
    folder: SweepFolder | None,
    warn: Callable[[str], None],
) -> tuple[Study, Space]:
    direction = "maximize" if objective.mode == "max" else "minimize"
    with hydra_errors():
        space = read_space(hydra.sweeper_overrides())
    return Study(settings, space, (objective.metric, direction), folder, warn), space


class Search:
    """Turns the study's trials into the sweep's jobs. `fixed` has the overrides that all of them get."""

    def __init__(self, sweep: Jobs, study: Study, fixed: list[str], n_trials: int, config: DictConfig) -> None:
        self._sweep, self._study, self._fixed, self._config = sweep, study, fixed, config
        self.n_trials = int(min(n_trials, study.size))
        self._jobs: list[tuple[Trial, JobRecord]] = []
        self._latest: RunnableJob | None = None
        self._lacks_objective = False

    def start(self) -> list[RunnableJob]:
        """The unfinished trials of earlier commands, or else the first new trial that can run."""
        runnables = [runnable for trial in list(self._study.trials) if (runnable := self._add(trial))]
        while not runnables and self._has_more:
            runnables += filter(None, [self._add(self._ask())])
            has_tried_enough = len(self._jobs) >= _REFUSALS_AT_START or not self._has_more
            if has_tried_enough and (error := self._sweep.refusal_of_all_jobs()):
                for trial, _ in self._jobs:
                    self._study.discard(trial)
                raise error
        return runnables

    def next_job(self, has_room: Callable[[RunnableJob], bool]) -> RunnableJob | None:
        """A trial is chosen as late as possible, so that the sampler knows all results up to then."""
        self._tell_results()
        if self._latest and not has_room(self._latest):
            return None
        while not (runnable := self._sweep.pruner and self._sweep.pruner.promote(self._has_more)):
            if not self._has_more or self._sweep.is_stopping:
                return None
            if runnable := self._add(self._ask()):
                break
            self._tell_results()
        return runnable

    def finish(self) -> None:
        self._tell_results()
        if self._lacks_objective:
            fix = "Set objective.metric to a metric of the validation."
            raise refusal("a search without an objective", "loss() returned None in a trial's validation.", fix)
        if text := self._study.best_as_yaml():
            files.write_text(self._sweep.folder / "optimization_results.yaml", text)

    def _tell_results(self) -> None:
        """A trial that was stopped stays open, and so does one that waits at a rung."""
        for trial, job in self._jobs:
            if trial.is_told or job.status in ("pending", "paused", "stopped"):
                continue
            value = job.objective if job.status == "completed" else None
            if job.status == "pruned":
                self._study.tell_pruned(trial, _rung_values(job))
            elif value is None and self._has_no_objective(job):
                self._study.discard(trial)
                self._lacks_objective = True
            elif value is None and self._sweep.prunes:
                # A sampler prefers any completed trial to a pruned one, so the worst is a pruned one without values.
                self._study.tell_pruned(trial, [])
            else:
                self._study.tell_completed(trial, value, _rung_values(job))

    def _has_no_objective(self, job: JobRecord) -> bool:
        events = read_records(self._sweep.folder / str(job.folder) / files.EVENTS)
        return any(event.get("kind") == NO_OBJECTIVE for event in events)

    @property
    def _has_more(self) -> bool:
        return not self._lacks_objective and len(self._jobs) < min(self.n_trials, self._study.size)

    def _ask(self) -> Trial:
        paused = {trial.number: _rung_values(job) for trial, job in self._jobs if job.status == "paused"}
        return self._study.ask(paused, self._config)

    def _add(self, trial: Trial) -> RunnableJob | None:
        job, runnable = self._sweep.add_job([*trial.overrides, *self._fixed], may_run=not trial.is_told)
        self._jobs.append((trial, job))
        if runnable and trial.is_told:
            if job.status == "paused":
                job.status = "pruned"
            else:
                summary = files.read_json(self._sweep.folder / str(job.folder) / files.SUMMARY)
                job.read_summary(summary or {"error": "The trial has ended, but it left no summary."})
            return None
        self._latest = runnable or self._latest
        return runnable


def _rung_values(job: JobRecord) -> list[float | None]:
    return [rung["objective"] for rung in job.rungs]
