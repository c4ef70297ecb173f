"""What the launcher takes from Lightning's loaders."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from launcher.config.lightning import OF_THE_LOADER
from launcher.config.schema import Config
from launcher.data.forking import CheckedForks
from launcher.data.micro_batches import examples_at
from launcher.data.prefetch import map_ahead
from launcher.data.seeding import seed_generators
from launcher.errors import refusal
from launcher.recipes.from_lightning.worker_init import dataset_of

Task = tuple[int, Any]  # a batch's number and its indices

_WHAT = "train_dataloader()"


def loaders_in(given: Any, hook: str) -> list[DataLoader]:
    """For a hook that may return several."""
    listed = list(given.values()) if isinstance(given, Mapping) else given
    loaders = [] if given is None else list(listed) if isinstance(listed, list | tuple) else [given]
    for each in loaders:
        if not isinstance(each, DataLoader):
            why = "recipe=lightning needs the dataset of a torch DataLoader."
            raise refusal(f"{hook}() gave a {type(each).__name__}", why, "Return a DataLoader.")
    return loaders


def single_loader(given: Any, hook: str) -> DataLoader:
    """For a loader whose batches the launcher makes."""
    if not isinstance(given, DataLoader):
        why = "recipe=lightning takes one torch DataLoader there."
        raise refusal(f"{hook}() gave a {type(given).__name__}", why, "Join the datasets, and return one DataLoader.")
    if _has_own_loop(given):
        why = "The launcher makes the batches from its dataset, and would not call that."
        raise refusal(f"{type(given).__name__}.__iter__ in {hook}()", why, "Return a plain DataLoader.")
    return given


def tasks_of(loader: DataLoader, config: Config) -> list[Task] | None:
    """For a validation. None if only the loader itself can make its batches."""
    if is_stream(loader) or loader.batch_sampler is None or _has_own_loop(loader):
        return None
    return list(islice(enumerate(loader.batch_sampler), config.validate.batches))


def batches_of(loader: DataLoader, config: Config, seed: Callable[[int], int], tasks: list[Task] | None) -> Iterator:
    """A validation's batches with their numbers. `seed` gives each its seed, so that it is the same in any process."""
    if tasks is None:
        if loader.num_workers and loader.multiprocessing_context is None:
            loader.multiprocessing_context = CheckedForks()
        return enumerate(islice(loader, config.validate.batches))
    dataset = dataset_of(loader, config.seed)

    def read(task: Task) -> Any:
        seed_generators(seed(task[0]))
        return task[0], loader.collate_fn(examples_at(dataset, list(task[1])))

    return map_ahead(read, tasks, min(len(tasks), config.loader.workers or loader.num_workers), pin=False)


def _has_own_loop(loader: DataLoader) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def own_batch_sampler(loader: DataLoader) -> Any:
    """None if consecutive indices of a sampler form the batches."""
    return None if type(loader.batch_sampler) is BatchSampler else loader.batch_sampler


def batch_size_of(loader: DataLoader, config: Config) -> int:
    """The job's `global_batch_size`. It also refuses the keys that this loader cannot follow."""
    given = config.global_batch_size
    if is_stream(loader) and config.aggregation_frequency > 1:
        why = "Lightning ends a step with the epoch, and a stream does not tell that in time."
        fix = "Use a larger global_batch_size with micro_batch_size instead."
        raise refusal(f"aggregation_frequency={config.aggregation_frequency} with an IterableDataset", why, fix)
    sampler = own_batch_sampler(loader) or _sampler_of(loader)
    if not (config.shuffle or is_stream(loader) or type(sampler) in (RandomSampler, SequentialSampler)):
        why = f"The order is that of the loader's {type(sampler).__name__}."
        raise refusal("shuffle=false", why, "Leave it out, or change that sampler.")
    if type(loader.batch_sampler) is BatchSampler:
        return given or loader.batch_sampler.batch_size
    # The batches are fixed. Without a batch sampler, each example is a batch.
    size = 1 if loader.batch_sampler is None else getattr(loader.batch_sampler, "batch_size", Config.global_batch_size)
    if given not in (OF_THE_LOADER, size) or config.drop_last:
        what = "drop_last=true" if config.drop_last else f"global_batch_size={given}"
        raise refusal(what, f"{_WHAT} makes its own batches, so that would have no effect.", "Leave it out.")
    return size


def drops_last(loader: DataLoader) -> bool:
    return type(loader.batch_sampler) is BatchSampler and loader.batch_sampler.drop_last


def _sampler_of(loader: DataLoader) -> Any:
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else loader.sampler


def set_epoch(loader: DataLoader, epoch: int) -> None:
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    for sampler in {id(each): each for each in samplers if callable(getattr(each, "set_epoch", None))}.values():
        sampler.set_epoch(epoch)  # type: ignore[union-attr]


def order_of(loader: DataLoader, config: Config, dataset: Any, epoch: int) -> Iterable[Any]:
    """The loader's `Recipe.order`."""
    set_epoch(loader, epoch)
    if (batches := own_batch_sampler(loader)) is not None:
        return batches
    sampler = _sampler_of(loader)
    is_in_order = type(sampler) is SequentialSampler or not config.shuffle
    return np.arange(len(sampler)) if is_in_order else sampler


def batches_per_epoch(loader: DataLoader, config: Config) -> float:
    """Infinite if the length is not known, as in Lightning."""
    try:
        if own_batch_sampler(loader) is not None:
            return len(loader)
        examples = len(loader.dataset if is_stream(loader) else _sampler_of(loader))  # type: ignore[arg-type]
    except TypeError:
        return float("inf")
    whole, rest = divmod(examples, config.global_batch_size or loader.batch_size or 1)
    return whole + bool(rest and not (config.drop_last or drops_last(loader)))
