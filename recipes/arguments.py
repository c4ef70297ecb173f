"""Range checks for a recipe's arguments."""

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
