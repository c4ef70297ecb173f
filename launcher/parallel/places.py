"""The places where a model keeps state, and how to read, write, compare and broadcast their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.torch_private import own_buffers, unsaved_buffer_names

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        return getattr(self.module, self.name, None)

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
        return is_buffer and layout_of(now) == layout_of(value) and now.is_contiguous() and not now.requires_grad


class Layout(NamedTuple):
    """What a rank must know about a tensor in order to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def layout_of(value: Any) -> Layout | None:
    return Layout(tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose bytes can be read."""
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return ordinary and not (value.is_quantized or value.is_meta or value.is_nested)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, in which NaN equals NaN."""
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.element_size()])


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """One number on the tensor's device, which almost any change of its values changes."""
    integers = bits(tensor)
    return integers.sum(dtype=integers.dtype if integers.element_size() > 1 else torch.int32)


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
        found |= {key for key, flag in zip(by_key, torch.stack([*by_key.values()]).tolist(), strict=True) if flag}
    return found


def broadcast(places: Sequence[Place], source: int, context: Context, same_layout: bool = False) -> None:
    """Gives all ranks the values of `source`. Unless `same_layout`, the ranks may hold values of any shape or type."""
    values = [place.get() for place in places]
    described = [layout_of(v) if is_dense(v) and v.device == context.device else None for v in values]
    if places and not same_layout:
        # What is not a tensor on the device travels in the description itself.
        own = [layout or place.copy() for layout, place in zip(described, places, strict=True)]
        described = context.gather(own if context.rank == source else None)[source]
        for place, value in zip(places, described, strict=True):
            if context.rank != source and not isinstance(value, Layout):
                place.put(value)
    tensors = [each for each in zip(places, values, described, strict=True) if isinstance(each[2], Layout)]
    sizes = [math.prod(layout.shape) * layout.dtype.itemsize for *_, layout in tensors if layout]
    if not tensors:
        return
    if context.rank == source:
        packed = torch.cat([value.detach().contiguous().view(-1).view(torch.uint8) for _, value, _ in tensors])
    else:
        packed = torch.empty(sum(sizes), dtype=torch.uint8, device=context.device)
    with context.collective:
        dist.broadcast(packed, source)
    if context.rank != source:
        for (place, _, layout), piece in zip(tensors, packed.split(sizes), strict=True):
            assert layout is not None
            place.put(piece.clone().view(layout.dtype).view(layout.shape))
