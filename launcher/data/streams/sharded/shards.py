"""Getting a stream's shards, from its `shard` method or from the recipe. Streams that this would change are refused."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.data.micro_batches import MicroBatcher
from launcher.data.named_sets import datasets_by_name
from launcher.data.position import has_state
from launcher.data.seeding import seed_generators
from launcher.data.streams import hugging_face, is_stream
from launcher.data.streams.sharded import web_dataset
from launcher.data.streams.sharing import check_stream
from launcher.distributed.context import Context
from launcher.errors import Problem, Refusal, refusal

_OR_SHARED = "or use loader.streams=shared."


@dataclass(frozen=True)
class Shards:
    """This rank's shards of one dataset, by their index. `make(index)` gives a new object for a shard."""

    own: dict[int, Any]
    make: Callable[[int], Any]
    is_from_recipe: bool = False

    def for_one_pass(self, index: int) -> Any:
        """A stream with state may go on where it stopped, so each pass over it gets a new object."""
        stream = self.own[index]
        return self.make(index) if has_state(stream) and not hugging_face.is_hugging_face(stream) else stream


def own_indices(batcher: MicroBatcher) -> range:
    return range(batcher.rank, batcher.micro_batches_per_batch, batcher.ranks)


def too_few_files(batcher: MicroBatcher, fact: str) -> Problem:
    count = batcher.micro_batches_per_batch
    return Problem(
        f"{batcher.dataset_name} has too few files for {count} shards",
        f"{fact} Each of a batch's {count} micro-batches needs a shard of its own.",
        f"Split the data into {count} files or more, raise micro_batch_size, {_OR_SHARED}",
    )


def shards_of(stream: Any, batcher: MicroBatcher, context: Context) -> Shards | None:
    """The shards that `stream.shard` gives. None for data to evaluate on that cannot be sharded, after a note."""
    check_stream(stream, batcher.dataset_name)
    check_shuffles(stream, batcher.dataset_name)
    if problem := _why_not_to_shard(stream, batcher):
        _refuse_if_training(problem, batcher, context)
        return None
    if hugging_face.is_hugging_face(stream) and len(set(context.gather(str(hugging_face.shuffles(stream))))) > 1:
        why = "The slots would deal out its files differently, so some would be read twice and others never."
        fix = "Give the shuffle a seed that is the same on all ranks, as in shuffle(seed=0)."
        raise refusal(f"{batcher.dataset_name} is shuffled differently on each slot", why, fix)

    def make(index: int) -> Any:
        seed_generators(batcher.seed)
        # A `shard` method may change its stream, and return that.
        original = stream if hugging_face.is_hugging_face(stream) else copy.copy(stream)
        return original.shard(batcher.micro_batches_per_batch, index)

    return Shards({index: make(index) for index in own_indices(batcher)}, make)


def shards_from_recipe(dataset: Callable[..., Any], batcher: MicroBatcher, context: Context) -> dict[str, Any]:
    """The datasets of a split by name, from `dataset(split, num_shards, index)`. Each stream is a `Shards`.

    An indexed dataset, or data to evaluate on that have too few files, are asked for again as a single shard.
    """
    split, count = batcher.split, batcher.micro_batches_per_batch

    def call(index: int, num_shards: int = count) -> dict[str, Any]:
        # All shards get the same seed, so the recipe may shuffle its list of files before it takes a shard's.
        seed_generators(batcher.seed)
        return datasets_by_name(dataset(split, num_shards=num_shards, index=index), split)

    own, failure = {}, None
    for index in own_indices(batcher):
        try:
            own[index] = call(index)
        except IndexError as error:  # Hugging Face's `shard` and WebDataset raise this for an empty list of files.
            if index == 0:
                raise
            failure = f"For index={index} it raised IndexError: {error}."
    kinds = [{name: is_stream(each) for name, each in sets.items()} for sets in own.values()]
    failures, kinds_of_ranks = zip(*context.gather((failure, kinds)), strict=True)
    first, *others = (each for of_rank in kinds_of_ranks for each in of_rank)
    if any(failures) or any(other != first for other in others):
        fact = next(filter(None, failures), "It does not return the same kind of data for every index.")
        _refuse_if_training(too_few_files(batcher, fact), batcher, context)
        return call(0, num_shards=1)
    whole = {} if all(first.values()) else call(0, num_shards=1)

    def shards(name: str) -> Shards:
        streams = {index: sets[name] for index, sets in own.items()}
        return Shards(streams, lambda index: call(index)[name], is_from_recipe=True)

    return {name: shards(name) if is_a_stream else whole[name] for name, is_a_stream in first.items()}


def check_shuffles(stream: Any, name: str) -> None:
    """Refuses a stream whose examples, or their order, depend on the process that reads it."""
    if hugging_face.is_split_by_node(stream):
        why = "Its shards would be split again, and the examples of the other ranks would be lost."
        fix = "Remove split_dataset_by_node, or use loader.streams=per_slot."
        raise refusal(f"{name} is already split by rank", why, fix)
    if hugging_face.has_unseeded_generator(stream):
        fix = "Give shuffle and interleave_datasets a seed below 2**64, as in shuffle(seed=0)."
    elif web_dataset.has_unseeded_shuffle(stream):
        fix = "Use .shuffle(1000, rng=random) with Python's random module, and leave out resampled=True."
    else:
        return
    why = "Each process would get another order, so examples would be repeated and missed."
    raise refusal(f"{name} is shuffled without a seed", why, fix)


def _why_not_to_shard(stream: Any, batcher: MicroBatcher) -> Problem | None:
    name = batcher.dataset_name
    if not callable(getattr(stream, "shard", None)):
        fix = f"Give it shard(num_shards, index), define dataset(self, split, num_shards, index), {_OR_SHARED}"
        return Problem(f"{name} cannot be sharded", f"A {type(stream).__name__} has no shard method.", fix)
    if not hugging_face.is_hugging_face(stream):
        return None
    if call := hugging_face.call_that_counts_examples(stream):
        why = f"Each shard would count its own examples, so {call} would pick other ones."
        return Problem(f"{name} uses {call}", why, f"Choose the examples by their files or by a field, {_OR_SHARED}")
    if stream.num_shards < batcher.micro_batches_per_batch:
        return too_few_files(batcher, f"It has {stream.num_shards}.")
    return None


def _refuse_if_training(problem: Problem, batcher: MicroBatcher, context: Context) -> None:
    """Metrics do not depend on how the data are shared, and data to evaluate on are often a single small file."""
    if batcher.split == "train":
        raise Refusal(problem)
    context.note(f"{problem.what}. {problem.why} So it is read without shards.")
