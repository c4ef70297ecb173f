"""The walk over the values that count as state, and putting those back after a trial."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import is_
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from launcher.data.seeding import set_state, state_of
from launcher.model.hashing import bits
from launcher.model.places import fingerprint, is_dense, is_writable_array
from launcher.model.users_code import is_users_class
from launcher.model.walk import PLAIN, Holder, Walk, copy_of, is_ignored
from launcher.structure import is_dtensor
from launcher.torch_private import version_of

# These keep a save fast beside a large cache. Of a longer container, only a sample of the items is looked into.
MAX_ENTERED, _MAX_OBJECTS, _SAMPLED_ITEMS = 2048, 50_000, 32
# So many bytes on the CPU are read in all. Beyond that a sample counts, and torch's count of changes in place.
_MAX_READ_BYTES, _SAMPLED_NUMBERS = 1 << 26, 1 << 12


class StateWalk(Walk):
    """Leaves out code, data, and the insides of libraries' objects. The objects in `skipped` are not looked into."""

    def __init__(self, skipped: Iterable[Any]) -> None:
        super().__init__()
        self._skipped = {id(each): each for each in skipped}
        self._sampled: list[str] = []
        self._bytes_read = self._items_entered = 0

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if id(value) in self._skipped or issubclass(kind, IterableDataset | io.IOBase):
            return
        if issubclass(kind, Iterator) and not is_users_class(kind):
            return None if is_ignored(kind) else self._add_iterator(name, value)
        super()._visit(name, value, depth)

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        """The attributes of the user's classes count as those of their first object."""
        for base in type(value).__mro__:
            if id(base.__mro__) not in self._seen:  # The class itself may have been seen as a value.
                self._seen[id(base.__mro__)] = base.__mro__
                if is_users_class(base):
                    self._add_container(Holder(name, vars(base), base, base.__name__), 0)
        super()._add_object(name, value, depth - _is_omegaconf(value))

    def _items_to_enter(self, holder: Holder) -> Iterable[tuple[Any, Any]]:
        items, live = super()._items_to_enter(holder), holder.live
        if issubclass(_class_of(holder.owner), Dataset):  # Its transforms count, and its examples do not.
            return [each for each in items if callable(each[1]) or issubclass(type(each[1]), Dataset)]
        if holder.owner is not None:
            return items if _is_open(holder.owner) else [each for each in items if is_public(holder.owner, each[0])]
        is_data = len(live) > (MAX_ENTERED if self._items_entered < _MAX_OBJECTS else _SAMPLED_ITEMS)
        if len(live) > _SAMPLED_ITEMS and _are_plain(live.values() if isinstance(live, dict) else live):
            return ()
        self._items_entered += _SAMPLED_ITEMS if is_data else len(live)
        self._sampled += [holder.name] * is_data
        return islice(items, 0, None, len(live) // _SAMPLED_ITEMS) if is_data else items

    def may_read(self, size: int) -> bool:
        fits = size <= 8 * _SAMPLED_NUMBERS or self._bytes_read + size <= _MAX_READ_BYTES
        self._bytes_read += size * fits
        return fits


def is_public(owner: Any, key: Any) -> bool:
    """Whether the attribute can be state."""
    return not str(key).startswith("_") or _is_open(owner) or (key in ("_content", "_val") and _is_omegaconf(owner))


def _is_open(owner: Any) -> bool:
    """Whether its private attributes are state too. In a client or a writer of a library, they are not."""
    return is_users_class(_class_of(owner)) or hasattr(type(owner), "load_state_dict")


def _class_of(owner: Any) -> type:
    return owner if issubclass(type(owner), type) else type(owner)


def _is_omegaconf(value: Any) -> bool:
    return str(type(value).__module__).startswith("omegaconf.")


def _are_plain(items: Iterable[Any]) -> bool:
    return all(issubclass(kind, PLAIN) for kind in set(map(type, items)))


def is_same(holder: Holder) -> bool:
    live, copy = holder.live, holder.copy
    if len(live) != len(copy) or not all(map(is_, live, copy)):
        return False
    return not isinstance(live, Mapping) or all(map(is_, live.values(), copy.values()))


def digest(value: Any, whole: bool) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        numbers = value if whole else value.flat[:: value.size // _SAMPLED_NUMBERS + 1]
        return value.shape, zlib.crc32(np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).data)
    if not value.is_cpu:
        return value.shape, fingerprint(value).item()
    version = None if whole or value.is_inference() else version_of(value)
    return *digest(bits(value).numpy(), whole), version


def overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = value
    elif is_dtensor(target) and not is_dtensor(value):  # The checkpoint is of a run that was not sharded.
        from torch.distributed.tensor import distribute_tensor

        target.copy_(distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None))
    elif target.shape == value.shape:
        target.data.copy_(value)
    else:
        target.data = value.to(target.device)


class _Copies(StateWalk):
    def __init__(self, root: Any) -> None:
        super().__init__(())
        self.undo: list[Callable[[], None]] = []
        self._walk({"": root})
        self.holders = [replace(each, copy=copy_of(each.live)) for each in self._holders]

    def _add_numbers(self, name: str, value: Any) -> None:
        is_array = is_writable_array(value)
        if (is_array or (is_dense(value) and not value.requires_grad)) and self.may_read(value.nbytes):
            old = value.copy() if is_array else value.clone()
            self.undo.append(lambda: overwrite(value, old) if digest(value, True) != digest(old, True) else None)

    def _add_generator(self, name: str, generator: Any) -> None:
        self.undo.append(partial(set_state, generator, state_of(generator)))


@contextmanager
def preserving_values(root: Any) -> Iterator[None]:
    """Afterwards, what the object holds is as it was."""
    copies = _Copies(root)
    try:
        yield
    finally:
        for undo in copies.undo:
            undo()
        for holder in copies.holders:
            if not is_same(holder):
                holder.fill(holder.copy)
