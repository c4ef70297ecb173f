"""A config as flat text settings with secrets hidden, for a report or a logger."""

import json
from collections.abc import Iterable
from typing import Any

from launcher.config.secrets import shown_values
from launcher.redaction import hide_override


def flat_settings(config: dict[Any, Any]) -> dict[str, str]:
    """Dotted keys with values as one would type them."""
    return _flatten(shown_values(config), "")


def _flatten(config: dict[Any, Any], prefix: str) -> dict[str, str]:
    settings = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value:
            settings.update(_flatten(value, f"{key}."))
        elif isinstance(value, str):
            settings[key] = value
        else:
            settings[key] = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    return settings


def override_settings(overrides: Iterable[str]) -> dict[str, str]:
    pairs = (hide_override(override).partition("=") for override in overrides)
    return {key.lstrip("+"): value for key, _, value in pairs}


def differing_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]
