"""Run and sweep folders, as the rows of a report."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.config.secrets import read_stored_values
from launcher.config.text import encoding_of
from launcher.errors import refusal
from launcher.redaction import redact
from launcher.reporting.ranking import rank_key
from launcher.reporting.records import is_number
from launcher.reporting.search import name_below, runs_and_sweeps
from launcher.runs.folder import CONFIG, EVENTS, METRICS, SUMMARY, Record, read_json
from launcher.runs.links import leads_out
from launcher.runs.settings import flat_settings, override_settings

UNFINISHED = "unfinished"

_RUN_FILES = (CONFIG, METRICS, EVENTS, SUMMARY)


@dataclass(frozen=True)
class Run:
    """One run in a report. A sweep's job has `overrides`, and may have no folder. `goal` is a metric and its mode."""

    name: str
    folder: Path | None
    status: str = UNFINISHED
    settings: dict[str, str] = field(default_factory=dict)
    summary: Record = field(default_factory=dict)
    overrides: dict[str, str] | None = None
    goal: tuple[str, str] = ("loss", "min")
    objective: float | None = None
    metrics: Record = field(default_factory=dict)
    seconds: float | None = None
    error: str | None = None
    steps: int | None = None
    rungs: int = 0  # how many of a pruned sweep's rungs it has reached

    @property
    def is_simulated(self) -> bool:
        return "simulated" in (self.summary.get("device"), self.settings.get("device"))


def read_folders(folders: Sequence[Path]) -> list[Run]:
    """One row for each run folder, for each job of a sweep folder, and for each run below any other folder."""
    if not folders:
        raise refusal("a report of no folder", "There is nothing to show.", "Give the folder of a run or a sweep.")
    unique = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    runs = []
    for folder, name in zip(unique, _short_names(unique), strict=True):
        prefix, files = (
            f"{name}/" if len(unique) > 1 else "",
            {each for each in _RUN_FILES if (folder / each).is_file()},
        )
        if (folder / "sweep.json").is_file():
            runs += _read_sweep(folder, prefix)
        elif files <= {CONFIG} and (below := [each for each, is_sweep in runs_and_sweeps(folder) if not is_sweep]):
            runs += [_read_run(each, prefix + name_below(folder, each)) for each in sorted(below)]
        elif files:
            runs.append(_read_run(folder, name))
        else:
            why = f"It holds none of sweep.json, {', '.join(_RUN_FILES)}, and there is no run below it."
            raise refusal(
                f"{folder} is neither a run nor a sweep",
                why if folder.is_dir() else "There is no such folder.",
                "Give the folder of a run or a sweep, such as one under outputs/.",
            )
    return runs


def ranked(runs: list[Run]) -> list[Run]:
    """Completed runs first, the best on top. Runs with different goals cannot be ranked, and keep their order."""
    if len({run.goal for run in runs}) != 1:
        return runs
    return sorted(runs, key=lambda run: rank_key(run.status, run.rungs, run.objective, run.goal[1]))


def mapping(value: Any) -> Record:
    return value if isinstance(value, dict) else {}


def _short_names(folders: list[Path]) -> list[str]:
    for depth in range(1, max(len(folder.parts) for folder in folders)):
        names = ["/".join(folder.parts[-depth:]) for folder in folders]
        if len(set(names)) == len(names):
            return names
    return [str(folder) for folder in folders]


def _read_run(folder: Path, name: str) -> Run:
    config = {} if leads_out(folder / CONFIG, folder) else _read_config(folder / CONFIG)
    summary = {} if leads_out(folder / SUMMARY, folder) else read_json(folder / SUMMARY)
    return Run(
        name,
        folder,
        status=str(summary.get("status", UNFINISHED)),
        settings=flat_settings(read_stored_values(config)),
        summary=summary,
        goal=_goal(config),
        metrics=mapping(summary.get("validation")),
        **_outcome(summary),
    )


def _read_sweep(folder: Path, prefix: str) -> list[Run]:
    sweep = read_json(folder / "sweep.json")
    jobs = sweep.get("jobs")
    if not (jobs and isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs)):
        raise refusal(f"{folder / 'sweep.json'} is damaged", "It holds no list of jobs.", "Run the sweep again.")
    runs = []
    for number, job in enumerate(jobs):
        if job.get("folder") is None:
            run = Run(f"{prefix}{number}", None)
        else:
            run = _read_run(folder / str(job["folder"]), f"{prefix}{job['folder']}")
        runs.append(
            replace(
                run,
                status="older code" if job.get("edited") else str(job.get("status", UNFINISHED)),
                overrides=override_settings(map(str, job.get("overrides") or ())),
                goal=_goal(sweep),
                metrics=mapping(job.get("metrics")),
                rungs=len(job["rungs"]) if isinstance(job.get("rungs"), list) else 0,
                **_outcome(job),
            )
        )
    return runs


def _goal(source: Record) -> tuple[str, str]:
    objective = mapping(source.get("objective"))
    return str(objective.get("metric", "loss")), str(objective.get("mode", "min"))


def _outcome(source: Record) -> Record:
    numbers = {key: source[key] if is_number(source.get(key)) else None for key in ("objective", "seconds", "steps")}
    return {**numbers, "error": redact(str(source["error"])) if source.get("error") else None}


def _read_config(path: Path) -> Record:
    """A config that is absent or half-written counts as empty, so that the rest of the report still shows."""
    try:
        raw = path.read_bytes()
        return mapping(yaml.load(raw.decode(encoding_of(raw)), getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (FileNotFoundError, ValueError, yaml.YAMLError):
        return {}
