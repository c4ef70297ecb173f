"""Changes of a failed step that no snapshot shows. The code is searched for them only after a fault."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from launcher.api.recipe import Recipe
from launcher.model.attribute_uses import uses_of
from launcher.model.users_code import attributes_of

_IN_A_PASS = ("loss", "phases", "encode", "batch_loss", "make_batch", "predict", "forward", "training_step")


def may_write_through_data(recipe: Recipe, model: torch.nn.Module) -> bool:
    """Torch does not count such a write. So a pass that was cut off may have left a teacher's weights in the model."""
    owners = [recipe, *model.modules()]
    kinds = {type(each) for owner in owners for each in (owner, *attributes_of(owner).values())}
    return "data" in uses_of([kind for kind in kinds if not kind.__module__.startswith("torch.")], _IN_A_PASS).changed


def unfollowed_state(owners: Iterable[Any]) -> str | None:
    """The name of a closure's variable that an own `state_dict` reads."""
    for owner in owners:
        if inspect.isfunction(function := type(owner).state_dict):
            for name, value in inspect.getclosurevars(function).nonlocals.items():
                if not (callable(value) or inspect.ismodule(value) or hasattr(value, "__get__")):
                    return name
    return None
