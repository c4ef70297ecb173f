"""Building the loaders of a recipe's datasets."""

from launcher.config.schema import Config
from launcher.data.micro_batches import MicroBatcher
from launcher.data.recipe_data import RecipeData
from launcher.data.seeding import seed_generators
from launcher.data.step_loader import StepLoader
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.training.consistency.nodes import require_same_data, require_same_stream_length
from launcher.training.recipe import Recipe, is_default
from launcher.training.settings import Settings


def build_data(recipe: Recipe, config: Config, settings: Settings, context: Context) -> RecipeData:
    seed_generators(config.seed)
    train_set, validation_set = recipe.dataset("train"), recipe.dataset("validation")
    for split, dataset in (("train", train_set), ("validation", validation_set)):
        require_same_data(split, dataset, config.loader.workers, context)
    if train_set is None:
        raise refusal('dataset("train") returned None', "There is nothing to train on.", "Return a dataset.")
    if validation_set is None and config.early_stop.patience:
        why = 'Patience counts validations, and dataset("validation") returned None.'
        raise refusal(f"early_stop.patience={config.early_stop.patience}", why, "Return a dataset there.")

    def batcher(split: str) -> MicroBatcher:
        count = None if is_default(recipe, "count") else recipe.count
        sizes = config.global_batch_size, settings.micro_batch_size
        return MicroBatcher(*sizes, context.rank, context.size, config.seed, split, recipe.collate, count)

    train = StepLoader(
        train_set,
        batcher("train"),
        context,
        config.loader,
        length=config.max_length,
        aggregation_frequency=config.aggregation_frequency,
        shuffle=config.shuffle,
        drop_last=config.drop_last,
    )
    require_same_stream_length(train_set, train.is_shared, context)
    if config.reproducible and not train.is_shared:
        why = "Each slot has a stream of its own, so the data depend on the slots."
        raise refusal("reproducible=true", why, "Give all slots the same stream, or use reproducible=false.")
    if validation_set is None:
        return RecipeData(train, None, context)
    return RecipeData(train, StepLoader(validation_set, batcher("validation"), context, config.loader), context)
