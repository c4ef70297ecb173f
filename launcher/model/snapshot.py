"""Following the Python values of some objects from step to step, so that a failed step's changes can be undone."""

import os
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, filterfalse
from operator import is_, ne
from typing import Any

import numpy as np
import torch

from launcher.data.seeding import own_generators
from launcher.model.hashing import bits
from launcher.model.places import is_dense, is_writable_array
from launcher.model.state_walk import StateWalk, digest, is_same
from launcher.model.undo import CannotUndo
from launcher.model.walk import PLAIN, Holder, copy_of, generator_state, position_of
from launcher.torch_private import versions_of

# These keep a step fast. Of a longer container, or a list that grows, it looks only at the length and the last items.
_MAX_ITEMS, _MAX_GROWING_ITEMS, _LAST_ITEMS = 1024, 16, 2
# Of a larger tensor or array it keeps no copy, but a digest. It is of a sample where a checkpoint's is too.
_MAX_BYTES = 1 << 14
_MAX_NEW_OBJECTS, _MAX_COPIED_TENSORS = 64, 8  # in one step
# A step compares so many items, tensors and arrays, the nearest first. The others are compared only after a fault.
_MAX_COMPARED_ITEMS, _MAX_COMPARED_TENSORS, _MAX_COMPARED_ARRAYS = 1024, 512, 8
_UPDATES_TO_SECOND_WALK = 16


class Found(StateWalk):
    """What `roots` hold now, apart from the objects in `seen`, which are given by their `id`."""

    def __init__(self, roots: Mapping[str, Any], seen: dict[int, Any]) -> None:
        super().__init__(())
        both: Any = ChainMap({}, seen)
        self.seen: Any = both
        self._seen = both
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.others: list[tuple[str, Any, Callable[[], Any]]] = []  # each with the function that reads its state
        self._walk(roots)
        self.holders = self._holders

    def _add_numbers(self, name: str, value: Any) -> None:
        if is_dense(value) and value.is_leaf and not value.is_inference():
            self.tensors.append((name, value))
        elif is_writable_array(value):
            self.others.append((name, value, value.tobytes))

    def _add_generator(self, name: str, generator: Any) -> None:
        if all(generator is not each for each in own_generators.values()):
            self.others.append((name, generator, partial(generator_state, generator)))

    def _add_iterator(self, name: str, iterator: Any) -> None:
        if read := position_of(iterator):
            self.others.append((name, iterator, read))


@dataclass
class _Numbers:
    """A tensor, an array, a generator or an iterator. `state` is its copy, or its digest if it `is_large`."""

    name: str
    value: Any
    read: Callable[[], Any]
    state: Any
    is_large: bool

    def is_unchanged(self) -> bool:
        if isinstance(self.state, torch.Tensor):
            return torch.equal(bits(self.state.cpu()), bits(self.value.cpu()))
        return self.state is None or self.state == self.read()

    def put_back(self) -> None:
        if isinstance(self.state, torch.Tensor):
            self.value.data = self.state
        elif isinstance(self.value, np.ndarray) and not self.is_large:
            self.value[...] = np.frombuffer(self.state, self.value.dtype).reshape(self.value.shape)
        else:
            raise CannotUndo(f"the next step has changed {self.name}")


