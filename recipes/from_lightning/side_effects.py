"""What a step adds to the module's torchmetrics objects and lists.

A pass sees only a part of the data, and may be run twice. So its additions are taken out of the module. Afterwards,
all ranks add those of all passes in the order of the data, and so have the state of one process.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch

from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.model.attribute_uses import uses_of
from launcher.model.users_code import is_users_class
from launcher.recipes.from_lightning.hooks import overrides
from launcher.structure import map_tensors

Path = tuple[Any, ...]  # an attribute's name, and for a list in a dict also its key

_OF_ANY_MODULE = {*vars(torch.nn.Module()), "_hparams", "_hparams_initial", "_metric_attributes"}
_AFTER_STEPS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_epoch_end", "on_train_end")
_MANY_UPDATES = 1 << 30  # A metric begins a pass with this count, so a lower one shows a `reset`.


@dataclass(frozen=True)
class Additions:
    """Those of one pass, by the name of the metric or the path of the list."""

    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    updates: dict[str, list[Any]] = field(default_factory=dict)  # the arguments, where states cannot be joined
    items: dict[Path, list[Any]] = field(default_factory=dict)
    emptied: list[str | Path] = field(default_factory=list)  # before the rest was added


def is_metric(value: Any) -> bool:
    return "torchmetrics" in sys.modules and isinstance(value, sys.modules["torchmetrics"].Metric)


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if name not in _OF_ANY_MODULE}


def _is_distributed() -> bool:
    return False


class SideEffects:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        # Any other container that a pass empties serves only within that pass.
        self.read_later = uses_of([type(module)], [hook for hook in _AFTER_STEPS if overrides(module, hook)]).read
        self.find_metrics()

    def find_metrics(self) -> None:
        """A hook may have made more."""
        modules = dict(self._module.named_modules())
        self.metrics: dict[str, Any] = {name: each for name, each in modules.items() if is_metric(each)}
        self.parts = {
            name: each for name, each in modules.items() if is_users_class(type(each)) and not is_metric(each)
        }
        for metric in self.metrics.values():
            metric.distributed_available_fn = _is_distributed  # Each rank has the whole state.

    def _lists(self) -> dict[Path, list[Any]]:
        found: dict[Path, Any] = {}
        for name, each in own_attributes(self._module).items():
            if type(each) is list:
                found[name,] = each
            elif isinstance(each, dict):
                found |= {(name, key): part for key, part in each.items() if type(part) is list}
        return found

    @contextmanager
    def taken_out(self) -> Iterator[Additions]:
        """Goes around a pass."""
        additions = Additions()
        with self._of_lists(additions), self._of_metrics(additions):
            yield additions

    @contextmanager
    def _of_lists(self, additions: Additions) -> Iterator[None]:
        before = {path: (each, len(each), each[-1:]) for path, each in self._lists().items()}
        try:
            yield
        finally:
            lists = self._lists()
            for path in before | lists:
                old, length, last = before.get(path, (None, 0, []))
                now = lists.get(path, [])
                has_old_items = list(map(id, now[length - 1 : length])) == list(map(id, last))
                if not (has_old_items and (now is old or length)):
                    if path[0] not in self.read_later:
                        continue
                    additions.emptied.extend([path] * (old is not None))
                    length = 0
                if len(now) > length:
                    additions.items[path] = map_tensors(torch.Tensor.detach, now[length:])
                    del now[length:]

    @contextmanager
    def _of_metrics(self, additions: Additions) -> Iterator[None]:
        before = {name: dict(vars(metric)) for name, metric in self.metrics.items()}
        updates: dict[str, list[Any]] = {}
        for name, metric in self.metrics.items():
            state = vars(metric)
            state.update({key: [] if isinstance(v, list) else v.clone() for key, v in state["_defaults"].items()})
            state.update(_update_count=_MANY_UPDATES, _computed=None, _forward_cache=None)
            if not _can_be_joined(state):
                calls = updates[name] = []
                state["update"] = partial(_noting, calls, metric.update)
        try:
            yield
            for name, metric in self.metrics.items():
                count = metric.update_count
                if vars(metric)["_computed"] is not None:
                    why = "There it would have only the examples of one micro-batch."
                    fix = f"Log self.{name} itself or the result of its call, or compute it in on_train_epoch_end."
                    raise refusal(f"self.{name}.compute() in training_step", why, fix)
                if count < _MANY_UPDATES:
                    additions.emptied.append(name)
                if count % _MANY_UPDATES == 0:
                    continue
                if name not in updates:
                    additions.states[name] = map_tensors(torch.Tensor.detach, metric.metric_state)
                elif updates[name]:
                    additions.updates[name] = map_tensors(torch.Tensor.detach, updates[name])
                else:
                    why = "It shares its state with another metric, and that cannot be joined from micro-batches."
                    raise refusal(f"the metric self.{name}", why, "Give its MetricCollection compute_groups=False.")
        finally:
            for name, metric in self.metrics.items():
                vars(metric).update(before[name])

    def add(self, passes: Sequence[Additions]) -> None:
        """Those of one batch. If each of its passes has emptied something, the batch does that once."""
        for key in dict.fromkeys(key for each in passes for key in each.emptied):
            self.metrics[key].reset() if isinstance(key, str) else self._list_at(key).clear()
        for additions in passes:
            for path, items in additions.items.items():
                self._list_at(path).extend(items)
            for name, calls in additions.updates.items():
                for arguments, options in calls:
                    self.metrics[name].update(*arguments, **options)
            extended = set()  # The metrics of a collection may share a list.
            for name, states in additions.states.items():
                attributes = vars(self.metrics[name])
                for key, new in states.items():
                    if not isinstance(old := attributes[key], list):
                        attributes[key] = _joined(old, new, attributes["_reductions"][key])
                    elif id(old) not in extended:
                        extended.add(id(old))
                        old.extend(new)
                attributes.update(_update_count=attributes["_update_count"] + 1, _computed=None)

    def _list_at(self, path: Path) -> list[Any]:
        """A pass of another rank may have made it."""
        holder = vars(self._module) if len(path) == 1 else vars(self._module).setdefault(path[0], {})
        if type(holder.get(path[-1])) is not list:
            holder[path[-1]] = []
        return holder[path[-1]]

    def undo_from_now(self) -> Callable[[], None]:
        """A function that puts back the present attributes of the LightningModule and its metrics."""
        holders: list[Any] = [vars(each) for each in (self._module, *self.metrics.values())]
        holders += [each for held in holders for each in held.values() if isinstance(each, list | dict)]
        holders += [each for path, each in self._lists().items() if len(path) > 1]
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


def of_all_ranks(own: list[Any], context: Context) -> list[Any]:
    """The items of all ranks. A tensor that was on a rank's device is on this one's."""
    if context.size == 1:
        return own
    moved: list[bool] = []

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        moved.append(not tensor.is_cpu)
        return tensor.to("cpu", copy=True)  # A view would be sent with all the memory of its base.

    sent, flags = zip(*context.gather((map_tensors(to_host, own), moved)), strict=True)
    was_moved = chain.from_iterable(flags)
    return map_tensors(lambda each: each.to(context.device) if next(was_moved) else each, list(chain(*sent)))


def _can_be_joined(metric: dict[str, Any]) -> bool:
    tensors = (metric["_reductions"][key] for key, each in metric["_defaults"].items() if not isinstance(each, list))
    return all(reduce is not None and getattr(reduce, "__name__", "") != "dim_zero_mean" for reduce in tensors)


def _noting(calls: list[Any], update: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """A call of the metric itself may update it twice with the same objects: for its state, and for its value."""
    last = [*calls[-1][0], *calls[-1][1].values()] if calls else []
    if list(map(id, last)) != list(map(id, [*arguments, *options.values()])):
        calls.append((arguments, options))
    update(*arguments, **options)


def _joined(old: Any, new: Any, reduce: Any) -> Any:
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return reduce([old, new.to(old.device)])
    return reduce(torch.stack(torch.broadcast_tensors(old, new.to(old.device))))
