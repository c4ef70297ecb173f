"""The Python values that can be reached from some objects: finding them, and noticing that one has changed.

`Walk` finds them. `Values` watches all that a pass can read, for CUDA graphs. `changed_values.py` saves and restores.
"""

import argparse
import array
import ctypes
import enum
import io
import itertools
import pickle
import random
import sys
import threading
import types
from bisect import bisect_right
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, compress, islice
from multiprocessing import sharedctypes, synchronize
from operator import attrgetter, is_not, length_hint, ne
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from launcher.data.seeding import GENERATORS
from launcher.model.places import bits, is_dense
from launcher.runs.sources import is_users_file as _is_outside_libraries
from launcher.torch_private import address_of, gradient_hooks, has_post_accumulate_hooks

PLAIN = (type(None), int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic, torch.dtype, torch.device)

# A quick check looks at the length and the first items of a container or an array, and a thorough one at more.
_ITEMS = {"quick": 1 << 10, "thorough": 1 << 17}
_QUICK_ARRAYS = 64
_MAX_LIBRARY_OBJECTS = 3  # in a row, each an attribute of the one before
# Objects of these packages change by themselves, and no result depends on them.
_IGNORED = ("logging", "threading", "queue", "multiprocessing", "concurrent", "tqdm", "rich", "launcher")
_IGNORED_IN_TORCH = ("torch._dynamo", "torch._inductor", "torch.distributed")
# These only hold values, as the levels of a config do. They do not count as library objects.
_CONTAINERS = (Mapping, Sequence, types.SimpleNamespace, argparse.Namespace)
_C_ARRAYS = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])  # the last: any single C value
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_LAYOUT = (address_of, torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset, attrgetter("requires_grad"))

_users_folders = ["/launcher/recipes/"]  # They count as the user's even if they are installed.


def count_as_users(package: str) -> None:
    _users_folders.extend([f"/{package}/", f"/{package}.py"])
    is_users_file.cache_clear()


@cache
def is_users_file(path: str) -> bool:
    return _is_outside_libraries(path) or any(map(path.__contains__, _users_folders))


def is_users_class(kind: type) -> bool:
    name = kind.__module__
    return name == "__main__" or name not in sys.modules or _is_users_module(sys.modules[name])


def _is_users_module(module: Any) -> bool:
    path = attributes_of(module).get("__file__")
    return isinstance(path, str) and path.endswith(".py") and is_users_file(path)


