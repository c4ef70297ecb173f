"""Building the loaders of a recipe's datasets."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from launcher.api.recipe import Recipe, is_default
from launcher.checks.same_on_nodes import require_same_data, require_same_stream_length
from launcher.config.schema import ENDLESS, Config, Length
from launcher.data.micro_batches import MicroBatcher
from launcher.data.named_sets import UNNAMED, dataset_name, datasets_by_name
from launcher.data.recipe_data import RecipeData
from launcher.data.seeding import seed_generators
from launcher.data.step_loader import StepLoader
from launcher.data.streams import is_stream
from launcher.data.streams.sharded.shards import shards_from_recipe
from launcher.data.streams.sharing import digest_of_start, stream_per_slot
from launcher.distributed.context import Context
from launcher.distributed.slots import seeming_to_be
from launcher.engine.settings import Settings
from launcher.errors import refusal


def build_data(recipe: Recipe, config: Config, settings: Settings, context: Context) -> RecipeData:
    """The loaders of the training data and of the validation sets."""
    builder = _Builder(recipe, config, settings.micro_batch_size, context)
    train_sets, validation_sets = builder.datasets("train", "validation")
    if not train_sets:
        raise refusal('dataset("train") returned None', "There is nothing to train on.", "Return a dataset.")
    if not validation_sets and config.early_stop.patience:
        why = 'Patience counts validations, and dataset("validation") returned None.'
        raise refusal(f"early_stop.patience={config.early_stop.patience}", why, "Return a dataset there.")
    train = builder.training_loader(train_sets[UNNAMED])
    validation = builder.evaluation_loaders("validation", validation_sets, config.validate.batches)
    return RecipeData(train, validation or None, context)


def build_split(
    recipe: Recipe,
    config: Config,
    settings: Settings,
    context: Context,
    split: str,
    batches: int | None = None,
    counted: bool = True,
) -> dict[str, StepLoader]:
    """The loaders of one split by the names of its sets, to be read with `one_epoch`. No other split is built.

    A single dataset has the name `UNNAMED`. The dict is empty if `dataset(split)` returns None. With `batches`, only
    that many batches of each set are read. Without `counted`, a micro-batch's count is its number of examples.
    """
    builder = _Builder(recipe, config, settings.micro_batch_size, context)
    builder.counted = counted
    (sets,) = builder.datasets(split)
    return builder.evaluation_loaders(split, sets, batches)


def make_batch_of(recipe: Recipe, context: Context | None = None) -> Callable[[Any, Any], Any] | None:
    return None if is_default(recipe, "make_batch") else recipe.make_batch


def count_of(recipe: Recipe) -> Callable[[Any], float] | None:
    return None if is_default(recipe, "count") else recipe.count


class _Builder:
    """Asks a recipe for its datasets, and makes their loaders. All ranks must make the same calls."""

    counted = True  # by the recipe's `count`, if it has one

    def __init__(self, recipe: Recipe, config: Config, micro_batch_size: int, context: Context) -> None:
        self._recipe, self._config, self._micro_batch_size, self._context = recipe, config, micro_batch_size, context

    def datasets(self, *splits: str) -> list[dict[str, Any]]:
        """The datasets of each split, by name."""
        context, by_split = self._context, self._ask_recipe(splits)
        may_differ = context.slots > context.size == 1 and self._config.loader.streams == "auto"
        if may_differ and (own := self._starts_of_streams(splits, by_split)):
            # The only worker has no other rank to compare its streams with, so it reads what rank 1 would read.
            with seeming_to_be(1, context.slots):
                other = self._starts_of_streams(splits, self._ask_recipe(splits))
            if differing := [name for name in own if own[name] != other.get(name)]:
                raise stream_per_slot(differing[0], context)
            by_split = self._ask_recipe(splits)  # The recipe may keep what it has returned last.
        for split, sets in zip(splits, by_split, strict=True):
            require_same_data(split, sets, self._config.loader.workers, context)
        return by_split

    def _starts_of_streams(self, splits: tuple[str, ...], by_split: list[dict[str, Any]]) -> dict[str, bytes]:
        return {
            dataset_name(split, name): digest_of_start(dataset, self._batcher(split, name))
            for split, sets in zip(splits, by_split, strict=True)
            for name, dataset in sets.items()
            if is_stream(dataset)
        }

    def _ask_recipe(self, splits: tuple[str, ...]) -> list[dict[str, Any]]:
        seed_generators(self._config.seed)
        dataset: Callable[..., Any] = self._recipe.dataset
        parameters = inspect.signature(dataset).parameters
        of_shard = [parameters[name] for name in ("num_shards", "index") if name in parameters]
        if len(of_shard) == 2 and self._config.loader.streams == "sharded":
            return [shards_from_recipe(dataset, self._batcher(split), self._context) for split in splits]
        if len(of_shard) == 2 and any(each.default is each.empty for each in of_shard):
            dataset = partial(dataset, num_shards=1, index=0)
        # Nothing may draw a random number between these calls, or a dataset of random examples would change.
        given = [dataset(split) for split in splits]
        return [datasets_by_name(each, split) for each, split in zip(given, splits, strict=True)]

    def training_loader(self, dataset: Any) -> StepLoader:
        config = self._config
        loader = StepLoader(
            dataset,
            self._batcher("train"),
            self._context,
            config.loader,
            length=ENDLESS if config.max_time and config.max_length == Length() else config.max_length,
            aggregation_frequency=config.aggregation_frequency,
            shuffle=config.shuffle,
            order=None if is_default(self._recipe, "order") else self._recipe.order,
            drop_last=config.drop_last,
        )
        require_same_stream_length(dataset, loader.is_shared, self._context)
        if config.reproducible and not loader.is_shared:
            why = "Each slot has a stream of its own, so the data depend on the slots."
            raise refusal("reproducible=true", why, "Give all slots the same stream, or use reproducible=false.")
        return loader

    def evaluation_loaders(self, split: str, sets: dict[str, Any], batches: int | None) -> dict[str, StepLoader]:
        context, loading, length = self._context, self._config.loader, Length(batches=batches)
        return {
            name: StepLoader(dataset, self._batcher(split, name), context, loading, length=length)
            for name, dataset in sets.items()
        }

    def _batcher(self, split: str, set_name: str = UNNAMED) -> MicroBatcher:
        recipe, config, context = self._recipe, self._config, self._context
        # With `make_batch`, it is the result that is counted.
        count = count_of(recipe) if self.counted and not make_batch_of(recipe) else None
        sizes = config.global_batch_size, self._micro_batch_size
        return MicroBatcher(*sizes, context.rank, context.size, config.seed, split, recipe.collate, count, set_name)
