"""Resolving `${...}` in a config, with a limit on how much work that may take."""

import os
import re
import sys
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

from hydra.core.utils import env_override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.schema import Config, show
from launcher.config.secrets import escape
from launcher.config.targets import import_source, locate_target, split_target, targets_in
from launcher.config.tree.layers import Tree, merge
from launcher.errors import refusal

MAX_LOOKUPS, MAX_CHARACTERS = 5_000, 1 << 20

_COUNTER = "amp_launcher.count"
# An interpolation with no other inside it. After an odd number of backslashes, `${` is plain text.
_INNERMOST = re.compile(r"(?<!\\)((?:\\\\)*)(\$\{[^${}]*\})")


@dataclass
class _Work:
    """What the interpolations of one config have cost so far."""

    lookups: int = 0
    characters: int = 0

    @property
    def is_too_much(self) -> bool:
        return self.lookups > MAX_LOOKUPS or self.characters > MAX_CHARACTERS


_work: ContextVar[_Work] = ContextVar("work")


def interpolate(tree: Tree, left_out: Collection[str] = ()) -> Tree:
    """The tree with its interpolations resolved. They can also refer to keys that are left at their defaults.

    The keys `left_out` are resolved only as far as others refer to them, and are not in the result.
    """
    keys = [key for key in tree if key not in left_out]
    if not tree.get("env_set"):
        return _resolve(tree, keys)
    # `${oc.env:...}` sees these variables, as it would in a job that Hydra runs.
    variables = _as_variables(interpolate_key(tree, "env_set"))
    with env_override(variables):
        escaped = {name: escape(text) for name, text in variables.items()}
        return _resolve(tree | {"env_set": escaped}, keys)


def interpolate_key(tree: Tree, key: str) -> Any:
    """The resolved value of one top-level key."""
    return _resolve(tree, [key])[key]


def _import_resolver(name: str, tree: Tree, key: str) -> None:
    """Imports the code that the config names, the recipe first, until it has registered the resolver.

    That code then runs in this process, as it would with Hydra's `main`. No other job imports it here.
    """
    folders = [".", *map(str, tree["python_path"] if isinstance(tree.get("python_path"), list) else ())]
    sys.path += [path for path in map(os.path.abspath, folders) if path not in sys.path]
    failures = []
    for target in dict.fromkeys([*targets_in(tree.get("recipe")), *targets_in(tree)]):
        source = split_target(locate_target(target, folders))[0]
        try:
            import_source(source)
        except (Exception, SystemExit) as error:
            failures.append(f" Importing {source} failed with {type(error).__name__}: {error}")
        if OmegaConf.has_resolver(name):
            return
    why = f"There is no resolver {name}, and importing the config's classes did not register it.{''.join(failures[:1])}"
    raise refusal(key, why, "Correct its name, or call OmegaConf.register_new_resolver in the recipe's module.")


def _as_variables(values: Any) -> dict[str, str]:
    if not isinstance(values, dict):
        raise refusal("env_set", "It holds environment variables by their names.", "Write env_set.NAME=VALUE.")
    for name, value in values.items():
        if isinstance(value, dict | list | None) or not re.fullmatch("[^=\0]+", str(name)) or "\0" in str(value):
            why = "An environment variable has a name without `=` or `.`, and a text or a number as its value."
            raise refusal(f"env_set.{name}", why, f"Correct it, or remove it with ~env_set.{name}.")
    return {str(name): show(value) for name, value in values.items()}


def _resolve(tree: Tree, keys: list[str]) -> Tree:
    asked = {key: tree[key] for key in keys}
    if "${" not in str(asked) and "???" not in str(asked):
        return asked
    whole = merge(asdict(Config()), tree)
    # This checks the syntax, so that an error quotes the user's own text.
    OmegaConf.create(whole)
    OmegaConf.register_new_resolver(_COUNTER, _count, replace=True)
    _work.set(work := _Work())
    try:
        counted = OmegaConf.create(_counted(whole))
        resolved = {
            key: OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(node)
            else node
            for key, node in ((key, counted[key]) for key in keys)
        }
    except OmegaConfBaseException as error:
        if work.is_too_much:
            why = f"The interpolations need more than {MAX_LOOKUPS:,} lookups, or give more than 1 MiB of text."
            raise refusal(str(error.full_key), why, "Use fewer interpolations that refer to other ones.") from None
        if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
            why = f"It is read from the environment variable {unset[1]}, which is not set."
            raise refusal(str(error.full_key), why, f"Run: export {unset[1]}=VALUE") from None
        unknown = re.search(r"Unsupported interpolation type (\S+)", str(error))
        if unknown is None or OmegaConf.has_resolver(unknown[1]):
            raise
        _import_resolver(unknown[1], tree, str(error.full_key))
        return _resolve(tree, keys)

    def pick(given: Any, value: Any, key: str) -> Any:
        if isinstance(given, dict):
            return {name: pick(item, value[name], f"{key}.{name}".lstrip(".")) for name, item in given.items()}
        return _as_plain(value, key) if "${" in str(given) else value

    return pick(asked, resolved, "")


def _as_plain(value: Any, key: str) -> Any:
    """A resolver's result as a value that config.yaml can hold."""
    if isinstance(value, dict):
        return {name: _as_plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item, key) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str | bytes | Enum):
        return value
    why = f"Its resolver gives a value of type {type(value).__name__}, which a saved config cannot hold."
    raise refusal(key, why, "Build the object with a _target_, such as {_target_: hydra.utils.get_object, path: NAME}.")


def _counted(value: Any) -> Any:
    """Wraps interpolations in `_count`. OmegaConf has no limit, and 30 keys that each double another never finish."""
    if isinstance(value, dict):
        return {key: _counted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_counted(item) for item in value]
    return _INNERMOST.sub(rf"\1${{{_COUNTER}:\2}}", value) if isinstance(value, str) else value


def _count(value: Any) -> Any:
    work = _work.get()
    work.lookups += 1
    work.characters += len(str(value))
    if work.is_too_much:
        raise OverflowError
    return value
