"""Resolving `${...}` in a config, with a limit on how much work that may take."""

import re
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.compose.layers import Tree, merge
from launcher.config.schema import Config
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
    if "${" not in str(tree) and "???" not in str(tree):
        return tree
    whole = merge(asdict(Config()), tree)
    # This checks the syntax, so that an error quotes the user's own text.
    OmegaConf.create(whole)
    OmegaConf.register_new_resolver(_COUNTER, _count, replace=True)
    _work.set(work := _Work())
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(_counted(whole)), resolve=True, throw_on_missing=True)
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

    return pick(tree, resolved)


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
