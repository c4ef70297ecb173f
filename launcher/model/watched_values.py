"""Noticing that a Python value which a pass can read has changed, for CUDA graphs and for trials of the loss."""

import argparse
import array
import ctypes
import itertools
import sys
import threading
import types
from bisect import bisect_right
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress, islice
from multiprocessing import sharedctypes, synchronize
from operator import attrgetter, is_not, ne
from typing import Any

import numpy as np
import torch

from launcher.model.places import bits, is_dense, is_writable_array
from launcher.model.users_code import attributes_of, is_users_class, is_users_file, is_users_module
from launcher.model.walk import Holder, Walk, are_equal, copy_of, generator_state, position_of
from launcher.torch_private import address_of, gradient_hooks, has_post_accumulate_hooks

# A quick check looks at the length and the first items of a container or an array, and a thorough one at more.
_ITEMS = {"quick": 1 << 10, "thorough": 1 << 17}
_QUICK_ARRAYS = 64
# These only hold values, as the levels of a config do. They do not count as library objects.
_CONTAINERS = (Mapping, Sequence, types.SimpleNamespace, argparse.Namespace)
_C_ARRAYS = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])  # the last: any single C value
_CACHED_FUNCTION = type(cache(len))
_LAYOUT = (address_of, torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset, attrgetter("requires_grad"))


