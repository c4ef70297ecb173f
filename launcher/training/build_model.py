"""Building a recipe's model, and placing its weights on the devices."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.frozen import FrozenParameters
from launcher.checkpoint.init_from import load_initial_weights
from launcher.config.schema import Config
from launcher.data.batches import MicroBatch
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.structure import copy_batch
from launcher.training.build_data import make_batch_of
from launcher.training.loss import call_loss, eval_mode, start_training
from launcher.training.recipe import Recipe


def build_model(
    recipe: Recipe,
    config: Config,
    context: Context,
    first_micro_batch: Callable[[], MicroBatch],
    init_from: str | None,
    frozen: FrozenParameters | None = None,
) -> torch.nn.Module:
    """The model on its device. Its parameters are the final ones, so optimizers can be built on them.

    `first_micro_batch` is called only if the model has lazy layers.
    """
    device = context.device
    seed_generators(config.seed, device)
    model = recipe.build_model()
    if not isinstance(model, torch.nn.Module):
        fix = "Return a torch.nn.Module. Put several models into a ModuleDict."
        raise refusal("build_model() gave no model", f"It returned {type(model).__name__}.", fix)
    model.to(device)
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        batch = first_micro_batch().on(device)
        seed_generators(config.seed, device)
        _initialize_lazy_layers(recipe, model, batch, context)
    start_training(model)
    if init_from:
        with frozen.loading_initial_weights(model) if frozen else nullcontext():
            load_initial_weights(model, Path(init_from), context)
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) if config.sync_batchnorm else model


def _initialize_lazy_layers(recipe: Recipe, model: torch.nn.Module, batch: Any, context: Context) -> None:
    """Lazy layers get their shapes in a forward pass. It runs in eval mode, so that no statistics change."""
    with eval_mode(model):
        if make_batch := make_batch_of(recipe, context):
            with torch.no_grad():
                batch = copy_batch(make_batch(model, batch), context.device)
        for phase in recipe.phases(model):
            call_loss(phase.loss, model, batch)
    if lazy := [name for name, p in model.named_parameters() if torch.nn.parameter.is_lazy(p)]:
        why = "It is lazy, and a forward pass in eval mode did not reach it."
        raise refusal(f"{lazy[0]} has no shape", why, "Give that layer its sizes, or call it in build_model().")
