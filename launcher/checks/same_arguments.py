"""On a resume, checking the arguments of the recipe and the optimizer that only one of the two configs gives.

The other config means the argument's default. Only a process that has imported the class can know that.
"""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config.object_arguments import object_record
from launcher.config.schema import Config, show
from launcher.config.targets import OBJECT, arguments_of
from launcher.errors import Problem, Refusal, refusal
from launcher.runs.resume import carry_over, earlier_config


def check_against_defaults(config: Config, group: str, function: Any) -> None:
    """Refuses a resume that changes an argument of `function` from or to its default. `group` is its config key."""
    if (earlier := earlier_config(config)) is None:
        return
    before, now, defaults = getattr(earlier, group), getattr(config, group), defaults_of(function)
    if OBJECT in before and not arguments_of(before):
        return  # `check_against_object` compares what the arguments give.
    not_arguments = {OBJECT, "total_steps"} if group == "scheduler" else {OBJECT}
    changed = sorted((before.keys() ^ now.keys()) - not_arguments)
    if unknown := [name for name in changed if name not in defaults and name not in before]:
        why = "The run was started without it, and it may make this a different run."
        fix = "Leave it out, or start a new run from its weights with init_from=."
        raise Refusal(*(Problem(f"resuming with {group}.{name}", why, fix) for name in unknown))

    def filled(given: dict[str, Any]) -> Config:
        arguments: Any = {group: {name: given.get(name, defaults.get(name)) for name in changed}}
        return replace(config, **arguments)

    carry_over(filled(before), filled(now), print)


def check_against_object(config: Config, recipe: Any) -> None:
    """For a recipe that is built from its class. Refuses one that differs from the object that the run was given."""
    earlier = earlier_config(config)
    recorded, now = (earlier or config).recipe.get(OBJECT) or {}, object_record(recipe).get(OBJECT, {})
    # `evaluate` and a new run may have other arguments on purpose.
    if not earlier and arguments_of(config.recipe):
        return
    if changed := [f"{name}={show(value)}" for name, value in recorded.items() if now.get(name, value) != value]:
        why = f"The run was given an object with {', '.join(changed)}, and the config builds one with other values."
        fix = "Give the object again from Python, or its arguments as recipe.NAME=VALUE."
        raise refusal(f"recipe={config.recipe['_target_']}", why, fix)


def defaults_of(function: Any) -> dict[str, Any]:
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