class Values(Walk):
    """Remembers the values that can be reached from `roots`, which has objects by name, and from the user's globals.

    A check runs in every step, so it compares identities, in loops that run in C. Without `all_files`, only those
    globals count that `roots` lead to. That spares a forked worker from touching every module.
    """

    def __init__(self, roots: Mapping[str, Any], all_files: bool = True) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self.tensor_names: list[str] = []
        # These move whenever data are read, so a move counts only during a pass. Each function gives a position.
        self.generators: dict[str, Callable[[], Any]] = {}
        self.iterators: dict[str, Callable[[], Any] | None] = {}  # None if the position cannot be read
        self.caches: dict[str, Any] = {}  # the functions with `functools.cache`. Their results are not looked into.
        self.has_users_functions = False
        # For all that has no `Holder`: its name, the function that reads it, and what that gave.
        self._readers: dict[str, list[tuple[str, Callable[[], Any], Any]]] = {effort: [] for effort in _ITEMS}
        self._arrays = 0
        self._cells: list[tuple[types.CellType, Any]] = []
        self._array_undos: list[Callable[[], None]] = []
        self._modules = sys.modules.copy() if all_files else {}
        self._walk(roots)
        self._walk({name: module for name, module in self._modules.items() if _is_watched(name, module)})
        self._remember_items()
        self._layouts = self._layouts_now()
        self._data = list(map(attrgetter("data"), self.tensors))  # So no other tensor can get one of these addresses.

    def reaches(self, value: Any) -> bool:
        return id(value) in self._seen

    def _remember_items(self) -> None:
        self._holders = [replace(each, copy=copy_of(each.live)) for each in self._holders]
        self._containers = [each.live for each in self._holders]
        self._lengths = list(map(len, self._containers))
        self._filled = list(compress(self._holders, self._lengths))
        views = [_views_of(each) for each in self._filled]
        self._ends = list(itertools.accumulate(sum(map(len, each)) for each in views))
        self._views = list(chain.from_iterable(views))
        self._items = list(chain.from_iterable(self._views))

    def _layouts_now(self) -> list[list[Any]]:
        has_hooks = list(map(bool, map(gradient_hooks, self.tensors)))
        return [*(list(map(read, self.tensors)) for read in _LAYOUT), has_hooks]

    def changed(self, effort: str = "thorough") -> list[str]:
        """The names of the values that differ from the remembered ones."""
        names = self._changed_items() + self._new_modules()
        names += compress(self.tensor_names, self._have_other_layouts())
        return names + [name for name, read, old in self._readers[effort] if not are_equal(old, read())]

    def _have_other_layouts(self) -> list[bool]:
        """For each tensor, or empty if none has."""
        if (layouts := self._layouts_now()) == self._layouts:
            return []
        return list(map(ne, zip(*layouts, strict=True), zip(*self._layouts, strict=True)))

    def _new_modules(self) -> list[str]:
        """The user's modules that have been imported since, and whose globals are therefore not known."""
        if len(self._modules) in (0, len(sys.modules)):
            return []
        now = sys.modules.copy()
        new = now.keys() - self._modules.keys()
        names = [f"the imports, by {name}" for name in new if _is_watched(name, now[name])]
        self._modules = self._modules if names else now
        return names

    def _changed_items(self) -> list[str]:
        if list(map(len, self._containers)) != self._lengths:
            if not (names := [name for each in self._holders for name in each.changed()]):
                self._remember_items()  # Only a name such as `__warningregistry__` is new.
            return names
        places = compress(itertools.count(), map(is_not, chain.from_iterable(self._views), self._items))
        holders = dict.fromkeys(bisect_right(self._ends, place) for place in places)
        return [name for number in holders for name in self._filled[number].changed()]

    def restore(self) -> None:
        """Puts back items, attributes, arrays, `.data` and `requires_grad`, as after a pass that was cut off."""
        if self.changed():
            for holder in self._holders:
                if holder.changed():
                    holder.fill(holder.copy)
            for cell, contents in self._cells:
                if _cell_contents(cell) is not contents:
                    cell.cell_contents = contents
            for undo in self._array_undos:
                undo()
            old = zip(self.tensors, self._data, self._layouts[len(_LAYOUT) - 1], strict=True)
            for tensor, data, requires_grad in compress(old, self._have_other_layouts()):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in (ChainMap, UserDict, UserList):
            self._add_object(name, value, depth)
        elif not depth:  # A library's own flags and buffers change by themselves.
            self._add_hidden_value(name, value)
        super()._visit(name, value, depth)

    def _add_hidden_value(self, name: str, value: Any) -> None:
        """For the standard library's objects whose value is not among the attributes that are looked at."""
        kind = type(value)
        if issubclass(kind, _C_ARRAYS):
            self._add_array(name, lambda items: bytes(memoryview(value).cast("B")[: 8 * items]))
        elif issubclass(kind, sharedctypes.SynchronizedBase):
            self._pending.append((name, value.get_obj(), 0))
        elif issubclass(kind, threading.Event | synchronize.Event):
            self._add_reader(name, value.is_set)
        elif issubclass(kind, threading.local):
            self._add_container(Holder(name, vars(value), value), 0)
        elif kind is types.MethodWrapperType:  # such as `counter.__next__`
            self._pending.append((name, value.__self__, 0))
        elif kind is _CACHED_FUNCTION:
            self.caches[name] = value
        elif kind is ContextVar:
            self._add_reader(name, read := partial(_context_value, value))
            self._pending.append((name, read(), 0))

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        super()._add_object(name, value, depth - issubclass(type(value), _CONTAINERS))

    def _add_numbers(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            can_write = is_writable_array(value)
            return self._add_array(
                name, lambda items: value.flat[:items].tobytes(), (lambda: value) if can_write else None
            )
        with suppress(RuntimeError):  # A sparse tensor, or one that only wraps others, has no memory of its own.
            for read in _LAYOUT:
                read(value)
            self.tensors.append(value)
            self.tensor_names.append(name)
        if value.is_cpu and is_dense(value):  # A graph has the values that it took from the host in it.
            self._add_array(name, partial(_first_bytes, value), lambda: bits(value).numpy())
        self._pending.append((f"the hooks of {name}", gradient_hooks(value), 0))
        self._add_reader(f"the hooks of {name}", partial(has_post_accumulate_hooks, value), "thorough")
        if not attributes_of(value):  # It may get some.
            self._add_container(Holder(name, attributes_of(value), value), 0)

    def _add_generator(self, name: str, generator: Any) -> None:
        self.generators[name] = partial(generator_state, generator)

    def _add_iterator(self, name: str, iterator: Any) -> None:
        self.iterators[name] = position_of(iterator)

    def _add_script_module(self, name: str, module: Any) -> None:
        self._add_reader(f"{name}.training", lambda: module.training)
        super()._add_script_module(name, module)

    def _add_container(self, holder: Holder, depth: int) -> None:
        if _is_lazy(holder.live):
            return
        if holder.owner is not None or len(holder.live) <= _ITEMS["quick"]:
            return super()._add_container(holder, depth)
        # That is data, and its items are not looked into.
        items = holder.live.values() if isinstance(holder.live, dict) else holder.live
        for effort, most in _ITEMS.items():
            self._add_reader(holder.name, partial(_differs_from, list(islice(items, most)), items), effort)

    def _add_array(self, name: str, read: Callable[[int], bytes], as_array: Callable[[], Any] | None = None) -> None:
        """`read` gives the bytes of so many first items. Through `as_array`, they can be put back."""
        self._arrays += 1
        for effort, most in _ITEMS.items():
            if effort == "thorough" or self._arrays <= _QUICK_ARRAYS:
                self._add_reader(name, partial(read, most), effort)
        if as_array:
            self._array_undos.append(partial(_put_back, as_array, *self._readers["thorough"][-1][1:]))

    def _add_reader(self, name: str, read: Callable[[], Any], *efforts: str) -> None:
        for effort in efforts or _ITEMS:
            self._readers[effort].append((name, read, read()))

    def _add_code(self, name: str, value: Any) -> None:
        if type(value) is types.FunctionType:
            self._add_function(name, value)
        elif issubclass(type(value), type):
            for base in filter(is_users_class, value.__mro__):
                if base is value:
                    self._add_container(Holder(base.__name__, vars(base), base), 0)
                self._pending.append((base.__name__, base, 0))
        elif is_users_module(value):
            self._add_globals(vars(value))

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._seen:
            self._add_container(Holder(namespace.get("__name__", "the script"), namespace, namespace), 0)

    def _add_function(self, name: str, function: types.FunctionType) -> None:
        self._pending.append((name, vars(function).get("__wrapped__"), 0))
        if not is_users_file(function.__globals__.get("__file__") or function.__code__.co_filename):
            return
        name, self.has_users_functions = function.__qualname__, True
        self._add_globals(function.__globals__)
        self._add_container(Holder(name, vars(function), function), 0)
        self._pending.append((f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__), 0))
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":
                self._add_reader(variable, partial(_cell_contents, cell))
                self._cells.append((cell, _cell_contents(cell)))
                self._pending.append((variable, _cell_contents(cell), 0))


