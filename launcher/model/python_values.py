"""The Python values that a pass can read: finding them, noticing that one has changed, and putting them back.

They are all that can be reached from the recipe, the model and the globals of the user's files. A check runs in every
step, so it compares identities, in loops that run in C.
"""

import enum
import io
import itertools
import pickle
import random
import sys
import types
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from operator import attrgetter, is_not, length_hint, ne
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from launcher.model.places import bits, is_dense
from launcher.runs.sources import is_users_file as _is_outside_libraries
from launcher.torch_private import address_of, gradient_hooks

PLAIN = (type(None), int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic, torch.dtype, torch.device)

# A quick check looks at the length and the first items of a container or an array, and a thorough one at more.
_ITEMS = {"quick": 1 << 10, "thorough": 1 << 17}
_QUICK_ARRAYS = 64
_MAX_LIBRARY_OBJECTS = 3  # in a row, each an attribute of the one before
# Objects of these packages change by themselves, and no result depends on them.
_IGNORED = ("logging", "threading", "queue", "multiprocessing", "concurrent", "tqdm", "rich", "launcher")
_IGNORED_IN_TORCH = ("torch._dynamo", "torch._inductor", "torch.distributed")
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_LAYOUT = (address_of, torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset, attrgetter("requires_grad"))

users_packages = {"launcher.recipes"}  # count as the user's even if they are installed


def is_users_file(path: str) -> bool:
    folders = (f"/{name.replace('.', '/')}{end}" for name in users_packages for end in ("/", ".py"))
    return _is_outside_libraries(path) or any(each in path for each in folders)


def is_users_class(kind: type) -> bool:
    name = kind.__module__
    return name == "__main__" or name not in sys.modules or _is_users_module(sys.modules[name])


def _is_users_module(module: Any) -> bool:
    path = _attributes(module).get("__file__")
    return isinstance(path, str) and path.endswith(".py") and is_users_file(path)


def _attributes(value: Any) -> Any:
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
class _Holder:
    """A container or an object's attributes, with a copy. `label` makes an item's name from its key."""

    label: Callable[[Any], str]
    live: Any
    copy: Any

    def changed(self) -> list[str]:
        old, new = (dict(each if isinstance(each, Mapping) else enumerate(each)) for each in (self.copy, self.live))
        keys = (key for key in old | new if not (key in old and key in new and _are_equal(old[key], new[key])))
        return [self.label(key) for key in keys if not _is_special(key)]

    def restore(self) -> None:
        if not isinstance(self.live, types.MappingProxyType):
            self.live.clear()
            (self.live.extend if isinstance(self.live, list | deque) else self.live.update)(self.copy)


