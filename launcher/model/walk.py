"""Finding the Python values that can be reached from some objects."""

import enum
import io
import itertools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from operator import length_hint
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from launcher.data.seeding import GENERATORS
from launcher.model.users_code import attributes_of, is_users_class

PLAIN = (type(None), int, float, complex, str, bytes, range, enum.Enum, PurePath, np.generic, torch.dtype, torch.device)

_MAX_LIBRARY_OBJECTS = 3  # in a row, each an attribute of the one before
# Objects of these packages change by themselves, and no result depends on them.
_IGNORED = ("logging", "threading", "queue", "multiprocessing", "concurrent", "tqdm", "rich", "launcher")
_IGNORED_IN_TORCH = ("torch._dynamo", "torch._inductor", "torch.distributed")
_LOWEST_ID = 1 << 32
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")


def are_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(are_equal, old, new))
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
        return f"{self.name}[{key!r}]" if is_name(key) or isinstance(key, tuple) else f"{self.name}[...]"

    @property
    def has_hooks(self) -> bool:
        """Whether it is one of the dicts in which a module keeps its hooks. Their keys differ between processes."""
        return "._" in self.name and "_hooks" in self.name.rpartition("._")[2]

    def changed_keys(self) -> list[Any]:
        old, new = (dict(each if isinstance(each, Mapping) else enumerate(each)) for each in (self.copy, self.live))
        keys = (key for key in new | old if not (key in old and key in new and are_equal(old[key], new[key])))
        return [key for key in keys if not _is_special(key)]

    def changed(self) -> list[str]:
        return list(map(self.label, self.changed_keys()))

    @property
    def _is_of_class(self) -> bool:
        return isinstance(self.live, types.MappingProxyType)

    def put(self, key: Any, value: Any) -> None:
        if self._is_of_class:
            setattr(self.owner, key, value)
        else:
            self.live[key] = value

    def remove(self, key: Any) -> None:
        if key in self.live:
            delattr(self.owner, key) if self._is_of_class else self.live.pop(key)

    def fill(self, items: Any) -> None:
        if self._is_of_class:
            for key in replace(self, copy=items).changed_keys():
                self.put(key, items[key]) if key in items else self.remove(key)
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


def is_name(key: Any) -> bool:
    """Whether a dict's key is the same in another process. An object is not, and neither is its `id`."""
    return isinstance(key, PLAIN) and not (type(key) is int and key >= _LOWEST_ID)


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


def is_ignored(kind: type) -> bool:
    package = str(kind.__module__)
    return package.partition(".")[0] in _IGNORED or package.startswith(_IGNORED_IN_TORCH)


def copy_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)


def position_of(iterator: Any) -> Callable[[], Any] | None:
    if isinstance(iterator, itertools.count):
        return partial(repr, iterator)
    return partial(length_hint, iterator) if hasattr(iterator, "__length_hint__") else None


def generator_state(generator: Any) -> bytes:
    return pickle.dumps(generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator)
