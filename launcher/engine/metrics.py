"""Checking a recipe's metrics, and weighting their means into sums over all items."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from launcher.distributed.fetch import fetch
from launcher.errors import TrainingError

NamedValues = list[tuple[str, Any]]  # the loss and the metrics of one pass: numbers, or tensors on the device

# The fields of a record, which a metric must not overwrite.
RESERVED = frozenset(
    (
        "kind",
        "step",
        "batches",
        "epoch",
        "count",
        "lr",
        "grad_norm",
        "loss_scale",
        "skipped",
        "overflow",
        "phases",
        "loss_spike",
    )
)


def check_metric(name: Any, value: Any, source: str) -> None:
    if not isinstance(name, str) or name in RESERVED or name == "loss":
        raise TrainingError(f"{source} returned a metric named {name!r}, which the run's records use. Rename it.")
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.bool_)
    if not (math.prod(value.shape) == 1 if is_array else isinstance(value, Real)):
        got = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TrainingError(f"The metric {name!r} from {source} is {got}, not a scalar. Return its mean.")


def as_vector(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The elements of all the tensors, in order, in fp32 or fp64."""
    # Joining them with fp32 would round large integers.
    exact = [each if each.dtype is torch.float32 else each.double() for each in tensors]
    pieces: list[torch.Tensor] = []
    for dimensions, group in itertools.groupby(exact, torch.Tensor.dim):
        alike = list(group)
        pieces += map(torch.flatten, alike) if dimensions else [torch.stack(alike)]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces) if pieces else torch.empty(0, device=device)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


class MetricSums:
    """Sums of the loss and the metrics. Tensors stay on the device until `fetch`, so `add` causes no host sync."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # by name: the sum over the items, and their number
        self._pending: list[tuple[str, Any, float]] = []

    @staticmethod
    def values_of(loss: torch.Tensor, metrics: Mapping[str, Any], source: str = "loss()") -> NamedValues:
        values: NamedValues = [("loss", loss.detach())]
        for name, value in metrics.items():
            check_metric(name, value, source)
            # A copy, since the next pass may change the value in place, as it would a counter in a buffer.
            if _is_on_device(value):
                values.append((name, value.detach().clone()))
            else:
                values.append((name, value.item() if hasattr(value, "item") else value))
        return values

    def add(self, loss: torch.Tensor, metrics: Mapping[str, Any], count: float, source: str = "loss()") -> None:
        self.add_values(self.values_of(loss, metrics, source), count)

    def add_values(self, values: NamedValues, count: float, copy: bool = False) -> None:
        self._pending += [(name, v.clone() if copy and _is_on_device(v) else v, count) for name, v in values]

    @property
    def names(self) -> set[str]:
        return {*self.totals, *(name for name, _, _ in self._pending)}

    def fetch(self, others: Sequence[torch.Tensor] = ()) -> list[float]:
        """Brings `totals` up to date. Returns the elements of `others` as floats, fetched in the same host sync."""
        own = [value for _, value, _ in self._pending if _is_on_device(value)]
        tensors = [*others, *own]
        values = fetch(as_vector(tensors, tensors[0].device)) if tensors else []
        first_own = len(values) - len(own)
        self.finish(values[first_own:])
        return values[:first_own]

    def split(self) -> tuple[dict[str, list[float]], list[tuple[str, torch.Tensor, float]]]:
        """The totals with 0 for each value that is on the device, and the name, tensor and count of those values."""
        return self._totals_with(itertools.repeat(0.0)), [each for each in self._pending if _is_on_device(each[1])]

    def finish(self, values: Iterable[float]) -> None:
        """Brings `totals` up to date, given the values of the tensors that `split` returns."""
        self.totals.update(self._totals_with(iter(values)))
        self._pending = []

    def _totals_with(self, from_device: Iterator[float]) -> dict[str, list[float]]:
        totals = {name: list(entry) for name, entry in self.totals.items()}
        for name, value, count in self._pending:
            entry = totals.setdefault(name, [0.0, 0])
            entry[0] += (next(from_device) if _is_on_device(value) else float(value)) * count
            entry[1] += count
        return totals

    def merge(self, totals: dict[str, list[float]]) -> None:
        """Adds the `totals` of another rank."""
        for name, (total, items) in totals.items():
            entry = self.totals.setdefault(name, [0.0, 0])
            entry[0] += total
            entry[1] += items
