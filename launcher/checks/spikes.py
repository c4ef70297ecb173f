"""Telling a spike of the loss, or of the gradient's norm, from the noise of ordinary training.

A rule such as "6 standard deviations" takes every hard example of a small batch for a spike. So a value must rise far
above the highest of the recent ones, and by an amount that matters beside the values with which the run began.
"""

import math
from dataclasses import dataclass, field

_WINDOW = 128  # steps
_FEWEST = 5  # With fewer steps than this, nothing is a spike.
_FIRST = 16  # the steps that show how large the values of this run are
_LAG = 8  # The newest steps do not count yet, since a spike may take several steps to build up.
_HARD_ITEM = 32  # One hard item may have this many times the value with which the run began.
# If `SHIFT` of the last `RECENT` steps are spikes, these values are the run's new level.
SHIFT, RECENT = 8, 32
# For the loss and for the norm: how many times the window's spread, and which share of the first values, is a spike.
_SPREADS, _SHARES = (3.0, 20.0), (0.1, 1.0)

Point = list[float]  # a step's loss, its gradient's norm, and its count


@dataclass
class SpikeWindow:
    """The recent steps of one phase. All ranks have the same. The field names are stored in checkpoints."""

    points: list[Point] = field(default_factory=list)  # without the spikes
    seen: int = 0
    spikes: list[tuple[int, Point]] = field(default_factory=list)  # the recent ones, each with its `seen`
    in_spike: bool = False  # whether the last step was one
    first: list[float] = field(default_factory=list)  # how large the loss and the norm were at the start
    usual: Point = field(default_factory=list)  # the medians
    spreads: list[float] = field(default_factory=list)  # from the median to the highest value
    caution: float = 1.0  # It is larger while the window has few steps.

    def risen(self, loss: float, norm: float, count: float) -> int | None:
        """0 if the loss is a spike, or else 1 if the norm is. What is not finite is an overflow, and no spike."""
        if not self.usual or not math.isfinite(loss):
            return None
        # A short batch is noisier.
        caution = self.caution * math.sqrt(max(1.0, self.usual[2] / count))
        for place, value in enumerate((loss, norm)):
            rise = (value - self.usual[place]) / caution
            if _SPREADS[place] * self.spreads[place] < rise < math.inf:
                share = max(_SHARES[place], _HARD_ITEM / max(1.0, count))
                if rise > share * max(self.first[place], abs(self.usual[place])) > 0:
                    return place
        return None

    def is_spike(self, loss: float, norm: float, count: float) -> bool:
        return self.risen(loss, norm, count) is not None

    def add(self, point: Point, is_spike: bool) -> bool:
        """Returns whether the spikes have become the new level, so that such steps are no longer spikes."""
        self.in_spike = is_spike
        if not math.isfinite(point[0] + point[1]):
            if not is_spike:
                return False
            point = [point[0], self.usual[1], point[2]]
        self.seen += 1
        if is_spike:
            self.spikes = [*(each for each in self.spikes if each[0] > self.seen - RECENT), (self.seen, point)]
            if len(self.spikes) < SHIFT:
                return False
            self.points, self.spikes = [each for _, each in self.spikes], []
        else:
            self.points.append(point)
        if len(self.points) >= _FEWEST and (len(self.points) <= 2 * _FIRST or self.seen % _LAG == 0):
            self._measure()
        return is_spike

    def _measure(self) -> None:
        del self.points[: -_WINDOW - _LAG]
        points = self.points[: max(_FIRST, len(self.points) - _LAG)]
        columns = [sorted(column) for column in zip(*points, strict=True)]
        self.usual = [column[len(points) // 2] for column in columns]
        self.spreads = [columns[place][-1] - self.usual[place] for place in (0, 1)]
        self.caution = 1 + 300 / len(points) ** 2
        if self.seen <= _FIRST or not self.first:
            self.first = [sorted(map(abs, column))[len(points) * 3 // 4] for column in columns[:2]]
