"""Which lost changes are plainly training state. A writer, a client, a cache or a secret is not."""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod

from launcher.model.users_code import is_users_file
from launcher.model.walk import Holder
from launcher.torch_private import gradient_hooks, version_of


def is_iterator_of_data(value: Any) -> bool:
    """A database's cursor is an iterator too."""
    return isinstance(value, Iterator) and type(value).__module__.startswith(("builtins", "itertools", "torch."))


def is_large_state(value: Any, old: Any) -> bool:
    """For an attribute's new value. A tensor that was made once and then never changed may be a cache."""
    if not isinstance(value, torch.Tensor | np.ndarray):
        return isinstance(value, torch.nn.Module)
    if isinstance(value, np.ndarray):
        return isinstance(old, np.ndarray)
    return value.is_leaf and (torch.is_tensor(old) or (not value.is_inference() and version_of(value) > 0))


def is_copy_of(value: Any, known: Iterable[Any]) -> bool:
    """Whether it is a module with weights like those among `known`, as a teacher or an average has them."""
    if not issubclass(type(value), torch.nn.Module) or not (shapes := _shapes_of_weights(value.parameters())):
        return False
    return shapes <= _shapes_of_weights(known)


def _shapes_of_weights(values: Iterable[Any]) -> set[torch.Size]:
    return {each.shape for each in values if isinstance(each, torch.nn.Parameter) and not is_lazy(each)}


def functions_in(holder: Holder, entries: Any, key: Any) -> list[str]:
    """The names of the user's and torch's functions under `key` of `entries`, or of all if it is None."""
    if key is None:
        return [name for each in entries.values() if (name := _name_of(each))]
    value = entries.get(key, getattr(type(holder.owner), str(key), None))
    return [name] if (name := _name_of(value)) else []


def hooks_of(tensor: torch.Tensor) -> list[str]:
    """The names of the user's functions that `register_hook` has put on it."""
    return [name for each in (gradient_hooks(tensor) or {}).values() if (name := _name_of(each))]


def _name_of(function: Any) -> str | None:
    while isinstance(function, partial):
        function = function.func
    if not callable(function):
        return None
    if isinstance(function, BasePruningMethod):  # Each round replaces this hook, and all of them only apply the mask.
        return BasePruningMethod.__name__
    named = function if inspect.isroutine(function) else type(function)
    code = getattr(function if named is function else named.__call__, "__code__", None)
    package = f"{getattr(named, '__module__', '')}."
    is_torchs = package == "torch." or package.startswith(("torch.nn.", "torch._C.", "torch.ao."))
    return named.__qualname__ if is_torchs or (code and is_users_file(code.co_filename)) else None


def has_tensor(packed: Any) -> bool:
    """Single numbers do not count, since a list of them is mostly a log."""
    return any(map(has_tensor, packed)) if isinstance(packed, list) else torch.is_tensor(packed) and packed.ndim > 0
