"""`self.log`: its calls, and their values over an epoch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from launcher.data.micro_batches import count_examples
from launcher.engine.metrics import RESERVED
from launcher.errors import refusal
from launcher.recipes.from_lightning.side_effects import is_metric

_REDUCTIONS = {"mean": "mean", "avg": "mean", "default": "mean", "sum": "sum", "max": "max", "min": "min"}


@dataclass(frozen=True)
class Entry:
    """One call of `self.log`. `metric` names a torchmetrics object, whose `value` is that of its last call, if any."""

    name: str
    value: Any
    metric: str | None
    on_step: bool
    on_epoch: bool
    reduction: str
    batch_size: float | None
    add_dataloader_idx: bool


def entry_of(name: str, value: Any, options: Mapping[str, Any], in_training_batch: bool, metrics: Any) -> Entry:
    """`options` are the other arguments of `self.log`. `metrics` has the module's torchmetrics objects by name."""
    what, metric = f"self.log({name!r})", None
    if is_metric(value):
        if (metric := next((key for key, each in metrics.items() if each is value), None)) is None:
            raise refusal(what, "That metric is no submodule of the module.", "Make it an attribute, in __init__.")
        value = vars(value)["_forward_cache"]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.detach().reshape(()).clone()
    elif not (isinstance(value, Real) or (metric and value is None)):
        raise refusal(what, "That is not a single number.", "Log its mean, or each of its parts.")
    given = options.get("reduce_fx", "mean")
    if (reduction := _REDUCTIONS.get(str(getattr(given, "__name__", given)).lower())) is None:
        raise refusal(f"the reduce_fx of {what}", "It is mean, sum, max or min.", "Use a torchmetrics object.")
    on_step, on_epoch = options.get("on_step"), options.get("on_epoch")
    on_step = in_training_batch if on_step is None else on_step
    on_epoch = not in_training_batch if on_epoch is None else on_epoch
    size, adds_index = options.get("batch_size"), options.get("add_dataloader_idx", True)
    return Entry(name, value, metric, on_step, on_epoch, reduction, size, adds_index)


def examples_in(batch: Any) -> int:
    """The weight of a batch's values. As in Lightning, it is 1 if the batch does not show its size."""
    try:
        return count_examples(batch) or 1
    except TypeError:
        return 1


def recorded_name(name: str, prefix: str) -> str:
    """The run's records have fields of their own, such as `loss` and `lr`."""
    return f"{prefix}_{name}" if name in RESERVED or name == "loss" else name


def joined(parts: Iterable[tuple[Entry, float, int]], batch_size: int) -> list[Entry]:
    """One entry per name for a whole batch, from the entries of its micro-batches with their items and examples."""
    by_name: dict[str, list[tuple[Entry, float, int]]] = {}
    for part in parts:
        by_name.setdefault(part[0].name, []).append(part)
    entries = []
    for name, calls in by_name.items():
        totals = Totals()
        for entry, items, _ in calls:
            if entry.value is not None:
                totals.add(replace(entry, metric=None, batch_size=items), 0)
        sizes = [float(entry.batch_size or examples) for entry, _, examples in calls]
        # A module may give its loader's batch size, whatever it gets.
        size = batch_size if set(sizes) == {batch_size} else sum(sizes)
        entries.append(replace(calls[0][0], value=totals.take({}).get(name), batch_size=size))
    return entries


class Totals:
    """The values of an epoch so far. Both attributes are stored in checkpoints."""

    def __init__(self) -> None:
        self.numbers: dict[str, tuple[float, float, str]] = {}  # the total, its weight, and the reduction
        self.objects: dict[str, str] = {}  # the name of each torchmetrics object

    def add(self, entry: Entry, examples: float) -> None:
        if entry.metric is not None:
            self.objects[entry.name] = entry.metric
            return
        weight = float(entry.batch_size or examples)
        value = float(entry.value) * (weight if entry.reduction == "mean" else 1)
        if entry.name in self.numbers:
            total, earlier, _ = self.numbers[entry.name]
            reduce: Any = {"max": max, "min": min}.get(entry.reduction, sum)
            value, weight = reduce((total, value)), earlier + weight
        self.numbers[entry.name] = value, weight, entry.reduction

    def take(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """The results. Afterwards it is empty."""
        numbers, objects, self.numbers, self.objects = self.numbers, self.objects, {}, {}
        results = {name: total / weight if how == "mean" else total for name, (total, weight, how) in numbers.items()}
        return results | {name: float(metrics[metric].compute()) for name, metric in objects.items()}
