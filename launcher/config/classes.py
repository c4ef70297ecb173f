"""Importing a class that the config names, and checking the arguments that the config gives it."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from launcher.config.arguments import unknown_arguments
from launcher.config.schema import Config
from launcher.config.targets import arguments_of, import_source, load_target, split_target
from launcher.errors import Problem, Refusal, nearest, refusal


def load_class(group: str, target: str) -> Any:
    source, name = split_target(target)
    try:
        module = import_source(source)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f", at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        why = f"Importing it failed{place}: {type(error).__name__}: {error}"
        fix = "Install that module, or correct its name." if isinstance(error, ImportError) else "Correct that error."
        raise refusal(f"{group}={target}", why, fix) from None
    try:
        return load_target(target)
    except AttributeError:
        guess = nearest(name, (each for each, value in vars(module).items() if isinstance(value, type)), 0.4)
        fix = f"Did you mean {guess}?" if guess else "Name a class that it defines."
        raise refusal(f"{group}={target}", f"{source} has no {name}.", fix) from None


def check_call(group: str, function: Callable[..., Any], arguments: dict[str, Any], supplied: int = 0) -> None:
    """Refuses arguments that `function` does not take, and missing ones. The launcher gives the first `supplied`."""
    name = getattr(function, "__name__", str(function))
    if not callable(function):
        raise refusal(f"{group}={name}", "That is not a class.", "Name a class.")
    try:
        parameters = list(inspect.signature(function).parameters.values())[supplied:]
    except ValueError:
        return
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    problems = [
        Problem(f"{group}.{p.name} is missing", f"{name} has no default for it.", f"Add {group}.{p.name}=VALUE.")
        for p in named
        if p.default is p.empty and p.name not in arguments
    ]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        problems += unknown_arguments(group, name, arguments, [p.name for p in named])
    if problems:
        raise Refusal(*problems)


def optimizer_class(config: Config) -> Any:
    kind = load_class("optimizer", config.optimizer["_target_"])
    check_call("optimizer", kind, arguments_of(config.optimizer), supplied=1)
    return kind
