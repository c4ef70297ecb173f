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
from torch.overrides import TorchFunctionMode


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
    """A copy that shares no container, tensor or array with `batch`. With a `device`, its tensors are moved there.

    An object with a `to` method, such as a graph, decides itself which of its tensors move. The host does not wait.
    """
    if device is None or device.type == "cpu":
        return _copy(torch.clone, batch, None, {})

    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.to(device, non_blocking=True)
        return tensor.clone() if moved is tensor else moved

    return _copy(move, batch, device, {})


def map_batch(fn: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """As `map_tensors`, but it also looks into objects with a `to` method, and it copies every container and array."""
    return _copy(fn, batch, None, {})


def _copy(fn: Callable[[Any], Any], value: Any, device: torch.device | None, owners: dict[int, Any]) -> Any:
    """With a `device`, `to` methods are called too. `owners` has the copies of the objects around `value`, by id."""
    if isinstance(value, torch.Tensor):
        tensor = fn(value)
        if type(value) is torch.Tensor:
            vars(tensor).update(vars(value))  # such as the marks for torch.compile
        return tensor
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    has_to = callable(getattr(type(value), "to", None))
    copied: Any
    if isinstance(value, list):
        copied = copy.copy(value)  # A subclass may have another constructor, and attributes.
        copied[:] = [_copy(fn, item, device, owners) for item in value]
    elif isinstance(value, tuple):
        changes = {i: new for i, old in enumerate(value) if (new := _copy(fn, old, device, owners)) is not old}
        copied = _new_sequence(value, changes) if changes else value
    elif isinstance(value, Mapping):
        changes = {key: new for key, old in value.items() if (new := _copy(fn, old, device, owners)) is not old}
        copied = _new_mapping(value, changes) if changes or isinstance(value, MutableMapping) else value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        copied = _new_dataclass(value, {name: _copy(fn, getattr(value, name), device, owners) for name in names})
    elif has_to and not isinstance(value, torch.nn.Module):
        if id(value) in owners:
            return owners[id(value)]
        # Its `to` may work in place, so it gets containers of its own. Only `to` may move tensors off the CPU.
        copied, inner = copy.copy(value), fn if device is None else _clone_unless_on_cpu
        for name, old in _attributes(copied).items():
            object.__setattr__(copied, name, _copy(inner, old, None, owners | {id(value): copied}))
    else:
        copied = value
    if device is None or not has_to:
        return copied
    with _NonBlocking():
        moved = copied.to(device)
    return copied if moved is None else moved


def _clone_unless_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else tensor.clone()


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


class _NonBlocking(TorchFunctionMode):
    """Gives `non_blocking=True` to each copy from the CPU, since many `to` methods have no such argument."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.to, torch.Tensor.cuda) and args[0].is_cpu:
            args, kwargs = [each for each in args if type(each) is not bool], {**(kwargs or {}), "non_blocking": True}
        return func(*args, **(kwargs or {}))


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
