"""Charts as inline SVG, drawn by leather, which imports in milliseconds and keeps no state between charts."""

import math
import xml.etree.ElementTree as ET
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import leather
import numpy as np

from launcher.reporting.records import Curve

WIDTH, HEIGHT = 520, 280
COLORS = ("#2f6fde", "#ee8a1d", "#2a9d62", "#a256d6", "#1ba8b8", "#e0609f", "#8d6748", "#9aa31c", "#34478f", "#c4342d")
GREY, RED, PURPLE = "#9aa3af", "#e02d2d", "#7a3ff2"
PART_COLORS = {"data": COLORS[1], "compute": COLORS[0], "wait": "#c3c9d2"}

# Points for all lines of a chart together. It bounds the file's size, whatever the number of steps and runs.
_POINTS = 4000
# Beyond this, the span of an axis could overflow.
_LARGEST = 1e300


@dataclass(frozen=True)
class Trace:
    """One line of a chart. `noisy` is drawn faintly under its local mean, `held` as stairs, `points` with dots."""

    label: str
    curve: Curve
    color: str
    style: Literal["line", "noisy", "held", "points"] = "line"


def line_chart(
    traces: Sequence[Trace],
    last_step: float,
    *,
    axis: Literal["auto", "zero", "log2", "log"] = "auto",
    skipped: np.ndarray | None = None,
    restarts: Sequence[float] = (),
    changes: Sequence[float] = (),
    spikes: Sequence[float] = (),
) -> str:
    """Curves over steps. Skipped steps are ticks along the top, and the other marks dashed lines."""
    low = max(min(float(trace.curve.values.min()) for trace in traces), -_LARGEST)
    high = min(max(float(trace.curve.values.max()) for trace in traces), _LARGEST)
    last_step = max(last_step, 1, *(float(trace.curve.steps[-1]) for trace in traces))
    chart = leather.Chart()
    chart.set_x_scale(
        _Scale(0, last_step, [t for t in _round_ticks(0, last_step, least=1) if t <= last_step], _step_label)
    )
    typical = min(float(np.quantile(trace.curve.values, 0.5, method="lower")) for trace in traces)
    chart.set_y_scale(y_scale := _value_scale(low, typical, high, axis))
    layers = []

    def add(steps: np.ndarray, values: np.ndarray, shape: leather.Shape) -> None:
        points = zip(steps.clip(0).tolist(), values.clip(y_scale.low, y_scale.high).tolist(), strict=True)
        layers.append((leather.Series(list(points)), shape))

    buckets = min(max(_POINTS // (2 * len(traces)), 20), 400)
    for trace in reversed(traces):
        steps, values = _extremes(trace.curve, buckets)
        if trace.style == "held":
            add(steps.repeat(2)[1:], values.repeat(2)[:-1], _Line(trace.color, 1.8))
        elif trace.style == "noisy" and len(steps) >= 60:
            add(steps, values, _Line(f"{trace.color}{'50' if len(traces) < 4 else '28'}", 1))
        else:
            add(steps, values, _Line(trace.color, 1.8))
    for trace in reversed(traces):
        count = len(trace.curve.steps)
        if trace.style == "noisy" and min(count, 2 * buckets) >= 60:
            add(*_means(trace.curve, min(count // 5, buckets // 2)), _Line(trace.color, 1.8))
        elif count == 1 or (trace.style == "points" and count <= 40):
            add(trace.curve.steps, trace.curve.values, _Dots(trace.color, 3.5))
    dashed = ((restarts, GREY), (changes, PURPLE), (spikes, RED))
    rules = [(np.array(each, float), _Rules("restarts", 1, color)) for each, color in dashed]
    for marks, rule in (*rules, (skipped, _Rules("skips", 0.07, RED))):
        if marks is not None and len(marks):
            # One mark per pixel shows as much as all of them.
            _, firsts = np.unique((marks * WIDTH / last_step).astype(int), return_index=True)
            add(marks[firsts].clip(max=last_step), np.full(len(firsts), y_scale.high), rule)
    return _svg(chart, layers, HEIGHT)


def rank_chart(ranks: Sequence[int], seconds: dict[str, np.ndarray]) -> str:
    """One stacked bar of seconds for each of `ranks`."""
    ends = np.cumsum([seconds[part][list(ranks)].clip(0) for part in PART_COLORS], axis=0)
    labels = [f"rank {rank}" for rank in ranks]
    longest = float(ends.max()) or 1.0
    chart = leather.Chart()
    ticks = [tick for tick in _round_ticks(0, longest) if tick <= longest]
    chart.set_x_scale(_Scale(0, longest, ticks, lambda value: f"{_short(value)} s"))
    chart.set_y_scale(leather.Ordinal(labels[::-1]))
    # Every bar starts at zero, so the longest goes underneath.
    layers = [
        (leather.Series(list(zip(end, labels, strict=True))), _Bars(color))
        for color, end in zip(PART_COLORS.values(), ends.tolist(), strict=True)
    ]
    return _svg(chart, layers[::-1], 74 + max(min(40 * len(ranks), HEIGHT - 74), 16 * len(ranks)))


def histogram_chart(histograms: Sequence[tuple[np.ndarray, np.ndarray]], colors: Sequence[str]) -> str:
    """The outline of each histogram, given as its edges and counts. The height is the density, since bins differ."""
    densities = [counts / counts.sum() / np.diff(edges) for edges, counts in histograms]
    low, high = min(edges[0] for edges, _ in histograms), max(edges[-1] for edges, _ in histograms)
    chart = leather.Chart()
    chart.set_x_scale(_value_scale(float(low), 0, float(high), "linear"))
    chart.set_y_scale(_value_scale(0, 0, float(max(map(np.max, densities))), "zero"))
    layers: list[tuple[leather.Series, leather.Shape]] = []
    for (edges, _), density, color in zip(histograms, densities, colors, strict=True):
        outline = zip(edges.repeat(2).tolist(), np.pad(density.repeat(2), 1).tolist(), strict=True)
        layers.append((leather.Series(list(outline)), _Line(color, 1.5)))
    return _svg(chart, layers, HEIGHT)


def _extremes(curve: Curve, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest point of each bucket, so that a spike of one step is still drawn."""
    count = len(curve.steps)
    if count <= 2 * buckets:
        return curve.steps, curve.values
    size = math.ceil(count / buckets)
    table = np.pad(curve.values, (0, -count % size), mode="edge").reshape(-1, size)
    starts = np.arange(0, count, size)
    keep = sorted({0, count - 1, *(starts + table.argmin(1)).tolist(), *(starts + table.argmax(1)).tolist()})
    return curve.steps[keep], curve.values[keep]


def _means(curve: Curve, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    edges = np.linspace(0, len(curve.steps), buckets + 1).astype(int)
    steps, values = (
        np.add.reduceat(each, edges[:-1]) / np.diff(edges)
        for each in (curve.steps, curve.values.clip(-_LARGEST, _LARGEST))
    )
    return steps, values


class _Scale(leather.Scale):
    """An axis scale. Leather's own is linear only, and writes each coordinate with 28 digits."""

    def __init__(
        self,
        low: float,
        high: float,
        ticks: list[float],
        label: Callable[[float], str],
        warp: Callable[[float], float] = float,
    ) -> None:
        self.low, self.high = low, high
        self._ticks, self._label, self._warp = ticks, label, warp
        self._origin, self._span = warp(low), warp(high) - warp(low)

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    def project(self, value: float, range_min: float, range_max: float) -> float:
        return round(range_min + (self._warp(value) - self._origin) / self._span * (range_max - range_min), 1)

    def ticks(self) -> list[float]:
        return self._ticks

    def format_tick(self, value: float, index: int, count: int) -> str:
        return self._label(value)


def _value_scale(low: float, typical: float, high: float, axis: str) -> _Scale:
    if axis == "log2" and low > 1e-300:
        # The room above keeps the line clear of the marks for skipped steps.
        return _log_scale(math.ceil(math.log2(low)) - 1, math.floor(math.log2(high)) + 1, 2.0, _power_of_two)
    if low > 1e-300 and (axis == "log" or (axis == "auto" and high > 50 * typical)):
        return _log_scale(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1, 10.0, _short)
    if axis == "zero":
        low = min(low, 0)
    if high - low <= max(abs(high) * 1e-5, 1e-300):
        margin = max(abs(high) / 10, 1e-300) if high else 1
        low, high = low - margin if low else 0, high + margin
    ticks = _round_ticks(low, high)
    return _Scale(ticks[0], ticks[-1], ticks, _short)


def _log_scale(first: int, last: int, base: float, label: Callable[[float], str]) -> _Scale:
    ticks = [base**power for power in range(first, last + 1, math.ceil((last - first) / 6))]
    return _Scale(base**first, base**last, ticks, label, math.log)


def _round_ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that enclose the range."""
    rough = max((high - low) / 6, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.7g}{suffix}"
    return f"{value:.7g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _step_label(value: float) -> str:
    return _short(value) if value else "step 0"


def _power_of_two(value: float) -> str:
    return "2" + str(round(math.log2(value))).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


class _WithoutLegend:
    """A mixin that turns off a shape's SVG legend. Ours is HTML, where long names wrap."""

    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []


class _Line(_WithoutLegend, leather.Line):
    """A line without a legend entry."""


class _Dots(_WithoutLegend, leather.Dots):
    """Dots without a legend entry."""


class _Bars(_WithoutLegend, leather.Bars):
    """Bars without a legend entry."""


class _Rules(_WithoutLegend, leather.Shape):
    """Vertical lines from the top, over `share` of the height. The style sheet knows them by `name`."""

    def __init__(self, name: str, share: float, color: str) -> None:
        self.name, self.share, self.color = name, share, color

    def validate_series(self, series: Any) -> bool:
        return True

    def to_svg(self, width: float, height: float, x_scale: Any, y_scale: Any, series: Any, palette: Any) -> ET.Element:
        strokes = (f"M{x_scale.project(point.x, 0, width)} 0v{height * self.share:.0f}" for point in series.data())
        return ET.Element("path", {"class": self.name, "d": "".join(strokes), "stroke": self.color})


def _svg(chart: leather.Chart, layers: list[tuple[leather.Series, leather.Shape]], height: int) -> str:
    for series, shape in layers:
        chart.add_series(series, shape)
    legend = leather.theme.legend_font_char_height + leather.theme.legend_gap if len(layers) > 1 else 0
    # The view leaves out most of the margin that leather keeps for a title, and its empty legend.
    root = ET.Element("svg", viewBox=f"8 {12 + legend} {WIDTH - 8} {height - 30}", role="img")
    root.append(chart.to_svg_group(WIDTH, height + legend))
    return ET.tostring(root, encoding="unicode")
