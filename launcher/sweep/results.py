"""A sweep's jobs and their results: sweep.json, sweep.csv and the ranked table."""

import csv
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.schema import Objective
from launcher.redaction import hide_override
from launcher.reporting.ranking import rank_key
from launcher.runs.folder import FORMAT, SWEEP, Record, write_json, write_text
from launcher.runs.settings import differing_keys, override_settings
from launcher.runs.validation import metrics_of

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MAX_TABLE_METRICS = 4


@dataclass
class JobRecord:
    """One job's overrides and result, as sweep.json stores them. `folder` is relative to the sweep's folder."""

    overrides: list[str]
    status: str = "pending"
    folder: str | None = None
    objective: float | None = None
    metrics: Record = field(default_factory=dict)
    seconds: float | None = None
    error: str | None = None
    steps: int | None = None
    rungs: list[Record] = field(default_factory=list)  # with pruning: the `step` and the `objective` at each rung
    edited: list[str] = field(default_factory=list)  # the user's files that have changed since it was completed

    def read_summary(self, summary: Record) -> None:
        self.status, self.error = summary.get("status", "failed"), summary.get("error")
        self.objective, self.seconds = summary.get("objective"), summary.get("seconds")
        self.steps = summary.get("steps")
        self.metrics = metrics_of(summary.get("validation") or {})


def write_results(folder: Path, jobs: list[JobRecord], objective: Objective) -> None:
    stored = [vars(job) | {"overrides": list(map(hide_override, job.overrides))} for job in jobs]
    write_json(folder / SWEEP, {"format": FORMAT, "objective": vars(objective), "jobs": stored})
    header, rows = _rows(jobs, objective, None)
    text = io.StringIO()
    csv.writer(text).writerows([map(_escape_formula, row) for row in [header, *rows]])
    # Without a byte order mark, Excel reads UTF-8 as a local code page.
    write_text(folder / "sweep.csv", ("" if text.getvalue().isascii() else "\ufeff") + text.getvalue())


def table_text(jobs: list[JobRecord], objective: Objective) -> str:
    header, rows = _rows(jobs, objective, _MAX_TABLE_METRICS)
    header = [f"best {objective.metric}" if name == "objective" else name for name in header]
    shown = [[_table_value(value) for value in row[:-1]] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in shown)


def label(job: JobRecord, jobs: list[JobRecord]) -> str:
    """A name for the job: the overrides in which it differs from the other jobs."""
    shared = set(job.overrides).intersection(*(other.overrides for other in (jobs[0], jobs[-1], *jobs[1:50])))
    settings = override_settings([text for text in job.overrides if text not in shared] or job.overrides)
    return " ".join(f"{key}={value}" for key, value in settings.items()) or "(no overrides)"


def _rows(jobs: list[JobRecord], objective: Objective, max_metrics: int | None) -> tuple[list[str], list[list[Any]]]:
    jobs = sorted(jobs, key=lambda job: rank_key(job.status, len(job.rungs), job.objective, objective.mode))
    # The objective of a job that ran other code may mean something else.
    is_mixed = len({bool(job.edited) for job in jobs if job.status == "completed"}) > 1
    jobs.sort(key=lambda job: bool(job.edited) and is_mixed)
    shows_steps = any(job.rungs for job in jobs)
    settings = [override_settings(job.overrides) for job in jobs]
    keys = differing_keys(settings) if max_metrics else list(dict.fromkeys(key for each in settings for key in each))
    metrics = list(dict.fromkeys(name for job in jobs for name in job.metrics))[:max_metrics]
    rows = []
    for rank, (job, own) in enumerate(zip(jobs, settings, strict=True), 1):
        is_ranked = job.status == "completed" and job.objective is not None and not (job.edited and is_mixed)
        status = f"{job.status}, older code" if job.edited else job.status
        numbers = [*[job.steps] * shows_steps, job.objective, *map(job.metrics.get, metrics), job.seconds]
        rows.append([rank if is_ranked else None, status, *map(own.get, keys), *numbers, job.folder, job.error])
    results = [*["steps"] * shows_steps, "objective", *metrics, "seconds"]
    return ["rank", "status", *keys, *results, "folder", "error"], rows


def _escape_formula(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) and not _PLAIN_NUMBER.fullmatch(value)
    return f"'{value}" if is_risky else value


def _table_value(value: Any) -> str:
    text = "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x1f\x7f]", "?", text if len(text) <= 48 else f"...{text[-45:]}")