def attributes_of(value: Any) -> Any:
    """Unlike `vars`, it runs no code of a lazy object."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _are_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_are_equal, old, new))
    return isinstance(old, PLAIN) and bool(old == new)


@dataclass(frozen=True)
class Holder:
    """A container, or the attributes of an `owner`, with a copy."""

    name: str
    live: Any
    owner: Any = None
    part: str = ""  # such as `_buffers`, where the owner keeps its attributes in several places
    copy: Any = None

    def label(self, key: Any) -> str:
        """The name of an item."""
        if self.owner is not None:
            return f"{self.name}.{key}"
        if not isinstance(self.live, dict | list | tuple):
            return self.name
        return f"{self.name}[{key!r}]" if isinstance(key, (*PLAIN, tuple)) else f"{self.name}[...]"

    def changed_keys(self) -> list[Any]:
        old, new = (dict(each if isinstance(each, Mapping) else enumerate(each)) for each in (self.copy, self.live))
        keys = (key for key in new | old if not (key in old and key in new and _are_equal(old[key], new[key])))
        return [key for key in keys if not _is_special(key)]

    def changed(self) -> list[str]:
        return list(map(self.label, self.changed_keys()))

    def fill(self, items: Any) -> None:
        if isinstance(self.live, types.MappingProxyType):  # a class's attributes
            for key in replace(self, copy=items).changed_keys():
                setattr(self.owner, key, items[key]) if key in items else delattr(self.owner, key)
        else:
            self.live.clear()
            (self.live.extend if isinstance(self.live, list | deque) else self.live.update)(items)


class Slots(MutableMapping[str, Any]):
    """The attributes that an object has in `__slots__`, as a dict."""

    def __init__(self, owner: Any) -> None:
        members = (each for base in type(owner).__mro__ for each in vars(base).items())
        self._owner = owner
        self._members = {k: v for k, v in members if isinstance(v, types.MemberDescriptorType) and not _is_special(k)}

    def __getitem__(self, key: str) -> Any:
        try:
            return self._members[key].__get__(self._owner)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._members[key].__set__(self._owner, value)

    def __delitem__(self, key: str) -> None:
        self._members[key].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._members if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_special(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")


class Walk:
    """Finds the containers, attributes, tensors, arrays, generators and iterators that some objects hold.

    A subclass says what it keeps of them. `depth` counts the library objects in a row that have led to a value.
    """

    def __init__(self) -> None:
        self._holders: list[Holder] = []
        self._seen: dict[int, Any] = {}

    def _walk(self, roots: Mapping[str, Any]) -> None:
        """The first name that is found for a value is the one that counts."""
        self._pending = deque((name, value, 0) for name, value in roots.items())
        while self._pending:
            name, value, depth = self._pending.popleft()
            if not issubclass(type(value), PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value, depth)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            self._add_numbers(name, value)
        elif issubclass(kind, dict | list | deque | set | tuple | frozenset):
            self._add_container(Holder(name, value), depth)
        elif issubclass(kind, types.ModuleType | type | types.FunctionType):
            return self._add_code(name, value)
        elif issubclass(kind, types.MethodType | partial | property | staticmethod | classmethod):
            parts = ("__func__", "__self__", "func", "args", "keywords", "fget")
            self._pending += [(name, getattr(value, part, None), depth) for part in parts]
            return
        elif kind is types.BuiltinMethodType:  # such as `history.append`
            return self._pending.append((name, value.__self__, depth))
        elif issubclass(kind, GENERATORS):
            return None if isinstance(value, random.SystemRandom) else self._add_generator(name, value)
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not attributes_of(value):
            self._add_iterator(name, value)
        if kind.__module__ not in ("builtins", "collections"):
            self._add_object(name, value, depth)

    def _add_numbers(self, name: str, value: Any) -> None:
        """For a tensor or an array."""

    def _add_generator(self, name: str, generator: Any) -> None: ...

    def _add_iterator(self, name: str, iterator: Any) -> None: ...

    def _add_code(self, name: str, value: Any) -> None:
        """For a module, a class or a function."""

    def _add_script_module(self, name: str, module: Any) -> None:
        self._enter(Holder(name, module.state_dict(keep_vars=True), module), 0)

    def _add_container(self, holder: Holder, depth: int) -> None:
        self._seen[id(holder.live)] = holder.live
        if not isinstance(holder.live, tuple | frozenset):
            self._holders.append(holder)
        self._enter(holder, depth)

    def _items_to_enter(self, holder: Holder) -> Iterable[tuple[Any, Any]]:
        live = holder.live
        return (
            dict.items(live)
            if isinstance(live, dict)
            else live.items()
            if holder.owner is not None
            else enumerate(live)
        )

    def _enter(self, holder: Holder, depth: int) -> None:
        for key, item in list(self._items_to_enter(holder)):
            if not issubclass(type(item), PLAIN) and not (_is_special(key) and not callable(item)):
                self._pending.append((holder.label(key), item, depth))

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        kind, attributes = type(value), attributes_of(value)
        is_module, is_own = issubclass(kind, torch.nn.Module), is_users_class(kind)
        if not (is_module or is_own):
            if is_ignored(kind):
                # The launcher's wrappers of `forward` hold what they wrap.
                return self._pending.append((name, attributes.get("inner"), depth))
            if depth >= _MAX_LIBRARY_OBJECTS:
                return
        depth = 0 if is_module or is_own else depth + 1
        self._pending.append((kind.__name__, kind, 0))
        if issubclass(kind, torch.jit.ScriptModule):
            return self._add_script_module(name, value)
        for part in _MODULE_PARTS if is_module else ():
            if isinstance(attributes.get(part), dict):
                self._add_container(Holder(name, attributes[part], value, part), 0)
        if attributes or not issubclass(kind, torch.Tensor):
            self._add_container(Holder(name, attributes, value), depth)
        if is_own and hasattr(kind, "__slots__"):
            self._add_container(Holder(name, Slots(value), value, "__slots__"), depth)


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
        # For all that has no `Holder`: its name, the function that reads it, and what that gave.
        self._readers: dict[str, list[tuple[str, Callable[[], Any], Any]]] = {effort: [] for effort in _ITEMS}
        self._arrays = 0
        self._cells: list[tuple[types.CellType, Any]] = []
        self._array_undos: list[Callable[[], None]] = []
        self._modules = sys.modules.copy() if all_files else {}
        self._walk(roots)
        self._walk({name: module for name, module in self._modules.items() if _is_users_module(module)})
        self._remember_items()
        self._layouts = self._layouts_now()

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
        if (layouts := self._layouts_now()) != self._layouts:
            pairs = (zip(*each, strict=True) for each in (layouts, self._layouts))
            names += compress(self.tensor_names, map(ne, *pairs))
        return names + [name for name, read, old in self._readers[effort] if not _are_equal(old, read())]

    def _new_modules(self) -> list[str]:
        """The user's modules that have been imported since, and whose globals are therefore not known."""
        if len(self._modules) in (0, len(sys.modules)):
            return []
        now = sys.modules.copy()
        names = [f"the imports, by {name}" for name in now.keys() - self._modules.keys() if _is_users_module(now[name])]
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
        """Puts back the items, the attributes, the arrays and `requires_grad`, as after a pass that was cut off."""
        if self.changed():
            for holder in self._holders:
                if holder.changed():
                    holder.fill(holder.copy)
            for cell, contents in self._cells:
                if _cell_contents(cell) is not contents:
                    cell.cell_contents = contents
            for undo in self._array_undos:
                undo()
            for tensor, requires_grad in zip(self.tensors, self._layouts[len(_LAYOUT) - 1], strict=True):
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
        elif kind is ContextVar:
            self._add_reader(name, read := partial(_context_value, value))
            self._pending.append((name, read(), 0))

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        super()._add_object(name, value, depth - issubclass(type(value), _CONTAINERS))

    def _add_numbers(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            can_write = value.flags.writeable and not value.dtype.hasobject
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
        elif _is_users_module(value):
            self._add_globals(vars(value))

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._seen:
            self._add_container(Holder(namespace.get("__name__", "the script"), namespace, namespace), 0)

    def _add_function(self, name: str, function: types.FunctionType) -> None:
        self._pending.append((name, vars(function).get("__wrapped__"), 0))
        if not is_users_file(function.__globals__.get("__file__") or function.__code__.co_filename):
            return
        name = function.__qualname__
        self._add_globals(function.__globals__)
        self._add_container(Holder(name, vars(function), function), 0)
        self._pending.append((f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__), 0))
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":
                self._add_reader(variable, partial(_cell_contents, cell))
                self._cells.append((cell, _cell_contents(cell)))
                self._pending.append((variable, _cell_contents(cell), 0))


def is_ignored(kind: type) -> bool:
    package = str(kind.__module__)
    return package.partition(".")[0] in _IGNORED or package.startswith(_IGNORED_IN_TORCH)


def copy_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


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


def position_of(iterator: Any) -> Callable[[], Any] | None:
    if isinstance(iterator, itertools.count):
        return partial(repr, iterator)
    return partial(length_hint, iterator) if hasattr(iterator, "__length_hint__") else None


def generator_state(generator: Any) -> bytes:
    return pickle.dumps(generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator)
