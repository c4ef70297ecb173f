"""Building the `_target_`s inside the arguments of a recipe or a callback, as Hydra's `instantiate` does."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace, UnionType
from typing import Any

from launcher.config.classes import load_class
from launcher.config.secrets import escape
from launcher.config.targets import arguments_of, has_target, locate_target, targets_in
from launcher.errors import Refusal, refusal


def build_arguments(key: str, function: Any, spec: dict[str, Any], folders: Sequence[str]) -> dict[str, Any]:
    """The arguments that `spec`, the config's section `key`, gives to `function`. `folders` is `python_path`.

    A nested `_target_` is built if the section has `_recursive_: true`, or if the argument's annotation rules out a
    dict. Otherwise the function gets the dict, and can build it itself.
    """
    arguments, recursive = arguments_of(spec), spec.get("_recursive_")
    if not isinstance(recursive, bool | None):
        raise refusal(f"{key}._recursive_={recursive}", "It takes true or false.", "Give it true or false.")

    def build(place: str, value: Any, annotation: Any) -> Any:
        if has_target(value):
            if not (recursive or _rules_out_dict(annotation)):
                return value
            return _instantiate(place, {"_convert_": spec.get("_convert_", "none")} | value, folders)
        if isinstance(value, dict):
            return {name: build(f"{place}.{name}", item, _item_type(annotation)) for name, item in value.items()}
        if isinstance(value, list):
            return [build(f"{place}[{index}]", item, _item_type(annotation)) for index, item in enumerate(value)]
        return value

    for name, value in arguments.items():
        if recursive is not False and any(targets_in(value)):
            annotation = Any if recursive else _annotation(key, function, name)
            arguments[name] = build(f"{key}.{name}", value, annotation)
    return arguments


def _instantiate(key: str, node: dict[str, Any], folders: Sequence[str]) -> Any:
    # Imported here, so that other jobs' workers do not wait for Hydra.
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(_for_hydra(key, node, folders))
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, Refusal):
            raise cause from None
        inner = str(error).partition("\nfull_key: ")[2].strip()
        why = f"Building {inner or 'it'} failed with {type(cause).__name__}: {cause}"
        raise refusal(f"{key}._target_={node['_target_']}", why, "Correct that name or its arguments.") from None


def _for_hydra(key: str, value: Any, folders: Sequence[str]) -> Any:
    """The value with the targets that Hydra cannot import, such as `file.py:Name`, replaced by what they name."""
    if isinstance(value, list):
        return [_for_hydra(f"{key}[{index}]", item, folders) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        # The text is already resolved, and `instantiate` would resolve a `${` in it twice more.
        return escape(escape(value)) if isinstance(value, str) else value
    node = {name: _for_hydra(f"{key}.{name}", item, folders) for name, item in value.items()}
    if has_target(value) and ":" in str(value["_target_"]):
        node["_target_"] = load_class(f"{key}._target_", locate_target(value["_target_"], folders))
    return node


def _annotation(key: str, function: Any, name: str) -> Any:
    """The type of the argument `name`. A class that takes `**kwargs` also has the arguments of its base classes."""
    for owner in function.__mro__[:-1] if isinstance(function, type) else [function]:
        method: Callable[..., Any] = owner.__init__ if isinstance(owner, type) else owner  # type: ignore[misc]
        parameter = inspect.signature(method).parameters.get(name)
        if parameter is None:
            continue
        if parameter.annotation is parameter.empty:
            break
        # Only this annotation is evaluated, since another one may name something that is not imported.
        holder = SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            return typing.get_type_hints(holder, getattr(inspect.unwrap(method), "__globals__", {}))[name]
        except Exception as error:
            note = f"{key}.{name} stays a dict, because its annotation cannot be read: {error}."
            print(f"{note} Set {key}._recursive_ to true to build it, or to false to hide this note.", file=sys.stderr)
            break
    return Any


def _alternatives(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    return [each for each in (typing.get_args(annotation) if is_union else [annotation]) if each is not type(None)]


def _rules_out_dict(annotation: Any) -> bool:
    """A function that asks for any mapping, such as a `DictConfig`, wants the settings and not the object."""
    kinds = [typing.get_origin(each) or each for each in _alternatives(annotation)]
    if not kinds or any(kind is Any or not isinstance(kind, type) or issubclass(kind, Mapping) for kind in kinds):
        return False
    try:
        return not issubclass(dict, tuple(kinds))
    except TypeError:
        return True  # A protocol, which `issubclass` does not take.


def _item_type(annotation: Any) -> Any:
    """`X` for `list[X]`, `tuple[X, ...]` or `dict[str, X]`."""
    for each in _alternatives(annotation):
        kind, items = typing.get_origin(each), [item for item in typing.get_args(each) if item is not ...]
        if isinstance(kind, type) and issubclass(kind, Iterable) and items:
            return items[-1]
    return Any
