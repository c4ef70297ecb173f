"""Which attributes evaluation needs, of those that `on_start` sets or that training has changed."""

import re

import torch

from launcher.api.recipe import Recipe, is_default
from launcher.build.kept_values import OR_ALLOW_LOSS, VALUES, changed_names
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.model.attribute_uses import Uses, uses_of
from launcher.runs.checkpoints import latest_intact
from launcher.runs.folder import CHECKPOINTS, MODEL_STEP, read_json
from launcher.runs.weights import ChosenWeights

_CALLED = ("loss", "encode", "batch_loss", "make_batch", "count", "collate", "predict", "summarize")


def _uses_in_evaluation(recipe: Recipe) -> Uses:
    """Without a `loss` method, validation has the loss of a phase."""
    return uses_of([type(recipe)], [*_CALLED, *["phases"] * is_default(recipe, "loss")])


def may_read(recipe: Recipe, name: str) -> bool:
    """False for an attribute of the recipe that evaluation does not name, such as an average of the weights."""
    found = re.match(r"recipe\.(\w+)", name)
    return found is None or found[1] in _uses_in_evaluation(recipe).read


def needs_on_start(recipe: Recipe, model: torch.nn.Module) -> bool:
    """Whether the hook sets something that evaluation uses. One that only serves training is not called."""
    if is_default(recipe, "on_start"):
        return False
    start = uses_of([type(recipe)], ["on_start"])
    forwards = [uses_of([kind], ["forward"]) for kind in {type(each) for each in model.modules()}]
    return any(name.startswith("register_") and "backward" not in name for name in start.read) or any(
        (start.changed - {"progress"}) & each.read or start.assigned & each.changed
        for each in (_uses_in_evaluation(recipe), *forwards)
    )


def require_no_changed_values(weights: ChosenWeights, recipe: Recipe, model: torch.nn.Module, context: Context) -> None:
    """For weights whose checkpoint is gone. An attribute that is only counted up or added to does not matter."""
    names = read_json(weights.run / MODEL_STEP).get("changed", [])
    if not names and (other := latest_intact(weights.run / CHECKPOINTS, lambda text: None)):
        names = changed_names(LoadedCheckpoint(other, context).ranks[0].get(VALUES, {}))
    owners = {"recipe": recipe} | {f"model.{name}".rstrip("."): each for name, each in model.named_modules()}

    def is_read(name: str) -> bool:
        if not (path := max((each for each in owners if name.startswith(f"{each}.")), key=len, default="")):
            return False  # It is a callback's.
        attribute = name.removeprefix(f"{path}.").partition(".")[0]
        read = _uses_in_evaluation(recipe).read | uses_of([type(owners[path])], ["forward"]).read
        return attribute in read or attribute.endswith("_hooks")

    if needed := list(filter(is_read, names)):
        why = f"It has {', '.join(needed[:5])}, which training has changed, and which the recipe or the model reads."
        raise refusal(f"the checkpoint of step {weights.step} is gone", why, f"Restore it from a copy. {OR_ALLOW_LOSS}")