class Snapshot:
    """`update` notices changes, and `restore` undoes those since `mark`. Of a model, it leaves out the tensors.

    Most containers never change, and loops that run in C compare them all. The few others are compared one by one.
    `signature` is a checksum of the changes. It is equal on ranks that have made the same ones.
    """

    def __init__(self, roots: Mapping[str, Any], skipped: Iterable[Any], is_model: bool = False) -> None:
        self._roots, self._skipped, self._is_model = roots, {id(each): each for each in skipped}, is_model
        self.signature = 0
        self._far: list[Holder] = []
        self._long: dict[int, Holder] = {}
        self._long_lengths: dict[int, int] = {}
        self._numbers: dict[int, _Numbers] = {}
        self._updates, self._next_walk = 0, _UPDATES_TO_SECOND_WALK
        self._walk_all()
        self.mark()

    def _walk_all(self) -> None:
        has_changed = {id(each.live): each for each in filterfalse(is_same, self._far)}
        self._first, self._new = Found(self._roots, self._skipped), Found({}, {})
        self._steady: list[Holder] = []
        self._far, room = [], _MAX_COMPARED_ITEMS
        for each in self._with_copies(self._first.holders):
            if (size := self._cost(each)) <= room:
                self._steady.append(each)
                room -= size
            else:
                self._far.append(has_changed.get(id(each.live), each))
        self._changing: list[Holder] = []
        self._new_holders: list[Holder] = []
        self._has_new = self._is_overloaded = False
        self._forget_unreachable()
        self._list_steady()
        self._list_numbers(is_first=True)

    def _cost(self, holder: Holder) -> int:
        """Each step compares all of a model's attributes. It leaves out hooks, which no checkpoint can hold."""
        if holder.has_hooks:
            return _MAX_COMPARED_ITEMS + 1
        is_free = self._is_model and (isinstance(holder.owner, torch.nn.Module) or not holder.copy)
        return 0 if is_free else 1 + len(holder.copy)

    def _forget_unreachable(self) -> None:
        self._long = {key: each for key, each in self._long.items() if key in self._first.seen or key in self._new.seen}

    def _with_copies(self, holders: Iterable[Holder], limit: int = _MAX_ITEMS) -> list[Holder]:
        """Those that are short. The others go into `_long`."""
        short = []
        for each in holders:
            if len(each.live) <= limit and id(each.live) not in self._long:
                short.append(replace(each, copy=copy_of(each.live)))
            elif id(each.live) not in self._long:
                self._long[id(each.live)] = replace(each, copy=copy_of(each.live))
                self._long_lengths[id(each.live)] = len(each.live)
        return short

    def _list_steady(self) -> None:
        self._containers = [each.live for each in self._steady]
        self._lengths = list(map(len, self._containers))
        self._views = [_values(each) for each in compress(self._containers, self._lengths)]
        self._items = list(chain.from_iterable(self._views))

    def _list_numbers(self, is_first: bool = False) -> None:
        named = self._new.tensors + self._first.tensors
        self.tensors, self.tensor_names = [each for _, each in named], [name for name, _ in named]
        found = self._new.others + self._first.others
        found += [(name, each, each.detach().clone) for name, each in named if not self._is_model]
        known = self._numbers
        self._numbers = {id(each[1]): known.get(id(each[1])) or self._read(*each, is_first) for each in found}
        self._versioned = [] if self._is_model else self.tensors[:_MAX_COMPARED_TENSORS]
        self._versions = versions_of(self._versioned)
        self._polled = [e for e in self._numbers.values() if not (e.is_large or isinstance(e.value, torch.Tensor))]
        del self._polled[_MAX_COMPARED_ARRAYS:]

    def _read(self, name: str, value: Any, read: Callable[[], Any], is_first: bool = False) -> _Numbers:
        if getattr(value, "nbytes", 0) > _MAX_BYTES:  # Reading it makes the host wait, so a steady step does not.
            read = partial(digest, value, whole=is_first and self._first.may_read(value.nbytes))
            return _Numbers(name, value, read, read() if is_first else None, is_large=True)
        state = read()
        if not is_first:
            is_tensor = isinstance(state, torch.Tensor)
            self.sign((bits(state).numpy().tobytes() if state.is_cpu else None) if is_tensor else state)
        return _Numbers(name, value, read, state, is_large=False)

    def sign(self, change: Any) -> None:
        self.signature = zlib.crc32(change if isinstance(change, bytes) else repr(change).encode(), self.signature)

    def mark(self) -> None:
        """Comes after `update`."""
        self._old_holders: dict[int, Holder] = {}
        self._old_numbers: dict[int, _Numbers] = {}
        if self._has_new and self._updates >= self._next_walk:  # This frees the objects that have been replaced.
            self._next_walk = 2 * self._updates
            if self._is_overloaded:
                self._long, self._numbers = {}, {}
            self._walk_all()
        self._long_at_mark = [(each, len(each.live)) for each in self._long.values()] if self._long else []

    def update(self) -> bool:
        """Returns whether anything has changed since the last call."""
        before, self._updates = self.signature, self._updates + 1
        if self._is_overloaded:
            self.sign(os.urandom(4))  # Nothing is known, until the next walk.
            return True
        if self._versioned and (versions := versions_of(self._versioned)) != self._versions:
            changed = list(compress(self._versioned, map(ne, versions, self._versions)))
            for tensor in changed:
                self._read_again(self._numbers[id(tensor)], copies=len(changed) <= _MAX_COPIED_TENSORS)
            self._versions = versions
        for each in self._polled:
            if not (each := self._numbers[id(each.value)]).is_unchanged():
                self._read_again(each)
        if list(map(len, self._containers)) != self._lengths or not all(
            map(is_, chain.from_iterable(self._views), self._items)
        ):
            self._changing += [each for each in self._steady if not is_same(each)]
            self._steady = list(filter(is_same, self._steady))
            self._list_steady()
        has_objects = bool(self._changing) and self._update_holders(self._changing)
        has_objects |= bool(self._new_holders) and self._update_holders(self._new_holders)
        if (bool(self._long) and self._update_long()) or has_objects:
            self._walk_new()
        return self.signature != before

    def _read_again(self, old: _Numbers, copies: bool = True) -> None:
        self._old_numbers.setdefault(id(old.value), old)
        self.sign(old.name)
        if not copies:
            self._numbers[id(old.value)] = _Numbers(old.name, old.value, old.read, None, old.is_large)
            return
        read = old.value.detach().clone if isinstance(old.value, torch.Tensor) else old.read
        self._numbers[id(old.value)] = self._read(old.name, old.value, read)

    def _update_holders(self, holders: list[Holder]) -> bool:
        """Returns whether any has got or lost an object that may hold others."""
        has_objects = False
        for place, old in reversed(list(enumerate(holders))):
            if is_same(old):
                continue
            self._old_holders.setdefault(id(old.live), old)
            grows = isinstance(old.live, list) and 0 < len(old.copy) < len(old.live)
            holders[place : place + 1] = short = self._with_copies([old], _MAX_GROWING_ITEMS if grows else _MAX_ITEMS)
            was, now = set(map(id, _values(old.copy))), list(_values(old.live))
            added = [each for each in now if id(each) not in was]
            self.sign([len(now), *(each for each in (now if len(now) < 64 else added) if isinstance(each, PLAIN))])
            has_objects |= not short or len(now) < len(old.copy) or not all(map(_is_a_result, added))
        return has_objects

    def _update_long(self) -> bool:
        has_objects = False
        for key, each in self._long.items():
            if (length := self._long_lengths[key]) != len(each.live):
                added = each.live[length:] if isinstance(each.live, list) else []
                self._long_lengths[key] = len(each.live)
                self.sign([len(each.live), *(value for value in added if isinstance(value, PLAIN))])
                has_objects |= any(map(_may_hold_values, added))
        return has_objects

    def _walk_new(self) -> None:
        """Finds the objects that the first walk did not know."""
        seen = self._first.seen
        items = [(each.name, value) for each in self._changing for value in _values(each.live)]
        for each in self._long.values():
            last = each.live[-_LAST_ITEMS:] if isinstance(each.live, list) else ()
            items += [(each.name, value) for value in last if _may_hold_values(value)]
        new = [(name, value) for name, value in items if not _is_a_result(value) and id(value) not in seen]
        roots = {f"a new value ({number}) in {name}": value for number, (name, value) in enumerate(new, 1)}
        known, self._new, self._has_new = self._new.seen, Found(roots, seen), True
        self._new_holders = self._with_copies(self._new.holders)
        for each in self._new_holders:
            if id(each.live) not in known:
                self.sign([value for value in _values(each.copy) if isinstance(value, PLAIN)])
        self._forget_unreachable()
        self._list_numbers()
        self._is_overloaded = len(self._new.seen.maps[0]) > _MAX_NEW_OBJECTS

    def restore(self, after_hook: bool) -> None:
        """Goes back to the mark, or raises `CannotUndo`. Afterwards this object is of no use.

        `after_hook` says that any item of a long container may have been changed, and not only the last ones.
        """
        if self._is_overloaded:
            raise CannotUndo(f"the steps add too many objects to the {' or '.join(self._roots)} to follow them")
        self.update()
        for holder in filterfalse(is_same, self._far):
            raise CannotUndo(f"{holder.name} has changed")
        for key, each in self._numbers.items():
            if key not in self._old_numbers and not each.is_unchanged():  # through `.data`, at an unknown time
                raise CannotUndo(f"{each.name} has changed")
        for holder, length in self._long_at_mark:
            live, copy = holder.live, holder.copy
            if isinstance(live, list):
                del live[length:]
            has_changed = len(live) != length or not all(map(is_, _values(live), _values(copy)))
            if has_changed or (after_hook and any(map(self._is_unknown, _values(live)))):
                raise CannotUndo(f"{holder.name} may have changed, and is too long to copy in each step")
        for each in self._old_numbers.values():
            each.put_back()
        for holder in self._old_holders.values():
            holder.fill(holder.copy)

    def _is_unknown(self, value: Any) -> bool:
        return _may_hold_values(value) and id(value) not in self._first.seen and id(value) not in self._new.seen


def _is_a_result(value: Any) -> bool:
    """A plain value, or a tensor that a pass has computed. Those are replaced, and not changed."""
    return isinstance(value, PLAIN) or (isinstance(value, torch.Tensor) and not value.is_leaf)


def _may_hold_values(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_may_hold_values, value))
    return not isinstance(value, (*PLAIN, torch.Tensor))


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container
