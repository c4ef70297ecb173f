"""Building a recipe, its data and its engine from the config. Mistakes in them get messages in the user's terms."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from launcher.api.blocks import blocks_of
from launcher.api.progress import current_run, start_run
from launcher.api.recipe import Phase, Recipe, is_default, refuse_clashes
from launcher.build.adapter import Adapter, refuse_lightning_module
from launcher.build.callbacks import build_callbacks
from launcher.build.data import SavedLoader, build_data, count_of, make_batch_of
from launcher.build.losses import describe_unused_batch_loss, loss_of, phases_of
from launcher.build.model import build_model
from launcher.build.nested_targets import build_arguments
from launcher.build.optimizers import build_phases
from launcher.build.settings import resolve_settings
from launcher.checkpoint.frozen import FrozenParameters
from launcher.checks.cut.first_step import LossTrials
from launcher.checks.same_arguments import check_against_defaults, check_against_object
from launcher.checks.same_on_nodes import require_same_code
from launcher.config.classes import check_call, load_class
from launcher.config.schema import Config
from launcher.config.targets import Given, arguments_of
from launcher.data.batches import MicroBatch
from launcher.data.recipe_data import RecipeData
from launcher.data.seeding import seed_generators
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.distributed.slots import too_few_workers
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.engine import Engine
from launcher.engine.loss import LossFunction
from launcher.engine.make_batch import BatchMaker
from launcher.engine.saving import leave_out
from launcher.errors import refusal
from launcher.model.activation_checkpointing import checkpoint_blocks
from launcher.optim.built_in_schedules import schedule_length
from launcher.runs.resume import require_version_as_begun


def build_recipe(config: Config, load_given: Callable[[], Given] = Given, check_resume: bool = False) -> Recipe:
    """The recipe, with its callbacks. What `load_given` returns is used in place of the config's `_target_`s."""
    if config.device != "cpu" and config.tf32 in (False, "recipe"):
        accelerator.turn_default_tf32_off()
    given = load_given()
    seed_generators(config.seed)
    found = load_class("recipe", config.recipe["_target_"]) if given.recipe is None else given.recipe
    refuse_lightning_module(found)
    recipe = found
    if not isinstance(found, Recipe):
        check_call("recipe", found, arguments_of(config.recipe))
        if check_resume:
            check_against_defaults(config, "recipe", found)
        recipe = found(**build_arguments("recipe", found, config.recipe, config.python_path))
        if check_resume:
            check_against_object(config, recipe)
    name = type(recipe).__name__
    if not isinstance(recipe, Recipe):
        raise refusal(
            f"recipe={config.recipe['_target_']}", f"{name} is not a recipe.", "Derive it from launcher.Recipe."
        )
    refuse_clashes(recipe)
    if check_resume:
        require_version_as_begun(config, recipe)
    needed = ["build_model", "dataset", *(["loss"] if is_default(recipe, "phases") and not loss_of(recipe) else [])]
    if missing := [method for method in needed if is_default(recipe, method)]:
        why = f"{name} does not define {' or '.join(missing)}."
        fix = "A recipe needs build_model, dataset and loss. Both encode and batch_loss may take the place of loss."
        raise refusal(f"recipe={config.recipe['_target_']}", why, fix)
    if isinstance(recipe, Adapter):
        recipe.configure(config)
    callbacks, run = build_callbacks(config, given.callbacks), start_run()
    run.folder, run.callbacks = config.run_dir or ".", callbacks
    weakref.finalize(recipe, callbacks.clear).atexit = False  # They are freed with it, so that their files are closed.
    return recipe


