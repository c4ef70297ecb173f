"""Checking a recipe's metrics, and weighting their means into sums over all items."""

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from launcher.errors import TrainingError

# The fields of a record, which a metric must not overwrite.
RESERVED = frozenset(
    ("kind", "step", "batches", "epoch", "count", "lr", "grad_norm", "loss_scale", "skipped", "overflow", "phases")
)


def check_metric(name: Any, value: Any, source: str) -> None:
    if not isinstance(name, str) or name in RESERVED or name == "loss":
        raise TrainingError(f"{source} returned a metric named {name!r}, which the run's records use. Rename it.")
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.bool_)
    if not (math.prod(value.shape) == 1 if is_array else isinstance(value, Real)):
        got = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TrainingError(f"The metric {name!r} from {source} is {got}, not a scalar. Return its mean.")


def _to_floats(values: list[Any]) -> list[float]:
    """Converts numbers and scalar tensors to floats, with a single host sync for all of them."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            by_dtype.setdefault(value.dtype, []).append(index)
    if by_dtype:
        # One stack of several dtypes would round integers to fp32, or even to fp16.
        stacks = [torch.stack([values[i].reshape(()) for i in indices]) for indices in by_dtype.values()]
        joined = stacks[0] if len(stacks) == 1 else torch.cat([stack.double() for stack in stacks])
        values = list(values)
        for index, value in zip(itertools.chain(*by_dtype.values()), joined.tolist(), strict=True):
            values[index] = value
    return [float(value) for value in values]


class MetricSums:
    """Sums of the loss and the metrics. Tensors stay on the device until `fetch`, so `add` causes no host sync."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # by name: the sum over the items, and their number
        self._pending: list[tuple[str, Any, float]] = []

    def add(self, loss: torch.Tensor, metrics: Mapping[str, Any], count: float, source: str = "loss()") -> None:
        self._pending.append(("loss", loss.detach(), count))
        for name, value in metrics.items():
            check_metric(name, value, source)
            # A copy, since the next pass may change the value in place, as it would a counter in a buffer.
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                self._pending.append((name, value.detach().clone(), count))
            else:
                self._pending.append((name, value.item() if hasattr(value, "item") else value, count))

    def fetch(self, others: Sequence[torch.Tensor] = ()) -> list[float]:
        """Brings `totals` up to date. Returns the scalars in `others` as floats, fetched in the same host sync."""
        values = _to_floats([*others, *(value for _, value, _ in self._pending)])
        for (name, _, count), value in zip(self._pending, values[len(others) :], strict=True):
            entry = self.totals.setdefault(name, [0.0, 0])
            entry[0] += value * count
            entry[1] += count
        self._pending = []
        return values[: len(others)]

    def merge(self, totals: dict[str, list[float]]) -> None:
        """Adds the `totals` of another rank."""
        for name, (total, items) in totals.items():
            entry = self.totals.setdefault(name, [0.0, 0])
            entry[0] += total
            entry[1] += items
