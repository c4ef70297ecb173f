"""The places where a model keeps state, and how to read, write, compare and broadcast their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.distributed.fetch import fetch
from launcher.distributed.packing import Layout, packed_size, packed_views
from launcher.model.hashing import bits, weighted_sum
from launcher.torch_private import foreach_copy_, module_attribute, own_buffers, unsaved_buffer_names

# It is odd, because the sums wrap around: 1,024 floats of 1.0 would have the same sum as 1,024 zeros.
_ROW = 1023


@dataclass(frozen=True, eq=False)
class Place:
    """A parameter, buffer or plain attribute. It is looked up by name, because a forward pass may replace its value."""

    module: torch.nn.Module
    name: str

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.get(), torch.nn.Parameter)

    @property
    def is_in_state_dict(self) -> bool:
        is_buffer = self.name in own_buffers(self.module)
        return self.name not in unsaved_buffer_names(self.module) if is_buffer else self.is_parameter

    def get(self) -> Any:
        return module_attribute(self.module, self.name)

    def copy(self) -> Any:
        value = self.get()
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def put(self, value: Any) -> None:
        now = self.get()
        if not isinstance(value, torch.Tensor) or not isinstance(now, torch.Tensor):
            setattr(self.module, self.name, value.clone() if isinstance(value, torch.Tensor) else value)
        elif isinstance(now, torch.nn.Parameter) or self._can_overwrite(now, value):
            now.data.copy_(value)
        else:
            setattr(self.module, self.name, value.to(now.device, copy=True))

    def _can_overwrite(self, now: torch.Tensor, value: torch.Tensor) -> bool:
        # A plain attribute may be a view of the batch, or of another tensor that must not change.
        is_buffer = self.name not in vars(self.module)
        return (
            is_buffer
            and now.shape == value.shape
            and now.dtype is value.dtype
            and now.is_contiguous()
            and not now.requires_grad
        )


def layout_of(value: Any) -> Layout | None:
    return Layout(tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose bytes can be read."""
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return ordinary and not (value.is_quantized or value.is_meta or value.is_nested)


def is_writable_array(value: Any) -> bool:
    """Whether it is a NumPy array whose bytes can be read and put back."""
    return isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """One number on the tensor's device, which almost any change of its values or of their order changes.

    Only the sums of the rows and of the columns of a table are hashed, which is about as fast as reading it.
    """
    integers = bits(tensor).reshape(-1)
    whole = len(integers) - len(integers) % _ROW
    sums = [integers[:whole].view(-1, _ROW).sum(dim, dtype=integers.dtype) for dim in (0, 1) if whole]
    return weighted_sum(torch.cat([*sums, integers[whole:]]))


def different(pairs: dict[str, tuple[Any, Any]]) -> set[str]:
    """The keys whose two values differ. It waits for each device only once."""
    found: set[str] = set()
    flags: dict[torch.device, dict[str, torch.Tensor]] = {}
    for key, (old, new) in pairs.items():
        if is_dense(old) and is_dense(new) and layout_of(old) == layout_of(new):
            flags.setdefault(new.device, {})[key] = (bits(old).to(new.device) != bits(new)).any()
        elif old is not new and (layout_of(old) or layout_of(new) or type(old) is not type(new) or old != new):
            found.add(key)
    for by_key in flags.values():
        found |= {key for key, flag in zip(by_key, fetch(torch.stack([*by_key.values()])), strict=True) if flag}
    return found


def broadcast(places: Sequence[Place], source: int, context: Context) -> None:
    """Gives all ranks the values of `source`. The ranks may hold values of any shape or type."""
    if not places:
        return
    values = [place.get() for place in places]
    on_device = [is_dense(value) and value.device == context.device for value in values]
    # What is not a tensor on the device travels in the description itself.
    own = [layout_of(v) if sent else p.copy() for p, v, sent in zip(places, values, on_device, strict=True)]
    described = context.gather(own if context.rank == source else None)[source]
    if context.rank == source:
        broadcast_in_place(list(compress(values, on_device)), source, context)
        return
    received = [torch.empty(d.shape, dtype=d.dtype, device=context.device) for d in described if isinstance(d, Layout)]
    broadcast_in_place(received, source, context)
    for place, value in zip(places, described, strict=True):
        place.put(received.pop(0) if isinstance(value, Layout) else value)


def broadcast_in_place(tensors: Sequence[torch.Tensor], source: int, context: Context) -> None:
    """One collective for tensors of any dtypes, which have the same shapes on all ranks."""
    Packed(tensors, context.device).broadcast(source, context)


class Copies:
    """Copies between pairs of tensors, which can be run many times, with one launch per dtype."""

    def __init__(self) -> None:
        self._by_dtype: dict[tuple[torch.dtype, torch.dtype], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        targets, sources = self._by_dtype.setdefault((target.dtype, source.dtype), ([], []))
        targets.append(target)
        sources.append(source)

    @torch.no_grad()
    def run(self, backwards: bool = False) -> None:
        for targets, sources in self._by_dtype.values():
            foreach_copy_(*((sources, targets) if backwards else (targets, sources)))


class Packed:
    """One block of memory with room for a copy of each tensor. `copies` are in the order of `tensors`."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._bytes = torch.zeros(packed_size(tensors), dtype=torch.uint8, device=device)
        self.copies = packed_views(self._bytes, tensors)
        self._packing = Copies()
        for copy, tensor in zip(self.copies, tensors, strict=True):
            self._packing.add(copy, tensor)

    def pack(self) -> None:
        self._packing.run()

    def unpack(self) -> None:
        self._packing.run(backwards=True)

    def differs_from(self, other: "Packed") -> torch.Tensor:
        """For two blocks of the same tensors. The result stays on the device."""
        return (self._bytes != other._bytes).any()  # noqa: SLF001

    def broadcast(self, source: int, context: Context) -> None:
        """Gives the tensors on all ranks the values that they have on `source`."""
        if not self.copies:
            return
        if context.rank == source:
            self.pack()
        with context.collective:
            dist.broadcast(self._bytes, source)
        if context.rank != source:
            self.unpack()
