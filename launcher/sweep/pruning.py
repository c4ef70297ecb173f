"""`prune=asha`: which jobs of a sweep go on after each rung."""

import math
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction

from launcher.config.schema import Objective, Prune, flatten, show
from launcher.errors import refusal
from launcher.runs import folder as files
from launcher.runs.folder import Record
from launcher.sweep.folder import SweepFolder
from launcher.sweep.pool import RunnableJob

_STATE = ".pruning.json"


@dataclass
class _History:
    """What is stored about one job."""

    length: Record  # its `max_length`, of which the rungs are shares
    rung: int = 0  # the one to which it may train, counted from 0. The last rung is its end.
    results: list[Record] = field(default_factory=list)  # the `step` and the `objective` at each rung that it reached
    seconds: float = 0.0


class Pruner:
    """Successive halving. It stores each result and each decision in the sweep's folder before it acts on them.

    A job is `pending` while it may train, `paused` while it waits at a rung, and `pruned` once the sweep is over.
    With `waits`, as for a grid, no job leaves a rung until all have reached it.
    """

    def __init__(self, folder: SweepFolder, prune: Prune, objective: Objective, waits: bool) -> None:
        self._folder, self._waits = folder, waits
        self._last_rung, self._divisor = prune.rungs - 1, Fraction(str(prune.divisor))
        self._sign = -1 if objective.mode == "max" else 1
        self._settings = flatten({"prune": asdict(prune), "objective": asdict(objective)})
        self._jobs: list[RunnableJob] = []
        self._by_number: dict[int, _History] = {}  # A job that fails its checks loses its folder.
        stored = files.read_json(folder.path / _STATE)
        self._histories = {name: _History(**each) for name, each in stored.get("jobs", {}).items()}
        for key, old in stored.get("settings", {}).items():
            if old != self._settings.get(key):
                why = f"The jobs in {folder.path} were compared with {key}={show(old)}."
                fix = "Use that, or another folder. With prune=none, all jobs there train to their end."
                raise refusal(f"{key}={show(self._settings.get(key))}", why, fix)

    def add(self, job: RunnableJob) -> None:
        """Takes in a job. If it was waiting at a rung when an earlier command ended, it is `paused` again."""
        record, length = job.record, vars(job.plan.config.max_length)
        name = str(record.folder)
        history = self._histories.get(name)
        if history is None or history.length != length or not files.holds_run(self._folder.path / name):
            history = self._histories[name] = _History(length)
        self._jobs.append(job)
        self._by_number[job.number] = history
        record.rungs = history.results
        if record.status == "pending" and len(history.results) > history.rung:
            record.read_summary(files.read_json(self._folder.path / name / files.SUMMARY))
            record.status, record.error = "paused", None
            record.steps, record.objective = history.results[-1]["step"], history.results[-1]["objective"]
        record.seconds = history.seconds or record.seconds
        self._set_pause(job)

    def on_end(self, job: RunnableJob) -> None:
        record = job.record
        if record.status == "refused":
            return
        history = self._history(job)
        # A job that ends before its rung, as by early stopping, takes part in that rung with its result.
        if record.status in ("pruned", "completed") and history.rung < self._last_rung:
            history.results[history.rung :] = [{"step": record.steps, "objective": record.objective}]
        record.status = "paused" if record.status == "pruned" else record.status
        record.seconds = history.seconds = round(history.seconds + (record.seconds or 0), 3)
        self._save()

    def promote(self, more_to_come: bool = False) -> RunnableJob | None:
        """The job that goes on next, if any. `more_to_come` says that the sweep will still start new jobs."""
        chosen, is_complete = None, not more_to_come
        for rung in range(self._last_rung):
            is_complete = is_complete and not any(self._history(job).rung == rung for job in self._unfinished())
            if (is_complete or not self._waits) and (best := self._best_waiting(rung, is_complete)):
                chosen, is_complete = best, False
        if chosen:
            self._history(chosen).rung += 1
            self._save()
            chosen.record.status = "pending"
            chosen.plan = replace(chosen.plan, config=replace(chosen.plan.config, resume="auto"))
            self._set_pause(chosen)
        return chosen

    def finish(self) -> None:
        """Call it when nothing more can be promoted. A job that was stopped leaves the decisions open."""
        for job in [] if self._unfinished() else self._jobs:
            if job.record.status == "paused":
                job.record.status = "pruned"

    def _best_waiting(self, rung: int, is_complete: bool) -> RunnableJob | None:
        """The best job that waits at the rung, if it is among those that may go on."""
        scored = [(score, job) for job in self._jobs if (score := self._score(job, rung)) is not None]
        scored.sort(key=lambda pair: pair[0])
        # The best of a few goes on too, but only when no better one can still come.
        kept = max(int(is_complete), len(scored) // self._divisor)
        for score, job in scored if kept else ():
            if score > scored[kept - 1][0] or score == math.inf:
                break
            if job.record.status == "paused" and self._history(job).rung == rung:
                return job
        return None

    def _score(self, job: RunnableJob, rung: int) -> float | None:
        """Lower is better. None if the job has not reached the rung.

        A job that fails or gives NaN is the worst at its earlier rungs too, so the next best takes its place.
        """
        record = job.record
        if record.status == "refused" or self._history(job).rung < rung:
            return None
        results = self._history(job).results
        if record.status == "failed":
            return math.inf
        if len(results) <= rung:
            return None
        has_no_value = record.status in ("paused", "pruned", "completed") and record.objective is None
        value = results[rung]["objective"]
        return math.inf if has_no_value or value is None else self._sign * value

    def _unfinished(self) -> list[RunnableJob]:
        return [job for job in self._jobs if job.record.status in ("pending", "stopped")]

    def _history(self, job: RunnableJob) -> _History:
        return self._by_number[job.number]

    def _set_pause(self, job: RunnableJob) -> None:
        rungs_left = self._last_rung - self._history(job).rung
        job.plan = job.plan.pausing_at(self._divisor**-rungs_left if rungs_left else None)

    def _save(self) -> None:
        jobs = {name: vars(history) for name, history in self._histories.items()}
        files.write_json(self._folder.path / _STATE, {"format": files.FORMAT, "settings": self._settings, "jobs": jobs})
