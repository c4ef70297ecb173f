"""Looking into the user's datasets and examples, whose types the launcher does not know."""

import functools
import itertools
import logging
import random
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

# Limits that keep the search short in a dataset that holds millions of objects.
_MAX_OBJECTS, _MAX_ITEMS = 5000, 64
_NOT_SEARCHED = (type, types.ModuleType, logging.Logger, torch.Tensor, np.ndarray, str, bytes, int, float)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)

# Limits that keep a fingerprint cheap for large examples.
_MAX_ELEMENTS = 1024


def held_objects(root: Any) -> Iterator[tuple[str, Any]]:
    """`root` and what it holds, nearest first, each with its path, such as `.transform.steps[0]`."""
    queue, seen = deque([("", root)]), {id(root): root}
    while queue:
        path, value = queue.popleft()
        yield path, value
        for step, part in _parts(value):
            if len(seen) < _MAX_OBJECTS and id(part) not in seen and not issubclass(type(part), _NOT_SEARCHED):
                seen[id(part)] = part
                queue.append((path + step, part))


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    parts = [(f".{name}", part) for name, part in _attributes(value).items()]
    # The base class's methods are used, because a subclass may load its items when it is iterated.
    if issubclass(kind, dict):
        parts += [(f"[{key!r}]", part) for key, part in itertools.islice(dict.items(value), _MAX_ITEMS)]
    elif issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        parts += [(f"[{index}]", part) for index, part in enumerate(itertools.islice(items, _MAX_ITEMS))]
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


def find_generator(dataset: Any) -> str | None:
    """The path to a random number generator that `dataset` holds, other than those that the launcher seeds."""
    seeded: Any = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
    for path, value in held_objects(dataset):
        if issubclass(type(value), _GENERATORS) and not any(value is each for each in seeded):
            return path
    return None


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
