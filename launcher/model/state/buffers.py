"""Remembering a model's buffers at the start of each step, at a cost that grows only with what may have changed."""

from collections.abc import Collection
from operator import attrgetter, getitem, is_
from typing import Any

import torch

from launcher.distributed.context import Context
from launcher.model.places import Packed, Place, broadcast_in_place, is_dense
from launcher.torch_private import buffer_slots, is_unwritten, version_of, watch_for_writes

LARGE_BYTES = 1 << 16
_LAYOUT = attrgetter("shape", "dtype")


def _can_be_written(value: Any) -> bool:
    """A buffer that is expanded from fewer elements cannot."""
    return isinstance(value, torch.Tensor) and 0 not in value.stride()


def _version(view: torch.Tensor | None) -> int:
    return 0 if view is None or view.is_inference() else version_of(view)


class BufferCopies:
    """Copies of the buffers of the `state_dict`. `changing` names those that a forward pass is known to change.

    Small buffers are copied in every step, together. A large one is copied again only after something has written to
    it. Once that has happened in two steps in a row, it is treated like a small one.
    """

    def __init__(self, places: dict[str, Place], always_small: Collection[str], context: Context) -> None:
        self._places, self._context = places, context
        values = {key: place.get() for key, place in places.items() if key not in always_small}
        large = (key for key, value in values.items() if is_dense(value) and value.nbytes >= LARGE_BYTES)
        # For each large buffer, a view of it as it was when it was copied.
        self._large: dict[str, torch.Tensor | None] = dict.fromkeys(large)
        self._versions: dict[str, int] = {}  # These show the writes of CUDA's `_foreach` kernels, which a view misses.
        self._copies: dict[str, Any] = {}
        self._changing: set[str] | None = None
        self.written: set[str] = set()  # the large buffers that may have changed since the last applied step
        self._written_before: set[str] = set()

    def _pack_small_buffers(self, changing: Collection[str]) -> None:
        """Makes the two blocks of copies, unless they still fit: one that is broadcast, and one for `changing`."""
        own = self._places.keys() & changing
        if own == self._changing and self._small_are_in_place():
            return
        self._changing, device = own, self._context.device
        self._large = {key: view for key, view in self._large.items() if key not in own}
        self._small = {key: place for key, place in self._places.items() if key not in self._large}
        self._values = {key: place.get() for key, place in self._small.items()}  # This keeps each `id` in use.
        self._in_slots = [buffer_slots(place.module) for place in self._small.values()]
        self._names = [place.name for place in self._small.values()]
        self._tensors = [value for value in self._values.values() if isinstance(value, torch.Tensor)]
        self._layouts = list(map(_LAYOUT, self._tensors))
        packed = {k: v for k, v in self._values.items() if is_dense(v) and _can_be_written(v) and v.device == device}
        groups = [key for key in packed if key not in own], [key for key in packed if key in own]
        self._blocks = [Packed([packed[key] for key in keys], device) for keys in groups]
        for keys, block in zip(groups, self._blocks, strict=True):
            self._copies.update(zip(keys, block.copies, strict=True))
        self._to_compare = [packed[key] for key in groups[0]]
        self._second_copy: Packed | None = None
        self._unpacked = [key for key in self._small if key not in packed]

    def _small_are_in_place(self) -> bool:
        try:
            are_same = all(map(is_, map(getitem, self._in_slots, self._names), self._values.values()))
        except KeyError:  # A buffer was deleted.
            return False
        return are_same and self._layouts == list(map(_LAYOUT, self._tensors))

    def save(self, changing: Collection[str]) -> dict[str, Any]:
        """The value of each buffer now. They are valid until the step ends."""
        if not self._places:
            return {}
        self._pack_small_buffers(changing)
        for block in self._blocks:
            block.pack()
        self._copies |= {key: self._places[key].copy() for key in self._unpacked}
        self._copy_large(self._look_for_writes())
        return dict(self._copies)

    def _copy_large(self, keys: Collection[str]) -> None:
        for key in keys:
            value, self._copies[key] = self._places[key].get(), self._places[key].copy()
            self._large[key] = value.detach() if is_dense(value) and watch_for_writes(value) else None
            self._versions[key] = _version(self._large[key])

    def _look_for_writes(self) -> set[str]:
        found = {
            key
            for key, view in self._large.items()
            if not is_unwritten(self._places[key].get(), view) or _version(view) != self._versions[key]
        }
        self.written |= found
        return found

    def perhaps_changed(self, values: bool) -> list[str]:
        """The buffers that may now have another shape or dtype than their copy, or with `values`, other values."""
        if not self._places:
            return []
        return [*self._look_for_writes(), *(self._small if values or not self._small_are_in_place() else ())]

    def has_changed(self) -> torch.Tensor | None:
        """Whether a small buffer other than `changing` has new values. The host does not wait for the answer."""
        if not self._places or not self._to_compare or not self._small_are_in_place():
            return None
        (now := self._second_block()).pack()
        return now.differs_from(self._blocks[0])

    def _second_block(self) -> Packed:
        """Like the first, whose copies a failed step still needs."""
        self._second_copy = self._second_copy or Packed(self._to_compare, self._context.device)
        return self._second_copy

    def restore(self) -> set[str]:
        """Restores the buffers for which that is quick. Returns their keys, and those of the unchanged ones."""
        done = self._large.keys() - self._look_for_writes()
        if self._places and self._small_are_in_place():
            for block in self._blocks:
                block.unpack()
            done |= self._small.keys() - self._unpacked
        return done

    def broadcast(self, changing: Collection[str]) -> None:
        """Gives all ranks the values of rank 0, except for `changing`. `written` must be the same on all ranks."""
        self._pack_small_buffers(changing)
        self._second_block().broadcast(0, self._context)
        keys = [*self._unpacked, *(key for key in self._large if key in self.written)]
        values = (self._places[key].get() for key in keys if key not in changing)
        broadcast_in_place([*filter(_can_be_written, values)], 0, self._context)

    def end_step(self) -> None:
        if often := self.written & self._written_before:
            self._large = {key: view for key, view in self._large.items() if key not in often}
            self._changing = None
        self._copy_large(self._large.keys() & self.written)  # So the next step does not count the same write again.
        self._written_before, self.written = self.written, set()