def build_engine(
    recipe: Recipe,
    config: Config,
    context: Context,
    saved_loader: SavedLoader = None,
    schedule_steps: int | None = None,
) -> tuple[Engine, RecipeData]:
    """The engine, and the data to give it. `schedule_steps` is the schedule's length at the run's first start."""
    if isinstance(recipe, Adapter):
        config = recipe.for_engine(recipe.settled(config))
    settings = resolve_settings(config, context)
    _configure_torch(config, context.device)
    require_same_code(recipe, context)
    data = build_data(recipe, config, settings, context, saved_loader)
    run = current_run()
    run.total_steps = data.train.total_steps
    frozen = None if config.checkpoint.frozen else FrozenParameters(context)
    model, sharded = build_model(recipe, config, context, data.train.first_micro_batch, bool(saved_loader), frozen)
    refuse_clashes(recipe)
    if context.slots > context.size and any(isinstance(each, torch.nn.SyncBatchNorm) for each in model.modules()):
        raise too_few_workers("the model's SyncBatchNorm", context.slots, context.size)
    require_same_code(recipe, context)  # Again, for the files that dataset() and build_model() have imported.
    if config.activation_checkpointing:
        checkpoint_blocks(model, blocks_of(recipe, model), context.device)
    phases = _check_phases(phases_of(recipe, model))
    if note := describe_unused_batch_loss(recipe):
        context.note(note)
    steps = schedule_length(config.schedule, schedule_steps, data.train.total_steps)
    specs = build_phases(model, phases, config, context, data, steps)
    engine = _with_batch_maker(recipe, Engine(model, specs, settings, context, sharded))
    run.engine = weakref.ref(engine)
    if trials := loss_trials(recipe, engine, {phase.name: phase.loss for phase in phases}):
        slots_decide_cut = context.slots > 1 and config.micro_batch_size is None and not data.train.micro_batch_tokens
        engine.counter.find = partial(trials.in_first_step, data.train.first_examples if slots_decide_cut else None)
    if frozen:
        leave_out(engine, frozen)
    _decide_tf32(config, context.device)
    return engine, data


def build_engine_without_optimizers(
    recipe: Recipe, config: Config, context: Context, first_micro_batch: Callable[[], MicroBatch]
) -> Engine:
    """An engine that only evaluates. It has the weights of `build_model()`, until `load_model_state` replaces them.

    `first_micro_batch` is called only if the model has lazy layers.
    """
    settings = resolve_settings(config, context)
    _configure_torch(config, context.device)
    model, sharded = build_model(recipe, config, context, first_micro_batch, has_weights=True)
    require_same_code(recipe, context)
    engine = _with_batch_maker(recipe, Engine(model, [], settings, context, sharded))
    _decide_tf32(config, context.device)
    return engine


def _with_batch_maker(recipe: Recipe, engine: Engine) -> Engine:
    if make_batch := make_batch_of(recipe):
        engine.batch_maker = BatchMaker(make_batch, count_of(recipe), engine.runner)
    return engine


def loss_trials(recipe: Recipe, engine: Engine, losses: dict[str, LossFunction]) -> LossTrials | None:
    """None if the recipe says itself how its loss depends on the batch."""
    is_declared = count_of(recipe) or any(isinstance(loss, BatchLoss) for loss in losses.values())
    return None if is_declared else LossTrials(engine, losses, recipe.collate, recipe)


def validation_loss(recipe: Recipe, engine: Engine) -> LossFunction:
    """The recipe's own loss, or the loss of its first phase if it defines none."""
    if loss := loss_of(recipe):
        return loss
    return engine.loss_function() if engine.phases else _check_phases(phases_of(recipe, engine.model))[0].loss


def _configure_torch(config: Config, device: torch.device) -> None:
    if accelerator.is_gpu(device) and isinstance(config.tf32, bool):
        accelerator.set_tf32(config.tf32)
    if config.reproducible:
        # The number of threads changes the order of sums, and by default it depends on the number of slots.
        torch.set_num_threads(1)
        accelerator.use_deterministic_kernels(device)


def _decide_tf32(config: Config, device: torch.device) -> None:
    """Runs after the recipe's code. `tf32=true` and `tf32=false` win, and otherwise the recipe's choice stands."""
    if accelerator.is_gpu(device) and isinstance(config.tf32, bool):
        accelerator.set_tf32(config.tf32)
    elif accelerator.is_gpu(device) and config.tf32 == "recipe":
        accelerator.keep_chosen_tf32()


def _check_phases(phases: Any) -> list[Phase]:
    phases, what = list(phases), "phases() is wrong"
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise refusal(what, "It must return a list of launcher.Phase.", "Return one for each optimizer.")
    if len({phase.name for phase in phases}) < len(phases):
        raise refusal(what, "Two phases have the same name.", "Give each phase its own name.")
    if not all(isinstance(phase.every, int) for phase in phases) or min(phase.every for phase in phases) != 1:
        fix = "Give one phase every=1, and the others a whole number of 1 or more."
        raise refusal(what, "Every step must train something.", fix)
    return phases
