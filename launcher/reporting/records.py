"""Reading a run's JSON Lines files, which may be huge or still being written."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.runs.folder import Record
from launcher.runs.links import leads_out
from launcher.runs.validation import metrics_of

_CHUNK_BYTES = 1 << 18
_UNPLOTTED = {"kind", "step", "batches", "epoch", "count", "overflow", "phases", "loss_spike"}


@dataclass(frozen=True)
class Curve:
    """One field over a run: finite values at increasing steps."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Metrics:
    """The curves of metrics.jsonl by field. `phases` is empty unless there are several optimizers."""

    train: dict[str, Curve]
    validation: dict[str, Curve]
    phases: dict[str, dict[str, Curve]]
    steps: int
    skipped: np.ndarray
    last_validation: Record
    last_overflow: Record
    spikes: list[Record]  # the records of those steps


@dataclass(frozen=True)
class Timing:
    """From timing.jsonl: examples per second, and each rank's total seconds in `data`, `compute` and `wait`."""

    throughput: Curve
    seconds: dict[str, np.ndarray]


def is_number(value: Any) -> bool:
    # The bound also rules out NaN, and integers that no float can hold.
    return isinstance(value, int | float) and abs(value) < 1e308


def read_records(path: Path) -> list[Record]:
    return [record for chunk in read_chunks(path) for record in chunk]


def read_metrics(path: Path) -> Metrics:
    train, validation = _Columns(), _Columns()
    phases: dict[str, _Columns] = {}
    last_validation: Record = {}
    last_overflow: Record = {}
    spikes: list[Record] = []
    for chunk in read_chunks(path):
        steps = [record for record in chunk if record.get("kind") == "train"]
        fields = train.add(steps)
        if "overflow" in fields:
            last_overflow = next((r for r in reversed(steps) if isinstance(r.get("overflow"), dict)), last_overflow)
        if "loss_spike" in fields:
            spikes += [r for r in steps if isinstance(r.get("loss_spike"), list) and is_number(r.get("step"))]
        if "phases" in fields:
            steps = [record for record in steps if isinstance(record.get("phases"), dict)]
            for name in dict.fromkeys(name for record in steps for name in record["phases"]):
                ran = [record for record in steps if isinstance(record["phases"].get(name), dict)]
                phases.setdefault(name, _Columns()).add([record["phases"][name] for record in ran], ran)
        if validations := [record for record in chunk if record.get("kind") == "validation"]:
            validation.add([metrics_of(record) for record in validations], validations)
            last_validation = validations[-1]
    curves = train.curves()
    flags = curves.pop("skipped", Curve(np.empty(0), np.empty(0)))
    return Metrics(
        train=curves,
        validation=validation.curves(),
        phases={name: columns.curves() for name, columns in phases.items()},
        steps=int(max((curve.steps[-1] for curve in (*curves.values(), flags) if len(curve.steps)), default=0)),
        skipped=flags.steps[flags.values != 0],
        last_validation=last_validation,
        last_overflow=last_overflow,
        spikes=spikes,
    )


def read_timing(path: Path) -> Timing:
    rates = _Columns()
    seconds = {part: np.zeros(0) for part in ("data", "compute", "wait")}
    for chunk in read_chunks(path):
        timed = [r for r in chunk if is_number(r.get("examples")) and is_number(r.get("seconds")) and r["seconds"] > 0]
        rates.add([{"rate": record["examples"] / record["seconds"]} for record in timed], timed)
        for part in seconds:
            lists = [record[part] for record in chunk if isinstance(record.get(part), list)]
            # A run may be resumed on another number of slots.
            for ranks in {len(each) for each in lists}:
                rows = [each for each in lists if len(each) == ranks]
                table = _floats([value for row in rows for value in row]).reshape(len(rows), ranks)
                if ranks > len(seconds[part]):
                    seconds = {name: np.pad(sums, (0, ranks - len(sums))) for name, sums in seconds.items()}
                seconds[part][:ranks] += np.where(np.isfinite(table), table, 0).sum(0)
    return Timing(rates.curves().get("rate", Curve(np.empty(0), np.empty(0))), seconds)


class _Columns:
    """Records turned into arrays chunk by chunk, since a million dicts would take a gigabyte."""

    def __init__(self) -> None:
        self.steps: list[np.ndarray] = []
        self.fields: dict[str, dict[int, np.ndarray]] = {}

    def add(self, records: list[Record], steps_from: list[Record] | None = None) -> set[str]:
        """Returns the fields that the records hold."""
        names: set[str] = set().union(*records)
        for name in sorted(names - _UNPLOTTED):
            self.fields.setdefault(name, {})[len(self.steps)] = _floats([record.get(name) for record in records])
        self.steps.append(_floats([record.get("step") for record in steps_from or records]))
        return names

    def curves(self) -> dict[str, Curve]:
        if not self.fields:
            return {}
        steps = np.concatenate(self.steps)
        # When the steps go back, after a restart, what follows replaces what came before.
        least_later = np.append(np.fmin.accumulate(steps[::-1])[::-1][1:], math.inf)
        current = np.isfinite(steps) & ~(steps >= least_later)
        curves = {}
        for name, chunks in self.fields.items():
            values = np.concatenate(
                [chunks[i] if i in chunks else np.full(len(each), math.nan) for i, each in enumerate(self.steps)]
            )
            if (keep := current & np.isfinite(values)).any():
                curves[name] = Curve(steps[keep], values[keep])
        return curves


def _floats(values: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(values, float, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array([value if is_number(value) else math.nan for value in values], float)


def read_chunks(path: Path) -> Iterator[list[Record]]:
    if not path.is_file() or leads_out(path, path.parent):
        return
    with path.open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            # One call for many lines is about twice as fast as one call per line.
            parsed = _parse(b"[" + b",".join(lines) + b"]") or map(_parse, lines)
            yield [record for record in parsed if isinstance(record, dict)]


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
