"""Building the loaders of a recipe's datasets."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import Subset

from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.build.adapter import Adapter
from launcher.build.splits import Sets, Splits
from launcher.checks import same_data
from launcher.checks.same_data import GIVE_A_SEED, DataRecord
from launcher.config.schema import ENDLESS, Config, Length
from launcher.config.targets import arguments_of
from launcher.data.batch_sizes import EARLIER_BATCHES
from launcher.data.by_length import ByLength
from launcher.data.micro_batches import MicroBatcher
from launcher.data.named_sets import UNNAMED, dataset_name
from launcher.data.position import OR_ALLOW_CHANGES, ReadingProgress
from launcher.data.recipe_data import RecipeData
from launcher.data.sample import Sampler
from launcher.data.seeding import derive_seed
from launcher.data.step_loader import StepLoader
from launcher.data.streams import is_stream
from launcher.data.streams.sharded.shards import shards_from_recipe
from launcher.data.streams.sharing import digest_of_start, stream_per_slot
from launcher.distributed.context import Context
from launcher.distributed.slots import seeming_to_be
from launcher.engine.settings import Settings
from launcher.errors import refusal

_QUICK_SECONDS = 0.25  # A `dataset` that takes longer is not called again for a check.

SavedLoader = Mapping[str, Any] | None  # the training loader's state in the run's checkpoint


def build_data(
    recipe: Recipe, config: Config, settings: Settings, context: Context, saved: SavedLoader = None
) -> RecipeData:
    """The loaders of the training data and of the validation sets. It does not load `saved`."""
    # A run from before the record existed has made its validation data with the numbers after the training split's.
    before = _record_in(saved) or DataRecord(validation_draws_on=True if saved else None)
    size, shares = settings.micro_batch_size, None
    if config.micro_batch_size is None:
        shares = (saved or {}).get("shares") or config.most_slots(context.size)
        size = math.ceil(config.global_batch_size / shares)
    builder = _Builder(recipe, config, size, context, before)
    train_sets, validation_sets = builder.datasets("train", "validation")
    if not train_sets:
        raise refusal('dataset("train") returned None', "There is nothing to train on.", "Return a dataset.")
    if not validation_sets and config.early_stop.patience:
        why = 'Patience counts validations, and dataset("validation") returned None.'
        raise refusal(f"early_stop.patience={config.early_stop.patience}", why, "Return a dataset there.")
    train = builder.training_loader(train_sets[UNNAMED], shares)
    train.find_other_epochs(saved)
    _say_cut(train, config, context)
    if saved and EARLIER_BATCHES in saved:
        train.set_earlier_batches(saved[EARLIER_BATCHES])
    train.more_state["data"] = builder.record.to_json()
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
    saved: SavedLoader = None,
) -> dict[str, StepLoader]:
    """The loaders of one split by the names of its sets, to be read with `one_epoch`.

    A single dataset has the name `UNNAMED`. The dict is empty if `dataset(split)` returns None. With `batches`, only
    that many batches of each set are read. Without `counted`, a micro-batch's count is its number of examples.
    """
    before = _record_in(saved)
    if before is None or before.settings != _settings_of_data(config):  # The user has asked for other data.
        before = DataRecord()
    builder = _Builder(recipe, config, settings.micro_batch_size, context, before)
    builder.counted = counted
    (sets,) = builder.datasets(split)
    return builder.evaluation_loaders(split, sets, batches)


def _say_cut(train: StepLoader, config: Config, context: Context) -> None:
    """Says where the cut is not what the config, and so the banner, would suggest."""
    if train.own_batches and context.rank == 0:
        cut = "" if train.size_in_use or train.micro_batch_tokens else " A micro-batch is a slot's share of its batch."
        print(f"order() gives the batches, {train.own_batches:,} in epoch 0, in place of global_batch_size.{cut}")
    if config.micro_batch_tokens and not train.micro_batch_tokens and train.size_in_use and context.rank == 0:
        print(f"The recipe does not cut these data by length, so micro_batch_size is {train.size_in_use}.")


def _record_in(saved: SavedLoader) -> DataRecord | None:
    return DataRecord.from_json(saved["data"]) if saved and "data" in saved else None


def _settings_of_data(config: Config) -> int:
    """It has few bits, since these keys may hold secrets."""
    keys = [arguments_of(config.recipe), config.env_set, config.seed]
    return derive_seed(json.dumps(keys, sort_keys=True, default=str, skipkeys=True)) % 2**16


def _named(split: str, sets: Sets) -> Sets:
    return {dataset_name(split, name): dataset for name, dataset in sets.items()}


def make_batch_of(recipe: Recipe, context: Context | None = None) -> Callable[[Any, Any], Any] | None:
    return None if is_default(recipe, "make_batch") else recipe.make_batch


def count_of(recipe: Recipe) -> Callable[[Any], float] | None:
    return None if is_default(recipe, "count") else recipe.count


class _Builder:
    """Asks a recipe for its datasets, and makes their loaders. All ranks must make the same calls."""

    counted = True  # by the recipe's `count`, if it has one

    def __init__(
        self, recipe: Recipe, config: Config, micro_batch_size: int, context: Context, before: DataRecord
    ) -> None:
        self._recipe, self._config, self._micro_batch_size, self._context = recipe, config, micro_batch_size, context
        if config.micro_batch_tokens and is_default(recipe, "lengths"):
            why = f"{type(recipe).__name__} does not define lengths, so the tokens of its examples are not known."
            fix = "Add lengths(self, dataset), which returns one length for each example. Or use micro_batch_size."
            raise refusal(f"micro_batch_tokens={config.micro_batch_tokens}", why, fix)
        self.record = before  # until `datasets` has made that of today's data
        of_shard = [
            each
            for name, each in inspect.signature(recipe.dataset).parameters.items()
            if name in ("num_shards", "index")
        ]
        self._is_by_shard = len(of_shard) == 2 and config.loader.streams == "sharded"
        dataset: Callable[..., Any] = recipe.dataset
        if len(of_shard) == 2 and any(each.default is each.empty for each in of_shard):
            dataset = partial(dataset, num_shards=1, index=0)
        self._splits = Splits(dataset, config.seed, config.loader.workers, context, before.validation_draws_on)

    def datasets(self, *splits: str) -> list[Sets]:
        """The datasets of each split, by name. `splits` is one split, or "train" and "validation"."""
        context, by_split = self._context, self._ask_recipe(splits)
        may_differ = context.slots > context.size == 1 and self._config.loader.streams == "auto"
        if may_differ and (own := self._starts_of_streams(splits, by_split)):
            # The only worker has no other rank to compare its streams with, so it reads what rank 1 would read.
            with seeming_to_be(1, context.slots):
                other = self._starts_of_streams(splits, self._ask_recipe(splits))
            if differing := [name for name in own if own[name] != other.get(name)]:
                raise stream_per_slot(differing[0], context)
            by_split = self._ask_recipe(splits)  # The recipe may keep what it has returned last.
        # Examples may depend on the progress, so they are always compared as they are before the first step.
        with ReadingProgress(current_run(), 1).at(-1, 0):
            self._check(
                {name: each for pair in zip(splits, by_split, strict=True) for name, each in _named(*pair).items()}
            )
            if len(splits) == 2 and context.size == 1 and not self._is_by_shard:
                self._require_seeded_split(by_split[1])
        return by_split

    def _check(self, datasets: Sets) -> None:
        config, context, workers = self._config, self._context, self._config.loader.workers
        now = same_data.require_same_on_ranks(datasets, workers, self._recipe.collate, context)
        if self.record.summaries and not config.allow_changed_data:
            before, train = dict(self.record.summaries), dataset_name("train")
            if train in now and train in before and now[train].size != before[train].size:
                before = {}  # The loader refuses that, and `allow_changed_data` would not help.
            same_data.require_unchanged(same_data.first_change(datasets, now, before, workers), context)
        self.record = DataRecord(now, self._splits.validation_draws_on, _settings_of_data(config))

    def _require_seeded_split(self, sets: Sets) -> None:
        """A single rank has no other to compare its data with, so it asks for the validation data twice."""
        indexed, workers = [each for each in sets.values() if not is_stream(each)], self._config.loader.workers
        is_worth_it = self._splits.seconds < _QUICK_SECONDS or any(isinstance(each, Subset) for each in indexed)
        if indexed and is_worth_it and not self._config.allow_changed_data:
            again = _named("validation", self._splits.validation_again() or {})
            now = {name: Sampler(each, workers).summary() for name, each in again.items()}
            if same_data.first_change(again, now, self.record.summaries, workers):
                why = "If each call splits the data anew, validation examples are among the training examples."
                fix = f"{GIVE_A_SEED} {OR_ALLOW_CHANGES}"
                raise refusal(f"{dataset_name('validation')} gives other examples in each call", why, fix)

    def _starts_of_streams(self, splits: tuple[str, ...], by_split: list[dict[str, Any]]) -> dict[str, bytes]:
        return {
            dataset_name(split, name): digest_of_start(dataset, self._batcher(split, name))
            for split, sets in zip(splits, by_split, strict=True)
            for name, dataset in sets.items()
            if is_stream(dataset)
        }

    def _ask_recipe(self, splits: tuple[str, ...]) -> list[Sets]:
        if self._is_by_shard:
            return [shards_from_recipe(self._recipe.dataset, self._batcher(split), self._context) for split in splits]
        return self._splits.for_training() if len(splits) == 2 else [self._splits.alone(*splits)]

    def training_loader(self, dataset: Any, shares: int | None) -> StepLoader:
        config = self._config
        loader = StepLoader(
            dataset,
            replace(self._batcher("train"), shares=shares),
            self._context,
            config.loader,
            length=ENDLESS if config.max_time and config.max_length == Length() else config.max_length,
            aggregation_frequency=config.aggregation_frequency,
            shuffle=config.shuffle,
            order=None if is_default(self._recipe, "order") else self._recipe.order,
            drop_last=config.drop_last,
            progress=current_run(),
            ends_step_with_epoch=isinstance(self._recipe, Adapter),
        )
        same_data.require_same_stream_length(dataset, loader.is_shared, self._context)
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
        tokens = config.micro_batch_tokens
        in_rounds = split == "train" and bool(config.reproducible or config.shard_model)
        return MicroBatcher(
            *sizes,
            context.rank,
            context.size,
            config.seed,
            split,
            recipe.collate,
            count,
            set_name,
            config.allow_changed_data,
            by_length=ByLength(tokens, recipe.lengths, in_rounds) if tokens else None,
            collate_is_default=is_default(recipe, "collate"),
        )