def _is_watched(name: str, module: Any) -> bool:
    """torch.compile loads a module for each kernel, from a cache outside the libraries' folders."""
    return is_users_module(module) and not name.startswith("torch.")


def _is_lazy(container: Any) -> bool:
    """A dict that computes its items. Those of Transformers' `MODEL_MAPPING` would import every model."""
    kind = type(container)
    return issubclass(kind, dict) and isinstance(kind.items, types.FunctionType) and not dict.__len__(container)


def _views_of(holder: Holder) -> list[Collection[Any]]:
    """What gives the container's present keys and items, whenever it is iterated."""
    live = holder.live
    return [live.keys(), live.values()] if isinstance(live, Mapping) else [live]


def _differs_from(first_items: list[Any], items: Collection[Any]) -> tuple[int, bool]:
    return len(items), any(map(is_not, items, first_items))


def _first_bytes(tensor: torch.Tensor, items: int) -> bytes:
    # Flattening a whole dataset would copy it, unless it is contiguous.
    rows = tensor.detach()[: items * len(tensor) // tensor.numel() + 1] if tensor.numel() > items else tensor
    return bits(rows).reshape(-1)[:items].clone().numpy().tobytes()


def _put_back(as_array: Callable[[], Any], read: Callable[[], bytes], old: bytes) -> None:
    if (new := read()) != old and len(new) == len(old):
        target = as_array()
        target.flat[: len(old) // target.itemsize] = np.frombuffer(old, target.dtype)


def _context_value(variable: ContextVar[Any]) -> Any:
    with suppress(LookupError):
        return variable.get()


def _cell_contents(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
