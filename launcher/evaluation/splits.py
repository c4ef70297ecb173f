"""The loaders of the one split that `evaluate` or `predict` reads."""

import ast
import inspect
import textwrap
import traceback
from collections.abc import Callable
from typing import Any

from launcher.api.recipe import Recipe
from launcher.build.data import SavedLoader, build_split
from launcher.build.settings import resolve_settings
from launcher.config.schema import Config
from launcher.data.named_sets import dataset_name
from launcher.data.step_loader import StepLoader
from launcher.distributed.context import Context
from launcher.errors import Refusal, TrainingError, refusal

_TRAINING_SPLITS = ("train", "validation")


def split_loaders(
    recipe: Recipe, config: Config, context: Context, split: str, counted: bool, saved: SavedLoader
) -> dict[str, StepLoader]:
    """By the names of the sets. Without `counted`, the recipe's `count` is not called, since it may need labels."""
    what = f"{type(recipe).__name__} has no {split} split"
    fix = f"Return a dataset from {dataset_name(split)}, or choose another split with --split."
    settings = resolve_settings(config, context)
    try:
        loaders = build_split(recipe, config, settings, context, split, config.validate.batches, counted, saved)
    except (Refusal, TrainingError):
        raise
    except (LookupError, ValueError, AssertionError, FileNotFoundError, NotImplementedError) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "dataset"]
        # Training has used the other splits, so an error there is not a missing split, and needs its traceback.
        if split in _TRAINING_SPLITS or not frames:
            raise
        why = f"{dataset_name(split)} raised {error!r}, at {frames[0].filename}, line {frames[0].lineno}."
        raise refusal(what, why, fix) from None
    if not loaders:
        raise refusal(what, f"{dataset_name(split)} returned None.", fix)
    if twin := split_with_same_data(recipe.dataset, split):
        why = f'dataset() does not tell "{split}" from "{twin}", so these would be the {twin} data.'
        raise refusal(what, why, f'Check for split == "{split}" there, or use --split {twin}.')
    return loaders


def split_with_same_data(dataset: Callable[..., Any], split: str) -> str | None:
    """The training or validation split, if the method's source shows that `split` takes the same path as that one.

    That is so for "test" in `train if split == "train" else held_out`, which would give a wrong score without an error.
    """
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(dataset))).body[0]
        argument = next(iter(inspect.signature(dataset).parameters))
    except (OSError, TypeError, SyntaxError, StopIteration):
        return None
    nodes = list(ast.walk(function))
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == argument]
    compared = [
        node.comparators[0].value
        for node in nodes
        if isinstance(node, ast.Compare) and node.left in uses and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if isinstance(node.comparators[0], ast.Constant)
    ]
    if split in (*_TRAINING_SPLITS, *compared) or len(compared) < len(uses):
        return None
    return next((name for name in reversed(_TRAINING_SPLITS) if name not in compared), None)
