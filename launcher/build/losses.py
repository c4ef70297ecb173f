"""A recipe's losses: its `loss`, or its `encode` and `batch_loss`, and those of its phases."""

from dataclasses import replace
from typing import Any

from launcher.api.recipe import Recipe, has_batch_loss, is_default
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.loss import LossFunction


def loss_of(recipe: Recipe) -> LossFunction | None:
    """The recipe's own `loss`. Without one, its `encode` and `batch_loss`, if it has both."""
    return _batch_loss_of(recipe) if is_default(recipe, "loss") else recipe.loss


def phases_of(recipe: Recipe, model: Any) -> list[Any]:
    """The recipe's phases. One whose loss is `batch_loss`, or the `loss` that it replaces, gets a `BatchLoss`."""

    def completed(phase: Any) -> Any:
        loss = getattr(phase, "loss", None)
        is_whole = loss == recipe.batch_loss or (loss == recipe.loss and is_default(recipe, "loss"))
        return replace(phase, loss=whole) if is_whole and (whole := _batch_loss_of(recipe)) else phase

    return [completed(phase) for phase in recipe.phases(model)]


def describe_unused_batch_loss(recipe: Recipe) -> str | None:
    if is_default(recipe, "loss") or not is_default(recipe, "phases") or not has_batch_loss(recipe):
        return None
    return (
        f"{type(recipe).__name__} has loss(), so the launcher does not call its batch_loss(), and each micro-batch has "
        "a loss of its own.\n  For one loss over the whole step, remove loss(). If it is inherited, write "
        "`loss = launcher.Recipe.loss` in the class."
    )


def _batch_loss_of(recipe: Recipe) -> BatchLoss | None:
    if not (has_batch_loss(recipe) or is_default(recipe, "phases")):
        return None  # One of the two alone is a helper of the phases.
    if is_default(recipe, "batch_loss") or is_default(recipe, "encode"):
        return None
    return BatchLoss(recipe.encode, recipe.batch_loss)
