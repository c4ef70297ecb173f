"""Which keys the `${...}` in a config refer to, read from their text."""

import re
from collections.abc import Iterator
from typing import Any

# A key as the names of its parts. A list's items are named by their index.
Key = tuple[str, ...]

_START = r"(?<!\\)(?:\\\\)*\$\{\s*"
# A key, also as the first argument of OmegaConf's resolvers that take one. Another `${` may give the rest of it.
_KEY = re.compile(
    rf"{_START}(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?(\.*)([\w.\[\]-]*)(?=(\$\{{)|\s*[}},'\"])"
)
_ALIAS = re.compile(r"\$\{\s*(\w[\w.-]*)\s*\}")


def leaves(node: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a section. A list and an empty section count as one value."""
    if isinstance(node, dict) and (node or not key):
        for name, item in node.items():
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, node


def referred_keys(value: Any, key: Key = ()) -> Iterator[Key]:
    """The keys that are read for `value`, which is at `key`. For `${a.${b}}` they are all of `a`, and `b`."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from referred_keys(item, (*key, str(name)))
    elif isinstance(value, str):
        for dots, text, is_cut in _KEY.findall(value):
            names = re.findall(r"[\w-]+", re.sub(r"[\w-]+$", "", text) if is_cut else text)
            if found := (*(key[: -len(dots)] if dots else ()), *names):
                yield found


def alias_of(value: Any) -> str | None:
    """`a.b`, if the whole value is `${a.b}`."""
    match = _ALIAS.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def overlaps(one: Key, other: Key) -> bool:
    """Whether the keys are the same, or one is inside the other."""
    return one[: len(other)] == other[: len(one)]
