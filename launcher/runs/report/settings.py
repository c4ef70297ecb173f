"""A config as flat text settings with secrets hidden, for a report or a logger."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_KEY = re.compile(
    r"(^|[._])(password|secret|(api|access|secret)_?key|(api|access|auth|hf|hub)_token)$|(^|\.)token$", re.I
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def flat_settings(config: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys with values as one would type them."""
    settings = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            settings.update(flat_settings(value, f"{key}."))
        else:
            text = (
                value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
            )
            settings[key] = _without_secrets(key, text)
    return settings


def override_settings(overrides: Iterable[str]) -> dict[str, str]:
    pairs = (override.partition("=") for override in overrides)
    return {key.lstrip("+"): _without_secrets(key.lstrip("+"), value) for key, _, value in pairs}


def differing_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def _without_secrets(key: str, text: str) -> str:
    return HIDDEN if _SECRET_KEY.search(key) and text != "null" else _URL_LOGIN.sub(HIDDEN, text)
