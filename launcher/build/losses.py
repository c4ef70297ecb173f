"""A recipe's losses: its `loss`, or its `encode` and `batch_loss`, and those of its phases."""

import inspect
from dataclasses import replace
from typing import Any

from launcher.api.recipe import Recipe, is_default, own_method
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.loss import LossFunction


def loss_of(recipe: Recipe) -> LossFunction | None:
    """The recipe's own `loss`. Without one, its `encode` and `batch_loss`, if it has both."""
    if not is_default(recipe, "loss"):
        return recipe.loss
    if not is_default(recipe, "phases"):
        return _with_exact_arguments(recipe)
    # Such a recipe has no other loss, so the arguments' names cannot mean anything else.
    encode, batch_loss = (getattr(recipe, name, None) for name in ("encode", "batch_loss"))
    return BatchLoss(encode, batch_loss) if _takes_two(encode) and _takes_two(batch_loss) else None  # type: ignore[arg-type]


def phases_of(recipe: Recipe, model: Any) -> list[Any]:
    """The recipe's phases. One whose loss is `batch_loss`, or the `loss` that it replaces, gets a `BatchLoss`."""
    exact, own = _with_exact_arguments(recipe), loss_of(recipe)

    def completed(phase: Any) -> Any:
        loss = getattr(phase, "loss", None)
        if exact and loss == exact.batch_loss:
            return replace(phase, loss=exact)
        return replace(phase, loss=own) if isinstance(own, BatchLoss) and loss == recipe.loss else phase

    return [completed(phase) for phase in recipe.phases(model)]


def describe_unused_batch_loss(recipe: Recipe) -> str | None:
    if is_default(recipe, "loss") or not is_default(recipe, "phases") or not _with_exact_arguments(recipe):
        return None
    return (
        f"{type(recipe).__name__} has loss(), so the launcher does not call its batch_loss(), and each micro-batch has "
        "a loss of its own.\n  For one loss over the whole step, remove loss(). If it is inherited, write "
        "`loss = launcher.Recipe.loss` in the class."
    )


def _with_exact_arguments(recipe: Recipe) -> BatchLoss | None:
    encode, batch_loss = (
        own_method(recipe, "encode", "model", "batch"),
        own_method(recipe, "batch_loss", "model", "encoded"),
    )
    return BatchLoss(encode, batch_loss) if encode and batch_loss else None


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
