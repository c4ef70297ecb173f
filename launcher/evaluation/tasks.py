"""What the workers of `evaluate` and `predict` run. They build no optimizer, and only the split that is asked for."""

import inspect
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.build.data import make_batch_of
from launcher.build.engine import build_engine_without_optimizers, validation_loss
from launcher.build.kept_values import VALUES, KeptValues
from launcher.config.schema import Config
from launcher.config.targets import OBJECT, arguments_of, split_target
from launcher.data.batches import MicroBatch
from launcher.data.seeding import derive_seed, seed_generators
from launcher.data.step_loader import StepLoader
from launcher.distributed.context import Context
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.engine import Engine
from launcher.engine.make_batch import BatchMaker
from launcher.errors import add_note, refusal
from launcher.evaluation.missing_state import may_read, needs_on_start, require_no_changed_values
from launcher.evaluation.predict import predict_set
from launcher.evaluation.saved_model import SavedModel
from launcher.evaluation.splits import split_loaders
from launcher.evaluation.validate import find_count, validate_sets
from launcher.reporting.records import read_records
from launcher.runs.folder import EVENTS, TIMING, JsonLinesWriter, Record, writing
from launcher.runs.resume import require_version_as_begun
from launcher.runs.sources import changed_files, current_sources, read_record
from launcher.runs.weights import ChosenWeights

_RECORD_SECONDS = 0.2


def evaluate(
    recipe: Recipe, config: Config, context: Context, weights: ChosenWeights, split: str, is_given: bool
) -> Record:
    """`is_given` says that the recipe came from Python, and was not built from the config alone."""
    engine, loaders = _prepare(recipe, config, context, weights, split, is_given, counted=True)
    metrics: Record = {}
    with closing(engine), _explaining_missing(recipe):
        loss = validation_loss(recipe, engine)
        for name, loader in loaders.items():
            with _recording_progress(loader, split, config, context):
                of_set = validate_sets(engine, {name: loader}, loss, recipe)
            if of_set is None:
                return {"status": "stopped", "signal": context.heartbeat.stop_signal}
            metrics |= of_set
    return {"metrics": metrics}


def predict(
    recipe: Recipe,
    config: Config,
    context: Context,
    weights: ChosenWeights,
    split: str,
    is_given: bool,
    unfinished: Path,
    out: Path,
) -> Record:
    """Rank 0 writes to `unfinished`, which the launcher then renames to `out`."""
    if is_default(recipe, "predict"):
        fix = "Add predict(self, model, batch), which returns a dict with one entry per example under each key."
        raise refusal(f"{type(recipe).__name__} does not define predict", "So there is nothing to write.", fix)
    if config.loader.streams == "sharded":
        # Shards would interleave the files, and the lines could not be matched with their examples.
        config = replace(config, loader=replace(config.loader, streams="auto"))
    engine, loaders = _prepare(recipe, config, context, weights, split, is_given, counted=False)
    if make_batch := make_batch_of(recipe):
        # The recipe's `count` may need labels.
        engine.batch_maker = BatchMaker(make_batch, lambda batch: 1, engine.runner)

    def write(lines: bytes) -> None:
        with writing(out):
            while lines:
                lines = lines[file.write(lines) :]

    total = 0
    with closing(engine), _explaining_missing(recipe), ExitStack() as stack:
        if context.rank == 0:
            with writing(out):
                file = stack.enter_context(unfinished.open("xb", buffering=0))
        for loader in loaders.values():
            with _recording_progress(loader, split, config, context):
                total += predict_set(engine, loader, recipe, write)
    return {"lines": total}


