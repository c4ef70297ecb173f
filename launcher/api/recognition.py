"""Telling hooks from attributes that only have their names. Recipes that are older than the hooks may have those."""

import dis
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from launcher.api.callback import HOOKS, Callback
from launcher.api.progress import Progress
from launcher.api.recipe import Recipe, own_method

_METHODS = (FunctionType, staticmethod, classmethod)


def hooks_of(callback: Callback) -> dict[str, Callable[..., Any]]:
    """The hooks that the callback overrides, by name."""
    return {name: method for name, method in _overriding(callback).items() if _fits(callback, name, method)}


def methods_with_other_arguments(callback: Callback) -> list[str]:
    """The names of the methods that would be hooks if they took a hook's arguments."""
    return [name for name, method in _overriding(callback).items() if not _fits(callback, name, method)]


def usage(hook: str) -> str:
    return f"{hook}({', '.join(['self', *_arguments_of(hook)])})"


def _arguments_of(hook: str) -> list[str]:
    return list(inspect.signature(getattr(Callback, hook)).parameters)[1:]


def _overriding(callback: Callback) -> dict[str, Callable[..., Any]]:
    # `getattr_static` does not run a property.
    found = {name: inspect.getattr_static(callback, name) for name in HOOKS if name not in vars(callback)}
    own = (name for name, value in found.items() if value is not getattr(Callback, name))
    return {name: getattr(callback, name) for name in own if isinstance(found[name], _METHODS)}


def _fits(callback: Callback, hook: str, method: Callable[..., Any]) -> bool:
    """In a recipe the arguments' names count too, so `after_step(self, model, loss)` is no hook there."""
    if isinstance(callback, Recipe):
        return own_method(callback, hook, *_arguments_of(hook)) is not None
    try:
        inspect.signature(method).bind(*_arguments_of(hook))
    except TypeError:
        return False
    return True


def has_own_progress(callback: Callback) -> bool:
    """Whether it has an attribute `progress` of its own, or a method that will set one."""
    if any(
        not isinstance(vars(base)["progress"], Progress) for base in type(callback).__mro__ if "progress" in vars(base)
    ):
        return True
    if hasattr(callback, "progress"):
        return not isinstance(callback.progress, Progress)
    functions = (inspect.unwrap(each) for each in _functions_of(type(callback)))
    return any(_sets_progress(each.__code__) for each in functions if inspect.isfunction(each))


def _functions_of(kind: type) -> Iterator[Any]:
    return (value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value))


def _sets_progress(code: CodeType) -> bool:
    """Whether the method has `self.progress = ...`. It may first test whether the attribute exists."""
    if "progress" not in code.co_names or not code.co_argcount:
        return False
    for load, store in pairwise(dis.get_instructions(code)):
        # Since Python 3.13, one instruction may load two variables.
        owner = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
        if store.opname == "STORE_ATTR" and store.argval == "progress" and owner == code.co_varnames[0]:
            return True
    return False
