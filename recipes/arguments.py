"""Checks of a recipe's arguments."""

import importlib.util
from collections.abc import Collection

from launcher import refusal


def at_least(minimum: int, **arguments: float) -> None:
    for name, value in arguments.items():
        if not value >= minimum:
            raise refusal(
                f"recipe.{name}={value}", f"It must be at least {minimum}.", f"Use recipe.{name}={minimum} or more."
            )


def fraction(**arguments: float) -> None:
    for name, value in arguments.items():
        if not 0 <= value < 1:
            raise refusal(f"recipe.{name}={value}", "It must be at least 0 and below 1.", f"Try recipe.{name}=0.1.")


def one_of(choices: Collection[object], **arguments: object) -> None:
    for name, value in arguments.items():
        if value not in choices:
            listed = ", ".join(str(choice) for choice in choices if choice is not None)
            raise refusal(f"recipe.{name}={value}", f"It must be one of {listed}.", "Use one of those.")


def require_package(name: str, what: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise refusal(what, f"It needs the {name} package, which is not installed.", f"Run: pip install {name}")
