"""Which curves go into which figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np

from launcher.reporting.charts import COLORS, GREY, PART_COLORS, PURPLE, RED, Trace, line_chart, rank_chart
from launcher.reporting.limits import describe_slow_rank, slowest_rank
from launcher.reporting.logged import Logged, read_logged
from launcher.reporting.markup import Html, captioned, legend, tag
from launcher.reporting.records import Curve, Metrics, Timing, read_metrics, read_timing
from launcher.runs.validation import set_names

MAX_METRICS = 12
MAX_RANKS = 32

Style = Literal["line", "noisy", "held", "points"]
Axis = Literal["auto", "zero", "log2"]

_STEP_FIGURES: dict[str, tuple[str, Style, Axis]] = {
    "loss_scale": ("Loss scale", "held", "log2"),
    "grad_norm": ("Gradient norm", "noisy", "auto"),
    "lr": ("Learning rate", "line", "zero"),
}
_THROUGHPUT = "Throughput, examples per second"


@dataclass(frozen=True)
class History:
    """A run's records, with the label and colour that it has in charts."""

    label: str
    color: str
    metrics: Metrics
    timing: Timing
    logged: Logged


def read_history(folder: Path, label: str = "", color: str = COLORS[0]) -> History:
    metrics, timing = read_metrics(folder / "metrics.jsonl"), read_timing(folder / "timing.jsonl")
    return History(label, color, metrics, timing, read_logged(folder))


def run_figures(history: History, restarts: Sequence[float], changes: Sequence[float] = ()) -> list[Html]:
    metrics = history.metrics
    sources = metrics.phases or {"train": metrics.train}
    # Validation keeps the second colour, however many phases there are.
    colors = dict(zip(sources, cycle((COLORS[0], *COLORS[2:-1])), strict=False))

    def traces(field: str, style: Style) -> list[Trace]:
        return [Trace(name, each[field], colors[name], style) for name, each in sources.items() if field in each]

    def figure(title: str, lines: list[Trace], axis: Axis = "auto", **marks: Any) -> list[Html]:
        if not lines:
            return []
        keys = [(line.color, line.label) for line in lines if len(lines) > 1 or line.label != "train"]
        keys += [(RED, f"skipped steps ({len(metrics.skipped):,})")] if len(marks.get("skipped", ())) else []
        keys += [(GREY, "resumed")] if marks.get("restarts") else []
        keys += [(PURPLE, "settings changed")] if marks.get("changes") else []
        keys += [(RED, "loss spike")] if marks.get("spikes") else []
        return [captioned(title, legend(keys), Html(line_chart(lines, metrics.steps, axis=axis, **marks)))]

    figures, spikes = [], [record["step"] for record in metrics.spikes]
    sets = _validation_sets(metrics)
    set_colors = dict(zip(sets, cycle((COLORS[1], *COLORS[-2:1:-1])), strict=False))
    for field in _metric_names([*sets.values(), *sources.values()]):
        lines = [Trace(name, each[field], set_colors[name], "points") for name, each in sets.items() if field in each]
        lines += traces(field, "noisy")
        if field == "loss":
            figures += figure("Loss", lines, restarts=restarts, changes=changes, spikes=spikes)
        else:
            figures += figure(field, lines)
    marks: dict[str, Any] = {
        "loss_scale": {"skipped": metrics.skipped},
        "grad_norm": {"spikes": spikes},
        "lr": {"changes": changes},
    }
    for field, (title, style, axis) in _STEP_FIGURES.items():
        figures += figure(title, traces(field, style), axis, **marks[field])
    if len(history.timing.throughput.steps):
        figures += figure(_THROUGHPUT, [Trace("train", history.timing.throughput, COLORS[0], "noisy")], "zero")
    return figures + rank_figure("Time by rank", history.timing)


def _validation_sets(metrics: Metrics) -> dict[str, dict[str, Curve]]:
    """The curves of each validation set, by its label and then by the metric."""
    curves = metrics.validation
    return {
        f"validation {name}": {key.partition("/")[2]: curves[key] for key in curves if key.startswith(f"{name}/")}
        for name in set_names(metrics.last_validation)
    } or {"validation": curves}


def overlay_figures(histories: Sequence[History]) -> list[Html]:
    last_step = max((history.metrics.steps for history in histories), default=0)
    skipped = np.concatenate([np.empty(0), *(history.metrics.skipped for history in histories)])

    def figure(title: str, curves: list[Curve | None], style: Style, axis: Axis = "auto") -> list[Html]:
        lines = [
            Trace(history.label, curve, history.color, style)
            for history, curve in zip(histories, curves, strict=True)
            if curve is not None and len(curve.steps)
        ]
        if not lines:
            return []
        marked = axis == "log2" and len(skipped) > 0
        chart = line_chart(lines, last_step, axis=axis, skipped=skipped if marked else None)
        return [captioned(title, legend([(RED, "skipped in any run")] if marked else []), Html(chart))]

    train = [history.metrics.train for history in histories]
    validation = [history.metrics.validation for history in histories]
    figures = figure("Training loss", [each.get("loss") for each in train], "noisy")
    for field in _metric_names(validation):
        figures += figure(f"Validation {field}", [each.get(field) for each in validation], "points")
    for field, (title, style, axis) in _STEP_FIGURES.items():
        figures += figure(title, [each.get(field) for each in train], style, axis)
    logged = [history.logged.numbers for history in histories]
    for name in list(dict.fromkeys(name for each in logged for name in each))[:MAX_METRICS]:
        figures += figure(f"Logged {name}", [each.get(name) for each in logged], "noisy")
    return figures + figure(_THROUGHPUT, [history.timing.throughput for history in histories], "noisy", "zero")


def rank_figure(title: str, timing: Timing) -> list[Html]:
    busy = timing.seconds["data"] + timing.seconds["compute"]
    if not len(busy):
        return []
    slowest = np.argsort(-busy, kind="stable").tolist()
    notes = [describe_slow_rank(*slow)] if (slow := slowest_rank(busy.tolist())) else []
    if len(busy) > MAX_RANKS:
        notes.append(f"These are the {MAX_RANKS} busiest of {len(busy):,} ranks.")
    keys = legend((color, part) for part, color in PART_COLORS.items())
    chart = Html(rank_chart(sorted(slowest[:MAX_RANKS]), timing.seconds))
    return [captioned(title, keys, chart, *(tag("p", note) for note in notes))]


def _metric_names(sources: Sequence[dict[str, Curve]]) -> list[str]:
    names = dict.fromkeys(["loss", *(name for source in sources for name in source)])
    return [name for name in names if name not in (*_STEP_FIGURES, "skipped")][: 1 + MAX_METRICS]
