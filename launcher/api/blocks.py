"""The blocks of a recipe's model: the modules that are sharded or checkpointed one by one."""

from collections.abc import Iterable

from torch import nn

from launcher.api.recipe import Recipe, is_default
from launcher.errors import refusal
from launcher.model.blocks import has_forward, repeated_modules

_FIX = "Return a list of modules that the model calls, such as list(model.layers)."


def blocks_of(recipe: Recipe, model: nn.Module) -> list[nn.Module]:
    """What `recipe.blocks(model)` gives, checked, each module once and in the model's order. It may be empty."""
    return checked_blocks(repeated_modules(model) if is_default(recipe, "blocks") else recipe.blocks(model), model)


def checked_blocks(given: object, model: nn.Module) -> list[nn.Module]:
    if not isinstance(given, Iterable):
        raise refusal("blocks() is wrong", f"It returned {type(given).__name__}.", _FIX)
    names = {module: name for name, module in model.named_modules()}
    blocks = list(given)
    for block in blocks:
        if not isinstance(block, nn.Module) or block not in names:
            why = f"It returned a {type(block).__name__}, which is not a module of the model."
            raise refusal("blocks() is wrong", why, _FIX)
        if not has_forward(block):
            why = f"{names[block] or 'The model'} is a {type(block).__name__}, which has no forward()."
            raise refusal("blocks() is wrong", why, _FIX)
    chosen = set(blocks)
    return [module for module in names if module in chosen]
