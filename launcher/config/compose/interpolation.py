"""Resolving `${...}` in a config, with a limit on how much work that may take."""

import re
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

from hydra.core.utils import env_override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.compose.layers import Tree, merge
from launcher.config.schema import Config, show
from launcher.config.secrets import escape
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


def interpolate(tree: Tree) -> Tree:
    """The tree with its interpolations resolved. They can also refer to keys that are left at their defaults."""
    if not tree.get("env_set"):
        return _resolve(tree, list(tree))
    # `${oc.env:...}` sees these variables, as it would in a job that Hydra runs.
    variables = _as_variables(interpolate_key(tree, "env_set"))
    with env_override(variables):
        escaped = {name: escape(text) for name, text in variables.items()}
        return _resolve(tree | {"env_set": escaped}, list(tree))


def interpolate_key(tree: Tree, key: str) -> Any:
    """The resolved value of one top-level key."""
    return _resolve(tree, [key])[key]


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
        raise

    def pick(given: Tree, values: Tree) -> Tree:
        return {k: pick(v, values[k]) if isinstance(v, dict) else values[k] for k, v in given.items()}

    return pick(asked, resolved)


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
