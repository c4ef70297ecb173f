"""On a resume, checking the arguments of the recipe and the optimizer that only one of the two configs gives.

The other config means the argument's default. Only a process that has imported the class can know that.
"""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config.schema import Config
from launcher.errors import Problem, Refusal
from launcher.runs.resume import carry_over, earlier_config


def check_against_defaults(config: Config, group: str, function: Any) -> None:
    """Refuses a resume that changes an argument of `function` from or to its default. `group` is its config key."""
    if (earlier := earlier_config(config)) is None:
        return
    before, now, defaults = getattr(earlier, group), getattr(config, group), _defaults_of(function)
    changed = sorted(before.keys() ^ now.keys())
    if unknown := [name for name in changed if name not in defaults and name not in before]:
        why = "The run was started without it, and it may make this a different run."
        fix = "Leave it out, or start a new run from its weights with init_from=."
        raise Refusal(*(Problem(f"resuming with {group}.{name}", why, fix) for name in unknown))

    def filled(given: dict[str, Any]) -> Config:
        arguments: Any = {group: {name: given.get(name, defaults.get(name)) for name in changed}}
        return replace(config, **arguments)

    carry_over(filled(before), filled(now), print)


def _defaults_of(function: Any) -> dict[str, Any]:
    """The defaults that a config can hold. A class that takes `**kwargs` also has those of its base classes."""
    found: dict[str, Any] = {}
    for each in function.__mro__ if isinstance(function, type) else [function]:
        try:
            parameters = inspect.signature(each).parameters.values()
        except (TypeError, ValueError):
            break
        found = {parameter.name: _as_in_config(parameter.default) for parameter in parameters} | found
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return {name: value for name, value in found.items() if value is not inspect.Parameter.empty}


def _as_in_config(value: Any) -> Any:
    """`Parameter.empty` for a value that cannot be typed."""
    if isinstance(value, list | tuple):
        items = [_as_in_config(item) for item in value]
        return inspect.Parameter.empty if any(item is inspect.Parameter.empty for item in items) else items
    if isinstance(value, Path):
        return str(value)
    return value if value is None or isinstance(value, bool | int | float | str | dict) else inspect.Parameter.empty
