"""What a config records of a recipe or a callback that was given as an object, so that a change is noticed."""

import math
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from launcher.config.secrets import salted_hash
from launcher.config.targets import OBJECT
from launcher.redaction import hide, is_secret_key

# Of a longer list or array, only the size counts.
_MAX_ITEMS, _MAX_DEPTH = 1000, 4


def object_record(given: Any) -> dict[str, Any]:
    """The entry for the object's section. All but numbers and switches may be private, and is hashed."""
    attributes = {} if isinstance(given, type) else getattr(given, "__dict__", {})
    described = {}
    for name, value in attributes.items():
        if is_secret_key(name) or (isinstance(value, str) and hide(name, value) != value):
            continue
        is_plain = value is None or (type(value) in (bool, int, float) and abs(value) < 1e18)
        described[name] = value if is_plain else f"<hash {salted_hash(_text_of(value), name)[-8:]}>"
    return {OBJECT: described} if described else {}


def _text_of(value: Any, depth: int = 0) -> str:
    """The same in every process. Of a model or another such object, it has only the class."""
    if value is None or isinstance(value, bool | int | float | str | bytes | range | PurePath | Enum):
        return repr(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {item.name: getattr(value, item.name, None) for item in fields(value)}
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif hasattr(type(value), "tolist") and hasattr(value, "shape"):
        is_small = math.prod(value.shape) <= _MAX_ITEMS and not getattr(value, "requires_grad", False)
        return f"{tuple(value.shape)}{value.tolist() if is_small and not getattr(value, 'is_meta', False) else ''}"
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    if len(value) > _MAX_ITEMS or depth == _MAX_DEPTH:
        return f"{len(value)} items"
    items = [item for item in value.items() if not is_secret_key(str(item[0]))] if isinstance(value, Mapping) else value
    texts = [_text_of(item, depth + 1) for item in items]
    return str(texts if isinstance(value, list | tuple) else sorted(texts))