def _prepare(
    recipe: Recipe, config: Config, context: Context, weights: ChosenWeights, split: str, is_given: bool, counted: bool
) -> tuple[Engine, dict[str, StepLoader]]:
    with context.heartbeat.long_timeout():
        require_version_as_begun(replace(config, resume=str(weights.run)), recipe)
        if not is_given and OBJECT not in config.recipe:
            _note_missing_arguments(recipe, config, context)
        saved = SavedModel(weights, context)
        if config.micro_batch_size == "auto":
            # The size at which the run had arrived. Unlike the one that it starts with, it is the same on any slots.
            size = saved.state.get("loader", {}).get("micro_batch_size") or config.global_batch_size
            config = replace(config, micro_batch_size=min(size, config.global_batch_size))
        run = current_run()
        run.folder, run.step = str(weights.run), weights.step or 0
        run.epoch = (saved.state.get("loop", {}).get("last_step") or {}).get("epoch", 0)
        starts = [event for event in read_records(weights.run / EVENTS) if event.get("kind") == "start"]
        run.total_steps = starts[-1].get("total_steps") if starts else None
        loaders = split_loaders(recipe, config, context, split, counted, saved.state.get("loader"))
        first_set = next(iter(loaders.values()))
        engine = build_engine_without_optimizers(recipe, config, context, first_set.first_micro_batch)
        run.engine = weakref.ref(engine)
        saved.load(engine, recipe)
        if needs_on_start(recipe, engine.model):
            _call_on_start(recipe, engine, config)
            saved.load_weights(engine)  # The hook may have changed them.
        values = saved.state.get(VALUES, {}) if saved.state else None
        kept = KeptValues(recipe, engine, loaders.values(), values)
        if counted and saved.state:
            engine.counter.load_state_dict(saved.state.get("item_count"))
        elif counted:  # The checkpoint of that step is gone.
            find_count(recipe, engine, first_set)
        earlier = read_record(weights.run).sources if context.rank == 0 else {}
        if changed := changed_files(earlier, current_sources(earlier, type(recipe).__module__)):
            context.note(f"The code has changed since this run was trained: {', '.join(changed)}.")
        # What only training makes, as `dataset("train")` or a callback does, is missing here with any code.
        is_other_code = any(context.gather(bool(changed))) and is_default(recipe, "on_start") and not config.callbacks
        kept.require_whole(config.allow_lost_state, partial(may_read, recipe), has_all_places=is_other_code)
        if not (saved.state or config.allow_lost_state):
            require_no_changed_values(weights, recipe, engine.model, context)
    for loader in loaders.values():
        # A loss over the whole batch depends on the batch's size.
        if not (counted and isinstance(validation_loss(recipe, engine), BatchLoss)):
            loader.keep_all_ranks_busy()
        if loader.size_in_use and (busy := -(-loader.batch_size // loader.micro_batch_size)) < context.size:
            context.note(
                f"Only {busy} of the {context.size} slots have work, since each takes a whole micro-batch of a batch. "
                f"To use all, add global_batch_size={loader.micro_batch_size * context.size}."
            )
    return engine, loaders


def _call_on_start(recipe: Recipe, engine: Engine, config: Config) -> None:
    """The trained run's folder is only read, so what the hook writes goes to the job's own."""
    run = current_run()
    folder, run.folder = run.folder, str(config.run_dir)
    # It draws the numbers that it drew before the run's first step.
    seed_generators(derive_seed(engine.settings.seed, "on_start", "the recipe", 0), engine.context.device)
    try:
        with engine.exposing_weights(with_gradients=False):
            recipe.on_start(engine.model)
            engine.wait_for_passes()
    except (LookupError, AttributeError, OSError) as error:
        add_note(
            error,
            "on_start is called here because it sets something that the loss or the model reads. This job has no "
            "optimizers and no training data, and progress.run_dir is an empty folder.",
        )
        raise
    run.folder = folder


@contextmanager
def _explaining_missing(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if error.obj is recipe:
            add_note(
                error,
                f'If dataset("train"), a callback or a hook of a step makes {error.name}, then it is missing because '
                "nothing is trained here. Assign it in __init__, build_model or on_start.",
            )
        raise


def _note_missing_arguments(recipe: Recipe, config: Config, context: Context) -> None:
    """Earlier releases saved only the class of a recipe that `launcher.train` got as an object."""
    may_be_from_python = not split_target(config.recipe["_target_"])[0].endswith(".py")
    if may_be_from_python and inspect.signature(type(recipe)).parameters and not arguments_of(config.recipe):
        name = type(recipe).__name__
        context.note(
            f"The run's config has no arguments for {name}, so it has its defaults. If launcher.train got an object "
            f"with other values, give them again, as recipe.NAME=VALUE or from Python as recipe={name}(...)."
        )


@contextmanager
def _recording_progress(loader: StepLoader, split: str, config: Config, context: Context) -> Iterator[None]:
    """Rank 0 records how far it has come in the job's own folder, from which the launcher shows it."""
    if context.rank:
        yield
        return
    name, total = f"{split}/{loader.set_name}" if loader.set_name else split, None
    with suppress(TypeError, NotImplementedError):
        total = len(loader.dataset)
    if total and config.validate.batches:
        total = min(total, config.validate.batches * config.global_batch_size)
    started, recorded = time.monotonic(), 0.0

    def record(examples: int) -> None:
        nonlocal recorded
        recorded = time.monotonic()
        records.add({"name": name, "examples": examples, "total": total, "seconds": recorded - started})

    def on_micro_batch(micro: MicroBatch) -> None:
        if time.monotonic() - recorded >= _RECORD_SECONDS:
            record(micro.offset)

    with closing(JsonLinesWriter(Path(str(config.run_dir), TIMING))) as records:
        loader.on_micro_batch = on_micro_batch
        yield
        if total:
            record(total)
