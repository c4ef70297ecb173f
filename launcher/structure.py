"""Reaching the tensors inside a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_LEAVES = frozenset({type(None), bool, int, float, str})


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `fn` applied to each tensor in it. Containers keep their types, and `value` is not changed.

    A container in which `fn` changed nothing comes back as the same object, so one that a model fills in for its
    caller, such as a cache, still works.
    """
    if isinstance(value, torch.Tensor):
        return fn(value)
    kind = type(value)
    if kind in _LEAVES:
        return value
    if isinstance(value, (tuple, list)):
        if isinstance(value, PackedSequence):
            # batch_sizes must stay on the CPU, in int64.
            data, order, back = map_tensors(fn, (value.data, value.sorted_indices, value.unsorted_indices))
            return kind(data, value.batch_sizes, order, back)
        items = [map_tensors(fn, item) for item in value]
        for new, old in zip(items, value, strict=True):
            if new is not old:
                return kind(*items) if hasattr(value, "_fields") else kind(items)
        return value
    if isinstance(value, Mapping):
        return _map_mapping(fn, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _map_dataclass(fn, value)
    return value


def _changes(fn: Callable[[torch.Tensor], Any], items: Any) -> dict[Any, Any]:
    return {key: new for key, old in items if (new := map_tensors(fn, old)) is not old}


def _map_mapping(fn: Callable[[torch.Tensor], Any], value: Mapping[Any, Any]) -> Any:
    changes = _changes(fn, value.items())
    if not changes:
        return value
    kind: Any = type(value)
    if kind is dict:
        return {**value, **changes}
    if not isinstance(value, MutableMapping):
        return kind({**value, **changes})
    # A copy keeps what the constructor could not be told, such as a defaultdict's factory.
    result = copy.copy(value)
    if not isinstance(value, dict):
        # A hand-written mapping's shallow copy still shares the dict behind it.
        for name, held in list(getattr(result, "__dict__", {}).items()):
            if isinstance(held, dict):
                vars(result)[name] = copy.copy(held)
    for key, new in changes.items():
        result[key] = new
    return result


def _map_dataclass(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    changes = _changes(fn, [(name, getattr(value, name)) for name in names])
    if not changes:
        return value
    # dataclasses.replace would run __post_init__ again, and refuses fields with init=False.
    result = copy.copy(value)
    for name, new in changes.items():
        object.__setattr__(result, name, new)
    return result
