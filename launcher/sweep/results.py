"""A sweep's cells and their results: sweep.json, sweep.csv and the ranked table."""

import csv
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.schema import Objective
from launcher.runs.folder import FORMAT, Record, write_json, write_text
from launcher.runs.report.settings import differing_keys, override_settings

SWEEP = "sweep.json"

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MAX_TABLE_METRICS = 4


@dataclass
class Cell:
    """One combination of a sweep. `folder` is relative to the sweep's."""

    overrides: list[str]
    status: str = "pending"
    folder: str | None = None
    objective: float | None = None
    metrics: Record = field(default_factory=dict)
    seconds: float | None = None
    error: str | None = None

    def take(self, summary: Record) -> None:
        self.status, self.error = summary.get("status", "failed"), summary.get("error")
        self.objective, self.seconds = summary.get("objective"), summary.get("seconds")
        validation = summary.get("validation") or {}
        self.metrics = {name: value for name, value in validation.items() if name not in ("kind", "step", "count")}


def write_results(folder: Path, cells: list[Cell], goal: Objective) -> None:
    write_json(folder / SWEEP, {"format": FORMAT, "objective": vars(goal), "jobs": [vars(cell) for cell in cells]})
    header, rows = _rows(cells, goal, None)
    text = io.StringIO()
    csv.writer(text).writerows([map(_as_text, row) for row in [header, *rows]])
    # Without the mark, Excel reads UTF-8 as a local code page.
    write_text(folder / "sweep.csv", ("" if text.getvalue().isascii() else "\ufeff") + text.getvalue())


def table_text(cells: list[Cell], goal: Objective) -> str:
    header, rows = _rows(cells, goal, _MAX_TABLE_METRICS)
    header = [f"best {goal.metric}" if name == "objective" else name for name in header]
    shown = [[_short(value) for value in row[:-1]] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in shown)


def label(cell: Cell, cells: list[Cell]) -> str:
    """The overrides that set the cell apart."""
    shared = set(cell.overrides).intersection(*(other.overrides for other in (cells[0], cells[-1], *cells[1:50])))
    settings = override_settings([text for text in cell.overrides if text not in shared] or cell.overrides)
    return " ".join(f"{key}={value}" for key, value in settings.items()) or "(no overrides)"


def _rows(cells: list[Cell], goal: Objective, most_metrics: int | None) -> tuple[list[str], list[list[Any]]]:
    sign = -1 if goal.mode == "max" else 1
    cells = sorted(cells, key=lambda c: (c.status != "completed", c.objective is None, sign * (c.objective or 0)))
    settings = [override_settings(cell.overrides) for cell in cells]
    keys = differing_keys(settings) if most_metrics else list(dict.fromkeys(key for each in settings for key in each))
    metrics = list(dict.fromkeys(name for cell in cells for name in cell.metrics))[:most_metrics]
    rows = []
    for rank, (cell, own) in enumerate(zip(cells, settings, strict=True), 1):
        place = rank if cell.status == "completed" and cell.objective is not None else None
        numbers = [cell.objective, *map(cell.metrics.get, metrics), cell.seconds]
        rows.append([place, cell.status, *map(own.get, keys), *numbers, cell.folder, cell.error])
    return ["rank", "status", *keys, "objective", *metrics, "seconds", "folder", "error"], rows


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) and not _PLAIN_NUMBER.fullmatch(value)
    return f"'{value}" if is_risky else value


def _short(value: Any) -> str:
    text = "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x1f\x7f]", "?", text if len(text) <= 48 else f"...{text[-45:]}")
