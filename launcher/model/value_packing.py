"""A Python value as lists, tensors and plain values, which a checkpoint can hold without pickle, and back."""

import enum
import inspect
import os
import re
import sys
import types
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.data.seeding import GENERATORS, set_state, state_of
from launcher.model.activation_checkpointing import CheckpointedForward
from launcher.model.places import is_dense
from launcher.model.users_code import attributes_of, is_users_class, is_users_file
from launcher.model.walk import Slots
from launcher.precision.modules import CastForward
from launcher.redaction import hide, is_secret_key, redact
from launcher.structure import is_dtensor

# The work of packing one value is limited. Numbers in a list cost next to nothing, and a tensor much.
_MAX_COST, _COST_OF_TENSOR = 100_000, 10
TOO_LARGE, ITERATOR = "it is too large", "it is an iterator"
_MIN_SECRET_LENGTH = 8
_NUMBERS: dict[type, Any] = {float: np.float64, int: np.int64}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = _SEQUENCES | _MAPPINGS | {kind.__name__: kind for kind in (int, float, str, bool, deque)}
# Objects of these libraries are values, such as a model's config. Those of others may be clients, with secrets.
_OF_VALUES = ("torch.distributions.", "transformers.", "peft.", "sklearn.", "argparse.")


class CannotSave(Exception):
    """The message completes the sentence "It is not saved, because ..."."""


