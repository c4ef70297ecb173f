"""Applying a function to the tensors inside a batch or a model's output.

Torch's pytree does not look inside dataclasses or mappings that are not registered, and it rebuilds every container.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence


def is_dtensor(value: object) -> bool:
    # Importing DTensor is slow, and there can be none before it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `fn` applied to each tensor in it. Containers keep their types, and `value` is not changed.

    A container in which `fn` changed nothing comes back as the same object, so one that a model fills in for its
    caller, such as a cache, still works.
    """
    return _walk(fn, value)[0]


def copy_batch(batch: Any, device: torch.device | None = None) -> Any:
    """A copy that shares no container, tensor or array with `batch`. With a `device`, its tensors are moved there."""
    copied = _copy(batch, device)
    if copied is not batch or not hasattr(batch, "to"):
        return copied
    # Some batch classes, such as graphs, hide their tensors and have a `to` method instead, which may work in place.
    return copy.copy(batch) if device is None or device.type == "cpu" else copy.copy(batch).to(device)


def _copy(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = value if device is None or device.type == "cpu" else value.to(device, non_blocking=True)
        tensor = value.clone() if tensor is value else tensor
        if type(value) is torch.Tensor:
            vars(tensor).update(vars(value))  # such as the marks for torch.compile
        return tensor
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if isinstance(value, list):
        items = copy.copy(value)  # A subclass may have another constructor, and attributes.
        items[:] = [_copy(item, device) for item in value]
        return items
    if isinstance(value, tuple):
        changes = {index: new for index, old in enumerate(value) if (new := _copy(old, device)) is not old}
        return _new_sequence(value, changes) if changes else value
    if isinstance(value, Mapping):
        changes = {key: new for key, old in value.items() if (new := _copy(old, device)) is not old}
        return _new_mapping(value, changes) if changes or isinstance(value, MutableMapping) else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _new_dataclass(value, {name: _copy(getattr(value, name), device) for name in names})
    return value


def _walk(fn: Callable[[torch.Tensor], Any], value: Any) -> tuple[Any, bool]:
    """The mapped value, and whether it is new. The flag is needed as torch.compile cannot use `is` on containers."""
    if isinstance(value, torch.Tensor):
        result = fn(value)
        return result, result is not value
    if value is None or isinstance(value, (int, float, str)):
        return value, False
    if isinstance(value, (tuple, list)):
        changes = _changes(fn, enumerate(value))
        return (_new_sequence(value, changes), True) if changes else (value, False)
    if isinstance(value, (dict, Mapping)):
        changes = _changes(fn, value.items())
        return (_new_mapping(value, changes), True) if changes else (value, False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        changes = _changes(fn, [(name, getattr(value, name)) for name in names])
        return (_new_dataclass(value, changes), True) if changes else (value, False)
    return value, False


def _changes(fn: Callable[[torch.Tensor], Any], items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    changes = {}
    for key, old in items:
        new, changed = _walk(fn, old)
        if changed:
            changes[key] = new
    return changes


def _new_sequence(value: Any, changes: dict[int, Any]) -> Any:
    kind = type(value)
    items = [changes.get(index, item) for index, item in enumerate(value)]
    if kind is tuple or kind is list:
        return kind(items)
    if isinstance(value, PackedSequence):
        # batch_sizes must stay on the CPU, in int64.
        items[1] = value.batch_sizes
    return kind(*items) if hasattr(value, "_fields") else kind(items)


def _new_mapping(value: Mapping[Any, Any], changes: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if kind is dict:
        return {**value, **changes}
    if not isinstance(value, MutableMapping):
        return kind({**value, **changes})
    # Copying keeps attributes that the constructor would not get, such as a defaultdict's factory.
    result = copy.copy(value)
    if not isinstance(value, dict):
        # The shallow copy of a custom mapping still shares its inner dict, so that is copied too.
        for name, held in list(getattr(result, "__dict__", {}).items()):
            if isinstance(held, dict):
                vars(result)[name] = copy.copy(held)
    for key, new in changes.items():
        result[key] = new
    return result


def _new_dataclass(value: Any, changes: dict[str, Any]) -> Any:
    # dataclasses.replace would run __post_init__ again, and refuses fields with init=False.
    result = copy.copy(value)
    for name, new in changes.items():
        object.__setattr__(result, name, new)
    return result
