"""Looking into the user's datasets and examples, whose types the launcher does not know."""

import functools
import itertools
import logging
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher.data.seeding import GENERATORS
from launcher.runs.sources import is_users_file

# Limits that keep the search short in a dataset that holds millions of objects.
_MAX_OBJECTS, _MAX_ITEMS = 20_000, 64
_NOT_SEARCHED = (logging.Logger, torch.Tensor, np.ndarray, str, bytes, int, float, types.NoneType)
_METHODS = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property)
_CPU = torch.device("cpu")

# Limits that keep a fingerprint cheap for large examples.
_MAX_ELEMENTS = 1024


Parts = list[tuple[str, Any]]


def held_objects(root: Any, more_parts: Callable[[Any], Parts] = lambda value: []) -> Iterator[tuple[str, Any]]:
    """`root` and what it holds, nearest first, each with its path, such as `.transform.steps[0]`."""
    queue, seen = deque([("", root)]), {id(root): root}
    while queue:
        path, value = queue.popleft()
        yield path, value
        for step, part in _parts(value) + more_parts(value):
            if len(seen) < _MAX_OBJECTS and id(part) not in seen and not issubclass(type(part), _NOT_SEARCHED):
                seen[id(part)] = part
                queue.append((path + step, part))


def _parts(value: Any) -> Parts:
    kind = type(value)
    if issubclass(kind, type | types.ModuleType):
        return []
    parts = [(f".{name}", part) for name, part in _attributes(value).items()]
    # The base class's methods are used, because a subclass may load its items when it is iterated.
    if issubclass(kind, dict):
        parts += [(f"[{key!r}]", part) for key, part in itertools.islice(dict.items(value), _MAX_ITEMS)]
    elif issubclass(kind, list | tuple):
        base = list if issubclass(kind, list) else tuple
        is_of_datasets = base.__len__(value) and issubclass(type(base.__getitem__(value, 0)), Dataset)
        items = itertools.islice(base.__iter__(value), _MAX_OBJECTS if is_of_datasets else _MAX_ITEMS)
        parts += [(f"[{index}]", part) for index, part in enumerate(items)]
    elif kind is functools.partial:
        parts += [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif kind is types.MethodType:
        parts.append((".__self__", value.__self__))
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                parts.append((f".{name}", cell.cell_contents))
    return parts


def _attributes(value: Any) -> dict[str, Any]:
    """Like `vars`, but it runs none of the object's own code, and an object without attributes gives none."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The random generators on the CPU that `roots` hold, or that their code in the user's files names, by path.

    The global ones of torch, NumPy and `random` are left out.
    """
    seeded: Any = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
    return {
        path: value
        for path, value in held_objects(dict(roots), _parts_of_code)
        if issubclass(type(value), GENERATORS) and not any(value is each for each in seeded)
        if not isinstance(value, random.SystemRandom) and getattr(value, "device", _CPU) == _CPU
    }


def _parts_of_code(value: Any) -> Parts:
    """An object's class, the attributes of the user's classes, and the globals that the user's functions name."""
    kind = type(value)
    if kind is types.FunctionType and is_users_file(value.__code__.co_filename):
        names = list(dict.fromkeys(_names_in(value.__code__)))
        spaces = [value.__globals__]
        for space in spaces:  # It grows, for `helpers.generator`.
            modules = (space[name] for name in names if issubclass(type(space.get(name)), types.ModuleType))
            spaces += [vars(each) for each in modules if _is_users(each) and all(vars(each) is not s for s in spaces)]
        named = [(f".{name}", space[name]) for space in spaces for name in names if name in space]
        return [*named, (".__defaults__", (value.__defaults__, value.__kwdefaults__))]
    if issubclass(kind, type):
        bases = (base for base in value.__mro__ if _is_users(sys.modules.get(base.__module__)))
        return [(f".{name}", part) for base in bases for name, part in vars(base).items()]
    # A method may be kept without its object, as in `self.draw = generator.normal`.
    links = ("__self__", "__func__", "fget") if issubclass(kind, _METHODS) else ()
    slots = getattr(kind, "__slots__", ()) if _is_users(sys.modules.get(kind.__module__)) else ()
    return [("", kind), *((f".{name}", getattr(value, name, None)) for name in (*links, *slots))]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


@functools.cache
def _is_users(module: Any) -> bool:
    """A class from a script or a notebook arrives in a worker without its module."""
    known = _attributes(module)
    return module is None or known.get("__name__") == "__main__" or is_users_file(known.get("__file__") or "<frozen>")


def fingerprint(value: Any, start: int = 0, max_depth: int = 8) -> int:
    """A 32-bit checksum of a sample of `value`, continued from `start`. It is the same in every process."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return start
        flat = value.detach().reshape(-1)
        return zlib.crc32(tensor_bytes(flat[:: len(flat) // _MAX_ELEMENTS + 1]), start)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:: value.size // _MAX_ELEMENTS + 1].tobytes(), start)
    if isinstance(value, str | bytes):
        sample = value[:: len(value) // _MAX_ELEMENTS + 1]
        return zlib.crc32(sample if isinstance(sample, bytes) else sample.encode(errors="replace"), start)
    if value is None or isinstance(value, int | float):
        return zlib.crc32(repr(value).encode(), start)
    if max_depth == 0:
        return start
    if isinstance(value, list | tuple):
        parts: Any = value[:: len(value) // _MAX_ITEMS + 1]
    elif isinstance(value, Mapping):
        # The order of the keys may come from a set, which differs between processes.
        parts = [value[key] for key in sorted(itertools.islice(value, _MAX_ELEMENTS), key=str)]
    elif hasattr(type(value), "__array_interface__"):  # such as a PIL image
        parts = [np.asarray(value)]
    else:
        parts = [{name: part for name, part in _attributes(value).items() if not str(name).startswith("_")}]
    for part in parts:
        start = fingerprint(part, start, max_depth - 1)
    return start


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().to_dense().cpu().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
