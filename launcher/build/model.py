"""Building a recipe's model, and placing its weights on the devices."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from launcher.api.blocks import blocks_of
from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.build.data import make_batch_of
from launcher.build.losses import phases_of
from launcher.checkpoint.frozen import FrozenParameters
from launcher.checkpoint.init_from import load_initial_weights
from launcher.config.amp import casts
from launcher.config.schema import Config
from launcher.data.batches import MicroBatch
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.engine.loss import call_loss
from launcher.errors import refusal
from launcher.model.meta_device import MetaInitializer, allocate, has_meta_tensors
from launcher.model.modes import eval_mode, marking_pretrained_modes, start_training
from launcher.parallel.fsdp.mesh import count_shards, require_unsharded
from launcher.precision.levels import Precision
from launcher.precision.widening import widen_model
from launcher.structure import copy_batch

if TYPE_CHECKING:
    from launcher.parallel.fsdp.model import ShardedModel


def build_model(
    recipe: Recipe,
    config: Config,
    context: Context,
    first_micro_batch: Callable[[], MicroBatch],
    has_weights: bool,
    frozen: FrozenParameters | None = None,
) -> tuple[torch.nn.Module, "ShardedModel | None"]:
    """The model on its device, and its sharding if any. Its parameters are final, so optimizers can be built on them.

    `first_micro_batch` is called only if the model has lazy layers. With `has_weights`, the caller loads saved weights
    afterwards, and `init_from` is not read.
    """
    device, init_from = context.device, None if has_weights else config.init_from
    shards = count_shards(config.shard_model, context)
    seed_generators(config.seed, device)
    with marking_pretrained_modes():
        model = recipe.build_model()
    if not isinstance(model, torch.nn.Module):
        fix = "Return a torch.nn.Module. Put several models into a ModuleDict."
        raise refusal("build_model() gave no model", f"It returned {type(model).__name__}.", fix)
    require_unsharded(model)
    current_run().model = weakref.ref(model)
    is_lazy = any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))
    initializer = MetaInitializer(model, blocks_of(recipe, model)) if not is_lazy and has_meta_tensors(model) else None
    if shards == 1 or is_lazy:
        allocate(model, [*model.parameters(), *model.buffers()] if initializer else [], device)
        model.to(device)
    if is_lazy:
        batch = first_micro_batch().on(device)
        seed_generators(config.seed, device)
        _initialize_lazy_layers(recipe, model, batch, context)
    in_optimizers = cache(partial(_in_optimizers, recipe, model))
    start_training(model, set if config.keep_eval_mode else in_optimizers)
    if config.sync_batchnorm:
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if widen_model(model, config.amp, in_optimizers) and not casts(config.amp):
        context.note("The model came in 16 bits, and is converted to fp32. To compute in 16 bits, use amp=bf16.")
    sharded = _shard(recipe, model, shards, config, context) if shards > 1 else None
    if initializer:
        # `frozen` compares the weights of `init_from` with those that a resume would build.
        only_unsaved = bool(init_from) and frozen is None
        initializer.initialize(model, config.seed, has_weights or bool(init_from), only_unsaved)
    if init_from:
        with frozen.loading_initial_weights(model) if frozen else nullcontext():
            new = load_initial_weights(model, Path(init_from), context)
            if initializer:
                initializer.fill(model, config.seed, set(new))
    return model, sharded


def _in_optimizers(recipe: Recipe, model: torch.nn.Module) -> set[int]:
    """The `id` of each parameter that the recipe will give to an optimizer. The optimizers are built only later."""
    found: list[Any] = []
    for phase in phases_of(recipe, model):
        source = getattr(phase, "parameters", ())
        for each in (
            [p for p in source.parameters() if p.requires_grad] if isinstance(source, torch.nn.Module) else source
        ):
            group = each["params"] if isinstance(each, dict) else [each]
            found += [group] if torch.is_tensor(group) else group
    return {id(each[1] if isinstance(each, tuple) else each) for each in found}


def _shard(recipe: Recipe, model: torch.nn.Module, shards: int, config: Config, context: Context) -> "ShardedModel":
    from launcher.parallel.fsdp.model import ShardedModel  # Importing FSDP2 is slow.

    blocks = blocks_of(recipe, model)
    if not blocks and is_default(recipe, "blocks"):
        context.note(
            "The model has no repeated modules, so each pass gathers all its weights at once. To gather them part by "
            "part, give the recipe a blocks(model) method."
        )
    return ShardedModel(model, blocks, shards, Precision(config.amp, context.device), context)


def _initialize_lazy_layers(recipe: Recipe, model: torch.nn.Module, batch: Any, context: Context) -> None:
    """Lazy layers get their shapes in a forward pass. It runs in eval mode, so that no statistics change."""
    with eval_mode(model):
        if make_batch := make_batch_of(recipe):
            with torch.no_grad():
                batch = copy_batch(make_batch(model, batch), context.device)
        for phase in phases_of(recipe, model):
            call_loss(phase.loss, model, batch)
    if lazy := [name for name, p in model.named_parameters() if torch.nn.parameter.is_lazy(p)]:
        why = "It is lazy, and a forward pass in eval mode did not reach it."
        raise refusal(f"{lazy[0]} has no shape", why, "Give that layer its sizes, or call it in build_model().")
