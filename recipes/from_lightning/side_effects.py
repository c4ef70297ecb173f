"""What `training_step` adds to the module's torchmetrics objects and lists.

A pass sees only one micro-batch, and may be run twice. So its additions are taken out of the module. After the step,
all ranks add those of all passes in the order of the data, and so have the state of one process.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from launcher.errors import refusal
from launcher.recipes.from_lightning.hooks import overrides
from launcher.structure import map_tensors

_OF_ANY_MODULE = set(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Additions:
    """Those of one pass, by the name of the metric or the list."""

    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    items: dict[str, list[Any]] = field(default_factory=dict)


def is_metric(value: Any) -> bool:
    return "torchmetrics" in sys.modules and isinstance(value, sys.modules["torchmetrics"].Metric)


def _is_distributed() -> bool:
    return False


class SideEffects:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.find_metrics()

    def find_metrics(self) -> None:
        """A hook may have made more."""
        self.metrics: dict[str, Any] = {name: each for name, each in self._module.named_modules() if is_metric(each)}
        for metric in self.metrics.values():
            metric.distributed_available_fn = _is_distributed  # Each rank has the whole state.

    @contextmanager
    def taken_out(self, ranks: int) -> Iterator[Additions]:
        """Goes around a pass. On several ranks, it refuses other changes to containers that would last."""
        additions, attributes = Additions(), vars(self._module)
        lists = {name: (each, len(each), each[-1:]) for name, each in attributes.items() if type(each) is list}
        others = _contents(self._module) if ranks > 1 and overrides(self._module, "on_train_epoch_end") else {}
        before = {name: dict(vars(metric)) for name, metric in self.metrics.items()}
        for state in (metric.__dict__ for metric in self.metrics.values()):
            state.update({key: [] if isinstance(v, list) else v.clone() for key, v in state["_defaults"].items()})
            state.update(_update_count=0, _computed=None, _forward_cache=None)
        try:
            yield additions
            for name, metric in self.metrics.items():
                if vars(metric)["_computed"] is not None:
                    why = "There it would have only the examples of one micro-batch."
                    fix = f"Log self.{name} itself or the result of its call, or compute it in on_train_epoch_end."
                    raise refusal(f"self.{name}.compute() in training_step", why, fix)
                if metric.update_called:
                    additions.states[name] = map_tensors(torch.Tensor.detach, metric.metric_state)
            for name, (each, length, last) in list(lists.items()):
                now = attributes.get(name)
                if now is not each or list(map(id, each[length - 1 : length])) != list(map(id, last)):
                    del lists[name]  # If no old item is left, the list only serves within a pass.
                    if ranks > 1 and last and isinstance(now, list) and id(last[0]) in map(id, now):
                        _refuse_change(name)
                elif len(each) > length:
                    additions.items[name] = map_tensors(torch.Tensor.detach, each[length:])
            for name, now in _contents(self._module).items() if others else ():
                if now != others.get(name, now):
                    _refuse_change(name)
        finally:
            for name, metric in self.metrics.items():
                vars(metric).update(before[name])
            for each, length, _ in lists.values():
                del each[length:]

    def add(self, additions: Additions) -> None:
        for name, items in additions.items.items():
            getattr(self._module, name).extend(items)
        for name, states in additions.states.items():
            attributes = vars(self.metrics[name])
            for key, new in states.items():
                attributes[key] = _merged(name, attributes[key], new, attributes["_reductions"][key])
            attributes.update(_update_count=attributes["_update_count"] + 1, _computed=None)

    def undo_from_now(self) -> Callable[[], None]:
        """A function that puts back the present attributes of the LightningModule and its metrics."""
        holders: list[Any] = [vars(each) for each in (self._module, *self.metrics.values())]
        holders += [each for held in holders for each in held.values() if isinstance(each, list | dict)]
        values = (each for held in holders if isinstance(held, dict) for each in held.values())
        tensors = [(each, each.clone()) for each in values if type(each) is torch.Tensor and not each.requires_grad]
        copies = [(each, copy.copy(each)) for each in holders]

        def undo() -> None:
            for holder, old in copies:
                holder.clear()
                holder.extend(old) if isinstance(holder, list) else holder.update(old)
            for tensor, numbers in tensors:
                tensor.copy_(numbers)

        return undo


def _merged(name: str, old: Any, new: Any, reduce: Any) -> Any:
    if isinstance(old, list):
        old.extend(new)
        return old
    if reduce is None or getattr(reduce, "__name__", "") == "dim_zero_mean":
        why = "Its states from several micro-batches cannot be joined, since its dist_reduce_fx is None or mean."
        fix = "Append its inputs to a list of the module, and update it in on_train_epoch_end."
        raise refusal(f"the metric self.{name} in training_step", why, fix)
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return reduce([old, new.to(old.device)])
    return reduce(torch.stack(torch.broadcast_tensors(old, new.to(old.device))))


def _contents(module: torch.nn.Module) -> dict[str, Any]:
    """Enough of the module's own dicts, sets and deques to notice a change."""
    return {
        name: [(id(item), len(item) if isinstance(item, list) else 0) for item in _items(each)]
        for name, each in vars(module).items()
        if isinstance(each, dict | set | deque) and name not in _OF_ANY_MODULE
    }


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _refuse_change(name: str) -> None:
    why = "training_step runs on micro-batches, on several ranks, so each rank would have other values."
    raise refusal(f"training_step changes self.{name}", why, "Only append to a list, or use a torchmetrics object.")