def _is_special(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")


class Values:
    """Remembers the values that can be reached from `roots`, which has objects by their names."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.tensor_names: list[str] = []
        # These move whenever data are read, so a move counts only during a pass. Each function gives a position.
        self.generators: dict[str, Callable[[], Any]] = {}
        self.iterators: dict[str, Callable[[], Any] | None] = {}  # None if the position cannot be read
        self._holders: list[_Holder] = []
        # For all that has no `_Holder`: its name, the function that reads it, and what that gave.
        self._readers: dict[str, list[tuple[str, Callable[[], Any], Any]]] = {effort: [] for effort in _ITEMS}
        self._arrays = 0
        self._seen: dict[int, Any] = {}
        modules = {name: module for name, module in sys.modules.copy().items() if _is_users_module(module)}
        for first in (roots, modules):  # The first name that is found for a value is the one that is shown.
            self._pending = deque((name, value, 0) for name, value in first.items())
            while self._pending:
                self._visit(*self._pending.popleft())
        self._remember_items()
        self._layouts = self._layouts_now()

    def _remember_items(self) -> None:
        self._holders = [_Holder(each.label, each.live, _copy_of(each.live)) for each in self._holders]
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
        names = self._changed_items()
        if (layouts := self._layouts_now()) != self._layouts:
            pairs = (zip(*each, strict=True) for each in (layouts, self._layouts))
            names += compress(self.tensor_names, map(ne, *pairs))
        return names + [name for name, read, old in self._readers[effort] if not _are_equal(old, read())]

    def _changed_items(self) -> list[str]:
        if list(map(len, self._containers)) != self._lengths:
            if not (names := [name for each in self._holders for name in each.changed()]):
                self._remember_items()  # Only a name such as `__warningregistry__` is new.
            return names
        places = compress(itertools.count(), map(is_not, chain.from_iterable(self._views), self._items))
        holders = dict.fromkeys(bisect_right(self._ends, place) for place in places)
        return [name for number in holders for name in self._filled[number].changed()]

    def restore(self) -> None:
        """Puts back the items, the attributes and `requires_grad`, as after a pass that was cut off."""
        if self.changed():
            for holder in self._holders:
                if holder.changed():
                    holder.restore()
            for tensor, requires_grad in zip(self.tensors, self._layouts[len(_LAYOUT) - 1], strict=True):
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)

    # Finding the values. `depth` counts the library objects in a row that have led here.

    def _visit(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, torch.Tensor):
            self._add_tensor(name, value)
        elif issubclass(kind, np.ndarray):
            self._add_array(name, lambda items: value.flat[:items].tobytes())
        elif issubclass(kind, dict | list | deque | set | tuple | frozenset):
            self._add_container(name, value, depth)
        elif issubclass(kind, types.ModuleType):
            if _is_users_module(value):
                self._add_globals(vars(value))
            return
        elif issubclass(kind, type):
            for base in filter(is_users_class, value.__mro__):
                if base is value:
                    self._add_attributes(base.__name__, vars(base), 0)
                self._pending.append((base.__name__, base, 0))
            return
        elif kind is types.FunctionType:
            return self._add_function(name, value)
        elif issubclass(kind, types.MethodType | partial | property | staticmethod | classmethod):
            parts = ("__func__", "__self__", "func", "args", "keywords", "fget")
            self._pending += [(name, getattr(value, part, None), depth) for part in parts]
            return
        elif kind is types.BuiltinMethodType:  # such as `history.append`
            return self._pending.append((name, value.__self__, depth))
        elif issubclass(kind, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            if not isinstance(value, random.SystemRandom):
                self.generators[name] = partial(generator_state, value)
            return
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not _attributes(value):
            self.iterators[name] = _position_of(value)
        if kind.__module__ not in ("builtins", "collections"):
            self._add_object(name, value, depth)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        with suppress(RuntimeError):  # A sparse tensor, or one that only wraps others, has no memory of its own.
            for read in _LAYOUT:
                read(tensor)
            self.tensors.append(tensor)
            self.tensor_names.append(name)
        if tensor.is_cpu and is_dense(tensor):  # A graph has the values that it took from the host in it.
            self._add_array(name, lambda items: bits(tensor).reshape(-1)[:items].clone().numpy().tobytes())
        self._pending.append((f"the hooks of {name}", gradient_hooks(tensor), 0))

    def _add_container(self, name: str, value: Any, depth: int) -> None:
        is_dict = isinstance(value, dict)

        def label(key: Any) -> str:
            return f"{name}[{key!r}]" if is_dict or isinstance(value, list | tuple) else name

        if len(value) > _ITEMS["quick"]:  # That is data, and its items are not looked into.
            items = value.values() if is_dict else value
            for effort, most in _ITEMS.items():
                self._add_reader(name, partial(_differs_from, list(islice(items, most)), items), effort)
            return
        if not isinstance(value, tuple | frozenset):
            self._holders.append(_Holder(label, value, None))
        self._enter(label, dict.items(value) if is_dict else enumerate(value), depth)

    def _add_array(self, name: str, read: Callable[[int], bytes]) -> None:
        self._arrays += 1
        for effort, most in _ITEMS.items():
            if effort == "thorough" or self._arrays <= _QUICK_ARRAYS:
                self._add_reader(name, partial(read, most), effort)

    def _add_reader(self, name: str, read: Callable[[], Any], *efforts: str) -> None:
        for effort in efforts or _ITEMS:
            self._readers[effort].append((name, read, read()))

    def _add_attributes(self, name: str, attributes: Any, depth: int) -> None:
        self._seen[id(attributes)] = attributes
        self._holders.append(holder := _Holder(lambda key: f"{name}.{key}", attributes, None))
        self._enter(holder.label, attributes.items(), depth)

    def _enter(self, label: Callable[[Any], str], items: Any, depth: int) -> None:
        for key, item in list(items):
            if not issubclass(type(item), PLAIN) and not (_is_special(key) and not callable(item)):
                self._pending.append((label(key), item, depth))

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._seen:
            self._add_attributes(namespace.get("__name__", "the script"), namespace, 0)

    def _add_function(self, name: str, function: types.FunctionType) -> None:
        self._pending.append((name, vars(function).get("__wrapped__"), 0))
        if not is_users_file(function.__globals__.get("__file__") or function.__code__.co_filename):
            return
        name = function.__qualname__
        self._add_globals(function.__globals__)
        self._add_attributes(name, vars(function), 0)
        self._pending.append((f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__), 0))
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":
                self._add_variable(variable, partial(_cell_contents, cell), 0)

    def _add_variable(self, name: str, read: Callable[[], Any], depth: int) -> None:
        self._add_reader(name, read)
        self._pending.append((name, read(), depth))

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        kind, attributes = type(value), _attributes(value)
        is_module, is_own = issubclass(kind, torch.nn.Module), is_users_class(kind)
        if not (is_module or is_own):
            package = str(kind.__module__)
            if package.partition(".")[0] in _IGNORED or package.startswith(_IGNORED_IN_TORCH):
                # The launcher's wrappers of `forward` hold what they wrap.
                return self._pending.append((name, attributes.get("inner"), depth))
            if depth >= _MAX_LIBRARY_OBJECTS:
                return
        depth = 0 if is_module or is_own else depth + 1
        self._pending.append((kind.__name__, kind, 0))
        if issubclass(kind, torch.jit.ScriptModule):
            self._add_reader(f"{name}.training", lambda: value.training)
            self._enter(lambda key: f"{name}.{key}", value.state_dict(keep_vars=True).items(), 0)
            return
        for part in _MODULE_PARTS if is_module else ():
            if isinstance(attributes.get(part), dict):
                self._add_attributes(name, attributes[part], 0)
        if attributes or not issubclass(kind, torch.Tensor):
            self._add_attributes(name, attributes, depth)
        for base in kind.__mro__ if is_own else ():
            for slot, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and not _is_special(slot):
                    self._add_variable(f"{name}.{slot}", partial(getattr, value, slot, None), depth)


def _copy_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


def _views_of(holder: _Holder) -> list[Collection[Any]]:
    """What gives the container's present keys and items, whenever it is iterated."""
    live = holder.live
    return [live.keys(), live.values()] if isinstance(live, Mapping) else [live]


def _differs_from(first_items: list[Any], items: Collection[Any]) -> tuple[int, bool]:
    return len(items), any(map(is_not, items, first_items))


def _cell_contents(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


def _position_of(iterator: Any) -> Callable[[], Any] | None:
    if isinstance(iterator, itertools.count):
        return partial(repr, iterator)
    return partial(length_hint, iterator) if hasattr(iterator, "__length_hint__") else None


def generator_state(generator: Any) -> bytes:
    return pickle.dumps(generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator)
