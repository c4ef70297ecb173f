"""Which micro-batches can share a graph: those that differ only in the values of their tensors."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from launcher.engine.graphs.reasons import Reason, Unsuitable
from launcher.model.users_code import is_users_class
from launcher.model.walk import PLAIN

_MAX_ARRAY_BYTES = 1 << 16
_CONTAINERS = (list, tuple, dict)


class Inputs(NamedTuple):
    """`key` has the shapes and the Python values of a batch. A replay gets only its `tensors` anew."""

    key: Hashable
    tensors: list[torch.Tensor]
    has_full_mask: bool


def inputs_of(batch: Any) -> Inputs:
    """Raises `Unsuitable` for a batch with anything in it that cannot be compared."""
    tensors: list[torch.Tensor] = []
    key = _describe(batch, tensors)
    # An eager pass of Transformers drops a mask of all ones, and a captured one keeps it. So that needs its own check.
    full = tuple(map(_is_full_mask, tensors))
    return Inputs((key, full), tensors, any(full))


def _is_full_mask(tensor: torch.Tensor) -> bool:
    is_mask = tensor.dim() == 2 and tensor.is_cpu and not tensor.is_floating_point()
    return is_mask and bool(tensor.eq(1).all())


def _describe(value: Any, tensors: list[torch.Tensor] | None) -> Hashable:
    """Collects the tensors that go to the GPU. Where `tensors` is None, they stay on the host."""
    kind: Any = type(value)
    others: Collection[str]  # the attributes that `parts` covers
    if kind is torch.Tensor and value.layout is torch.strided and not (value.requires_grad or value.is_nested):
        if tensors is None:
            return _describe(value.numpy(), None) if value.is_cpu else _refuse(value)
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, _describe_attributes(value, vars(value))
    if isinstance(value, PLAIN):
        return kind, value
    if kind is np.ndarray and not value.dtype.hasobject and value.nbytes <= _MAX_ARRAY_BYTES:
        return value.shape, value.dtype, value.tobytes()
    if kind is PackedSequence:
        return kind, *(_describe(item, None if item is value.batch_sizes else tensors) for item in value)
    if hasattr(kind, "to") and is_users_class(kind):  # Its `to` may do more than a copy.
        return _refuse(value)
    if isinstance(value, list | tuple):
        parts, others = tuple([_describe(item, tensors) for item in value]), ()
    elif isinstance(value, Mapping):
        parts, others = tuple([(key, _describe(item, tensors)) for key, item in value.items()]), {"data"}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        others = {field.name for field in dataclasses.fields(value) if hasattr(value, field.name)}
        parts = tuple([(name, _describe(getattr(value, name), tensors)) for name in sorted(others)])
    else:
        return _refuse(value)
    if kind in _CONTAINERS:
        return kind, parts
    attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in others}
    return kind, parts, _describe_attributes(value, attributes)


def _describe_attributes(value: Any, attributes: dict[str, Any]) -> Hashable:
    """A library's private attributes are left out, such as the tokenizer's own results in a `BatchEncoding`."""
    if not attributes:
        return ()
    is_own = is_users_class(type(value))
    return tuple((name, _describe(item, None)) for name, item in attributes.items() if is_own or name[0] != "_")


def _refuse(value: Any) -> Hashable:
    cause = f"its batch holds a {type(value).__name__} that a graph cannot take as an input"
    raise Unsuitable(Reason(cause, "Let collate() return plain tensors, in lists, dicts or dataclasses."))
