"""Where each run below a folder stands. It reads only the ends of the records, so their length does not matter."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from launcher.config.schema import Objective
from launcher.errors import Refusal
from launcher.reporting.search import name_below, runs_and_sweeps
from launcher.runs.folder import CONFIG, EVENTS, METRICS, SUMMARY, SWEEP, TIMING, Record, is_in_use, read_json
from launcher.runs.links import leads_out
from launcher.runs.validation import objective_in
from launcher.runs.weights import step_of_best

_WINDOW = 1 << 16  # the bytes that are read of one file
_RECENT_TIMINGS = 30  # Each covers about a second.
_OBJECTIVE = re.compile(rb"^objective:.*\n(?:[ \t].*\n)*", re.M)
_STEP = re.compile(rb'\n\{"kind": "\w+", "step": (\d+)')


@dataclass(frozen=True)
class RunStatus:
    """One line of `status`. The field names are those of its JSON."""

    name: str
    folder: str | None
    status: str
    step: int | None = None
    total_steps: int | None = None
    metric: str | None = None
    objective: float | None = None  # the best of the validations, or without any, the value of the last step
    speed: float | None = None
    speed_unit: str | None = None
    time_left: float | None = None  # in seconds


def read_statuses(root: Path) -> list[RunStatus]:
    found = list(runs_and_sweeps(root))
    runs = {folder: _status_of(name_below(root, folder), folder) for folder, is_sweep in found if not is_sweep}
    for sweep in (folder for folder, is_sweep in found if is_sweep):
        for folder, status in _jobs_of(sweep):
            if folder not in runs:
                runs[folder] = RunStatus(name_below(root, folder), None, status)
            elif (runs[folder].status, status) == ("pruned", "paused"):  # The sweep may yet go on with it.
                runs[folder] = replace(runs[folder], status=status)
    return sorted(runs.values(), key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(20), run.name))


def _jobs_of(sweep: Path) -> list[tuple[Path, str]]:
    """Each job's folder, which need not exist, with its status."""
    try:
        jobs = enumerate(read_json(sweep / SWEEP)["jobs"])
        folders = [(Path(job["folder"] or f"job {number}"), str(job["status"])) for number, job in jobs]
    except (Refusal, KeyError, TypeError):
        return [(sweep / SWEEP, "unreadable")]
    return [(sweep / folder.relative_to(folder.anchor), status) for folder, status in folders]


def _status_of(name: str, folder: Path) -> RunStatus:
    try:
        return _read_status(name, folder)
    except (Refusal, OSError):  # A newer format is refused too.
        return RunStatus(name, os.path.abspath(folder), "unreadable")


def _read_status(name: str, folder: Path) -> RunStatus:
    # A run writes its summary before it unlocks. In this order, one that ends just now is not taken for killed.
    is_live, has_summary = is_in_use(folder), (folder / SUMMARY).is_file()
    summary = read_json(folder / SUMMARY) if has_summary and not is_live else {}
    status = "running" if is_live else str(summary.get("status", "unreadable" if has_summary else "killed"))
    start = next(_records(_end_of(folder / EVENTS), b'"start"', "start"), {})
    goal = _objective_of(match[0] if (match := _OBJECTIVE.search(_end_of(folder / CONFIG))) else b"")
    step, value, total = _number(summary, "steps"), _number(summary, "objective"), _number(start, "total_steps")
    if step is None or (value is None and status != "completed"):
        metrics = _end_of(folder / METRICS)
        step = _number(next(_records(metrics, b'"step"'), start), "step") if step is None else step
        value = _best_value(folder, metrics, goal)
    steps_per_second, speed, unit = None, _number(summary, "examples_per_second"), "examples/s"
    if speed is None:
        steps_per_second, speed, unit = _recent_speed(folder, start, step)
    left = max(0, total - step) / steps_per_second if is_live and total and step and steps_per_second else None
    path = os.path.abspath(folder)
    return RunStatus(name, path, status, step, total, goal.metric, value, speed, unit if speed else None, left)


