"""The errors by tensor and step, in bounded memory, and their plot."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from launcher.compare.snapshot import GRADIENT, OUTPUT
from launcher.compare.tolerance import Difference
from launcher.reporting.charts import COLORS, GREY, Trace, line_chart
from launcher.reporting.markup import Html, legend, page, section, tag
from launcher.reporting.records import Curve
from launcher.runs.folder import write_text

_MAX_POINTS = 256
# The ends of the logarithmic axis, at which exact agreement and a non-finite error are drawn.
_AXIS_MIN, _AXIS_MAX = 1e-9, 1e6


class Drift:
    """One variant's errors over the steps. When it is full, each pair of points is replaced by its maximum."""

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = tolerance
        self.points: list[tuple[int, dict[str, float]]] = []
        self._stride = self._filled = 1

    def add(self, step: int, differences: list[Difference]) -> None:
        errors = {each.key: each.relative for each in differences}
        if self._filled < self._stride:
            self.points[-1] = step, _larger(self.points[-1][1], errors)
            self._filled += 1
            return
        if len(self.points) == _MAX_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [(later[0], _larger(earlier[1], later[1])) for earlier, later in pairs]
            self._stride *= 2
        self.points.append((step, errors))
        self._filled = 1

    def largest(self) -> dict[str, float]:
        """Each tensor's largest error, the worst first."""
        worst: dict[str, float] = {}
        for _, errors in self.points:
            worst = _larger(worst, errors)
        return dict(sorted(worst.items(), key=lambda item: -item[1]))

    def figures(self) -> Iterator[Html]:
        keys = list(self.largest())
        kinds = {
            "Weights": [key for key in keys if not key.startswith((GRADIENT, OUTPUT))],
            "Gradients": [key for key in keys if key.startswith(GRADIENT)],
            "Outputs": [key for key in keys if key.startswith(OUTPUT)],
        }
        for title, own in kinds.items():
            traces = [Trace(key, self._curve(key), color, "points") for key, color in zip(own, COLORS, strict=False)]
            if traces and self.tolerance:
                steps = np.array([0.0, self.points[-1][0]])
                traces.append(Trace("tolerance", Curve(steps, np.full(2, self.tolerance)), GREY))
            if traces:
                caption = f"{title}: relative error" + (
                    f", worst {len(COLORS)} of {len(own)}" if own[len(COLORS) :] else ""
                )
                chart = Html(line_chart(traces, self.points[-1][0], axis="log"))
                yield tag("figure", tag("figcaption", caption), legend((t.color, t.label) for t in traces), chart)

    def _curve(self, key: str) -> Curve:
        steps, values = zip(*((step, errors[key]) for step, errors in self.points if key in errors), strict=True)
        return Curve(np.array(steps, float), np.nan_to_num(values, nan=math.inf).clip(_AXIS_MIN, _AXIS_MAX))


def write_plot(path: Path, baseline: str, drifts: dict[str, Drift], verdict: str) -> None:
    title = f"Drift from {baseline}"
    parts = [section(name, tag("div", *drift.figures(), kind="charts")) for name, drift in drifts.items()]
    write_text(path, page(title, [tag("h1", title), tag("pre", verdict), *parts]))


def _larger(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return first | {key: max(value, first.get(key, 0.0)) for key, value in second.items()}