class Packer:
    """Packs the values of one save. The objects in `names`, by their `id`, exist after a resume too, and are named."""

    def __init__(self, names: Mapping[int, str], classes: Mapping[str, type], max_bytes: int) -> None:
        self._names: ChainMap[int, str] = ChainMap({}, names)  # type: ignore[arg-type]
        self._classes, self._max_bytes, self._bytes, self._cost, self._label = classes, max_bytes, 0, 0, ""
        self.with_generators: list[str] = []  # labels
        self._open: set[int] = set()  # the values that are being packed
        self._alive: list[Any] = []  # so that no `id` is used twice
        texts = {name: text for name, text in os.environ.items() if len(text) >= _MIN_SECRET_LENGTH}
        self._secrets = [text for name, text in texts.items() if is_secret_key(name)]
        self._environment = {text for text in texts.values() if re.search(r"\d", text) and not os.path.exists(text)}

    def pack(self, label: str, key: Any, value: Any) -> list[Any]:
        """The value, and the key under which it is kept. It is all or nothing."""
        self._cost, self._label, before = 0, label, self._bytes
        self._names = self._names.new_child()
        self._open.clear()
        try:
            self._require_no_secret("", label)
            return [self._pack(key), self._pack(value, key)]
        except (CannotSave, RecursionError) as error:
            self._bytes = before
            self._names.maps[0].clear()
            raise error if isinstance(error, CannotSave) else CannotSave("it contains itself") from None
        finally:
            new, self._names = self._names.maps[0], self._names.parents
            self._names.update(new)

    def _spend(self, cost: int, size: int = 0) -> None:
        self._cost, self._bytes = self._cost + cost, self._bytes + size
        if self._cost > _MAX_COST or (size and self._bytes > self._max_bytes):
            raise CannotSave(TOO_LARGE)

    def _require_no_secret(self, key: Any, text: str) -> None:
        is_known = text in self._environment or any(secret in text for secret in self._secrets)
        if is_known or redact(text) != text or hide(key if isinstance(key, str) else "", text) != text:
            raise CannotSave("it may hold a secret")

    def _pack(self, value: Any, key: Any = "") -> Any:
        kind = type(value)
        self._spend(1)
        if kind is int and value in self._names:
            return ["id", self._names[value]]
        if value is None or kind in (bool, int, float, torch.dtype):
            return value
        if isinstance(value, enum.Enum):
            return ["enum", self._class_name(kind), self._pack(value.value)]
        if isinstance(value, str | bytes | Path):
            text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
            self._spend(len(text) // 16, len(text))
            self._require_no_secret(key, text)
            return value
        if id(value) in self._names:
            return ["same", self._names[id(value)]]
        if isinstance(value, types.MethodType):
            return self._method(value)
        if isinstance(value, tuple | np.generic):
            return self._pack_new(value, key)
        if id(value) in self._open:
            raise CannotSave("it contains itself")
        self._alive.append(value)
        name = f"{self._label}#{len(self._alive)}"
        if kind.__new__ is object.__new__:  # It is made before its attributes, so those may refer to it.
            self._names[id(value)] = name
        self._open.add(id(value))
        packed = self._pack_new(value, key)
        self._open.remove(id(value))
        self._names[id(value)] = name
        return ["first", name, packed]

    def _method(self, method: types.MethodType) -> Any:
        kind = type(method.__self__)
        names = (getattr(method, "__name__", ""), "forward") if _has_methods(kind) else ()
        if name := next((each for each in names if inspect.getattr_static(kind, each, None) is method.__func__), None):
            return ["method", self._pack(method.__self__), name]
        raise CannotSave("it has a method, and checkpoints do not use pickle")

    def _pack_new(self, value: Any, key: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcM":
            self._spend(_COST_OF_TENSOR if value.ndim else 2, value.nbytes)
            return value
        if is_dense(value) or is_dtensor(value) or (kind is torch.Tensor and value.is_sparse):
            self._spend(_COST_OF_TENSOR, value.numel() * value.element_size())
            return ["tensor", value, isinstance(value, torch.nn.Parameter), value.is_leaf and value.requires_grad]
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._items(value, key)]
        if kind is deque:
            return ["deque", self._items(value, key), value.maxlen]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *self._entries(value)]
        if kind is defaultdict:
            return ["defaultdict", *self._entries(value), self._factory(value.default_factory)]
        if kind in GENERATORS:
            self.with_generators.append(self._label)
            is_numpy = isinstance(value, np.random.Generator)
            detail = type(value.bit_generator).__name__ if is_numpy else getattr(value, "device", None)
            return ["generator", GENERATORS.index(kind), self._pack(detail), self._pack(state_of(value))]
        if isinstance(value, Iterator) and not is_users_class(kind):
            raise CannotSave(ITERATOR)
        if kind is torch.device:
            return ["device", value.type]
        if kind is torch.Size:
            return ["size", *value]
        if isinstance(value, tuple):
            return ["namedtuple", self._class_name(kind), self._items(value, key)]
        name = self._class_name(kind)
        return [
            "object",
            name,
            self._pack(dict(attributes_of(value))),
            self._pack(dict(Slots(value)) if is_users_class(kind) else {}),
        ]

    def _factory(self, factory: Any) -> Any:
        """What makes a defaultdict's items. Of the user's class or lambda, only the place in the code is saved."""
        if factory in _FACTORIES.values():
            return factory.__name__
        if isinstance(factory, type) and is_users_class(factory):
            return ["class", self._class_name(factory)]
        if isinstance(factory, types.FunctionType):
            name = f"{factory.__module__}:{factory.__qualname__.partition('.<locals>')[0]}"
            if factory.__code__ in (codes := _factories_in(name)):
                cells = [self._pack(cell.cell_contents) for cell in factory.__closure__ or ()]
                return ["function", name, codes.index(factory.__code__), cells]
        return self._pack(factory)

    def _items(self, items: Any, key: Any = "") -> Any:
        first: Any = next(iter(items), None)
        kind = type(first)
        if len(items) > 16 and kind in _NUMBERS and first not in self._names and set(map(type, items)) == {kind}:
            self._spend(len(items) // 16, 8 * len(items))
            if kind is float or max(map(abs, items)) < 1 << 63:
                return np.fromiter(items, _NUMBERS[kind], len(items))
        if len(items) > _MAX_COST:
            raise CannotSave(TOO_LARGE)
        return [self._pack(item, key) for item in items]

    def _entries(self, mapping: Any) -> list[Any]:
        keys = self._items(mapping.keys())
        for key, item in mapping.items() if isinstance(keys, list) else ():
            if isinstance(item, str):
                self._require_no_secret(key, item)
        return [keys, self._items(mapping.values())]

    def _class_name(self, kind: type) -> str:
        if _find_class(name := name_of_class(kind), self._classes) is not kind:
            raise CannotSave(f"it has a {kind.__name__}, and checkpoints do not use pickle")
        return name


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _has_methods(kind: type) -> bool:
    """Whether a checkpoint may name the methods of such an object."""
    return issubclass(kind, torch.nn.Module) or is_users_class(kind)


def _loaded(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(lambda at, part: getattr(at, part, None), path.split("."), sys.modules.get(module))


def _factories_in(name: str) -> list[types.CodeType]:
    """The code that takes no arguments, of a function of the user's and of those inside it."""
    code = getattr(inspect.unwrap(_loaded(name)), "__code__", None)
    codes = [code] if code and is_users_file(code.co_filename) else []
    for each in codes:  # It grows.
        codes += filter(inspect.iscode, each.co_consts)
    return [each for each in codes if not each.co_argcount]


def _find_class(name: str, classes: Mapping[str, type]) -> Any:
    """Only a class that is loaded, and whose objects are no more than their attributes. Otherwise None."""
    kind = classes.get(name) or _loaded(name)
    if not isinstance(kind, type):
        return None
    if (
        issubclass(kind, enum.Enum)
        or kind is types.SimpleNamespace
        or (issubclass(kind, tuple) and hasattr(kind, "_make"))
    ):
        return kind
    is_simple = (
        is_users_class(kind)
        or issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
        or name.startswith("launcher.api.step")
        or kind in (CastForward, CheckpointedForward)  # in a copy of the model
        or (f"{kind.__module__}.".startswith(_OF_VALUES) and not hasattr(kind, "__del__"))
    )
    return kind if is_simple and kind.__new__ is object.__new__ else None


def unpack(packed: Any, objects: dict[str, Any], classes: Mapping[str, type], device: torch.device) -> Any:
    """The reverse of `Packer.pack`. `objects` has them by name. Raises `LookupError` for one that is gone."""
    if not isinstance(packed, list):
        return packed

    def one(item: Any) -> Any:
        return unpack(item, objects, classes, device)

    def many(items: Any) -> list[Any]:
        return items.tolist() if isinstance(items, np.ndarray) else list(map(one, items))

    def find(name: str) -> Any:
        if (kind := _find_class(name, classes)) is None:
            raise LookupError(name)
        return kind

    match packed:
        case ["same", name]:
            return objects[name]
        case ["id", name]:
            return id(objects[name])
        case ["first", name, ["object", kind, attributes, slots]]:
            made = objects[name] = find(kind).__new__(find(kind))  # No code of the class runs.
            attributes_of(made).update(one(attributes))
            Slots(made).update(one(slots))
            return made
        case ["first", name, value]:
            objects[name] = one(value)
            return objects[name]
        case ["tensor", tensor, is_parameter, requires_grad]:
            return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
        case ["deque", items, most]:
            return deque(many(items), most)
        case ["defaultdict", keys, values, factory]:
            entries = list(zip(many(keys), many(values), strict=True))
            return defaultdict(_FACTORIES[factory] if isinstance(factory, str) else one(factory), entries)
        case ["class", name]:
            return find(name)
        case ["function", name, number, cells]:
            namespace, closure = vars(sys.modules[name.partition(":")[0]]), tuple(map(types.CellType, many(cells)))
            return types.FunctionType(_factories_in(name)[number], namespace, closure=closure)
        case ["generator", number, detail, state]:
            generator = _new_generator(GENERATORS[number], one(detail))
            set_state(generator, one(state))
            return generator
        case ["device", kind]:
            return torch.device("cpu") if kind == "cpu" else device
        case ["size", *sizes]:
            return torch.Size(sizes)
        case ["enum", name, value]:
            return find(name)(one(value))
        case ["namedtuple", name, items]:
            return tuple.__new__(find(name), many(items))
        case ["method", owner, name]:
            if not _has_methods(type(owner := one(owner))):
                raise LookupError(name)
            return types.MethodType(inspect.getattr_static(type(owner), name), owner)
        case [tag, keys, values]:
            return _MAPPINGS[tag](dict(zip(many(keys), many(values), strict=True)))
    return _SEQUENCES[packed[0]](many(packed[1]))


def _new_generator(kind: Callable[..., Any], detail: Any) -> Any:
    if kind is np.random.Generator:
        return kind({each.__name__: each for each in np.random.BitGenerator.__subclasses__()}[detail]())
    return kind(detail) if kind is torch.Generator else kind()