@cache
def _objective_of(section: bytes) -> Objective:
    """Parsing a whole config would take longer than all the rest."""
    with suppress(yaml.YAMLError, KeyError, TypeError, AttributeError):
        given, usual = yaml.safe_load(section)["objective"], Objective()
        return Objective(str(given.get("metric", usual.metric)), str(given.get("mode", usual.mode)))
    return Objective()


def _best_value(folder: Path, end_of_metrics: bytes, goal: Objective) -> float | None:
    """Of the latest validations, and of the one that the best weights are from."""
    step = step_of_best(folder)
    earlier = b"" if step is None else _around_step(folder / METRICS, step)
    text = earlier + b"\n" + end_of_metrics
    last = next(_records(text, b'"validation"', "validation"), None) or next(_records(text, b'"train"', "train"), {})
    values = [] if (value := objective_in(last, goal)) is None else [value]
    # A script's file has only validations, which are too many to parse.
    key = re.escape(json.dumps(goal.name_in(last)).encode())
    values += map(float, re.findall(rb'"kind": "validation".* %b: (-?\d+(?:\.\d+)?(?:e[-+]\d+)?)[,}]' % key, text))
    return (max if goal.mode == "max" else min)(values, default=None)


def _recent_speed(folder: Path, start: Record, step: float | None) -> tuple[float | None, float | None, str]:
    """The steps per second, and the speed to show with its unit. A start's first step counts only if it is alone."""
    first, keys = (_number(start, "step") or 0) + 1, ("step", "steps", "examples", "seconds")
    lines: list[Record] = []
    for record, _ in zip(_records(_end_of(folder / TIMING), b'"seconds"'), range(_RECENT_TIMINGS), strict=False):
        if all(_number(record, key) for key in keys) and record["step"] >= first + bool(lines):
            lines.append(record)
    if lines:
        _, steps, examples, seconds = (sum(line[key] for line in lines) for key in keys)
        return steps / seconds, examples / seconds, "examples/s"
    # A script has no such records. Its start event is written with its first report.
    if "exchange" not in start and step and step > first and (began := _number(start, "time")):
        with suppress(FileNotFoundError):
            if (seconds := (folder / METRICS).stat().st_mtime - began) > 0:
                return (step - first) / seconds, (step - first) / seconds, "steps/s"
    return None, None, ""


def _number(record: Record, key: str) -> Any:
    value = record.get(key)
    return value if isinstance(value, int | float) and abs(value) < 1e308 else None


def _records(text: bytes, word: bytes, kind: str | None = None) -> Iterator[Record]:
    """The whole lines that contain `word`, the last one first."""
    end = len(text)
    while (found := text.rfind(word, 0, end)) >= 0:
        end, stop = text.rfind(b"\n", 0, found) + 1, text.find(b"\n", found)
        with suppress(ValueError, RecursionError):
            record = json.loads(text[end : stop if stop >= 0 else None])
            if isinstance(record, dict) and kind in (None, record.get("kind")):
                yield record


@contextmanager
def _opened(path: Path) -> Iterator[tuple[int, int]]:
    """The descriptor and the size. The size is 0 if there is no such file, or only a link out of its folder."""
    if not path.is_file() or (path.is_symlink() and leads_out(path, path.parent)):
        yield -1, 0
        return
    with path.open("rb", buffering=0) as file:
        yield file.fileno(), os.fstat(file.fileno()).st_size


def _end_of(path: Path) -> bytes:
    with _opened(path) as (fd, size):
        return os.pread(fd, _WINDOW, max(0, size - _WINDOW)) if size else b""


def _around_step(path: Path, step: int) -> bytes:
    """The lines of metrics.jsonl near that step's, by bisection."""
    with _opened(path) as (fd, size):
        low, high = 0, size
        while high - low > _WINDOW // 4:
            found = _STEP.search(os.pread(fd, _WINDOW // 4, middle := (low + high) // 2))
            low, high = (middle, high) if found and int(found[1]) < step else (low, middle)
        return os.pread(fd, _WINDOW, low) if size else b""
