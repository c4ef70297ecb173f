"""What the streams of Hugging Face's `datasets` need. This module never imports that library.

Such a stream is a chain of stages, and each stage keeps the position of the latest iteration. Streams that were made
from one another, as with `take` and `skip`, share stages. A state that was loaded applies to all later iterations of
the same epoch, and it lacks the examples in a shuffle buffer.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from launcher.data.inspection import fingerprint, held_objects
from launcher.torch_private import hide_worker_info

_MODULE = "datasets.iterable_dataset"


def _is(value: Any, name: str | None = None) -> bool:
    """Whether `value` is of the class `name` in the library's module for streams, or of any class in it."""
    return any(kind.__module__ == _MODULE and name in (None, kind.__name__) for kind in type(value).__mro__)


def is_hugging_face(stream: Any) -> bool:
    return _is(stream, "IterableDataset")


def independent_copy(value: Any) -> Any:
    """A copy of the chain of stages, which shares the data and the user's functions with the original."""
    if type(value) is list and any(map(_is, value[:1])):
        return [independent_copy(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.clone()  # the epoch
    if not _is(value):
        return value
    result = object.__new__(type(value))
    vars(result).update({name: independent_copy(part) for name, part in vars(value).items()})
    return result


def keep_order_in_loader_process() -> None:
    """The library shuffles differently when it sees that it is in a DataLoader's worker, so that is hidden from it."""
    if get_worker_info() is not None:
        hide_worker_info()
        if asyn := sys.modules.get("fsspec.asyn"):
            asyn.reset_lock()  # The library would do this in a worker, for remote files.


def forget_loaded_state(stream: Any) -> None:
    """Makes the library's streams inside `stream` start from their beginning again."""
    for _, value in held_objects(stream):
        if is_hugging_face(value):
            value.load_state_dict({})


def _shuffle_buffers(stream: Any) -> list[Any]:
    return [value for _, value in held_objects(stream) if _is(value, "BufferShuffledExamplesIterable")]


def has_shuffle_buffer(stream: Any) -> bool:
    return bool(_shuffle_buffers(stream))


def sources_and_shuffle(stream: Any) -> tuple[list[int], list[str]] | None:
    """Checksums of the files or tables that a shuffled stream reads, and the states of its shuffles' generators.

    None if the stream is not shuffled, or if it is split by node.
    """
    stages, buffers = _stages(stream), _shuffle_buffers(stream)
    if not buffers or is_split_by_node(stream):
        return None
    arguments = [value for stage in stages for value in vars(stage).get("kwargs", {}).values()]
    sources = [source for value in arguments for source in (value if isinstance(value, list) else [value])]
    # A table is told apart by its first row.
    samples = [source[:1] if hasattr(source, "to_iterable_dataset") else source for source in sources]
    generators: list[np.random.Generator] = [buffer.generator for buffer in buffers]
    return sorted(map(fingerprint, samples)), [str(generator.bit_generator.state) for generator in generators]


def _stages(stream: Any) -> list[Any]:
    return [value for _, value in held_objects(stream) if _is(value)]


def _has_stage(stream: Any, *names: str) -> bool:
    return any(_is(stage, name) for stage in _stages(stream) for name in names)


def _generators(stream: Any) -> list[Any]:
    """The bit generators of the stream's shuffles and of its random choices between sources."""
    found = (vars(stage).get("generator") for stage in _stages(stream))
    return [each.bit_generator for each in found if isinstance(each, np.random.Generator)]


def shuffles(stream: Any) -> list[str]:
    return [str(generator.state) for generator in _generators(stream)]


def has_unseeded_generator(stream: Any) -> bool:
    """Without a seed, NumPy takes 128 random bits for one."""

    def is_unseeded(generator: Any) -> bool:
        seed = getattr(getattr(generator, "seed_seq", None), "entropy", None)
        if not isinstance(generator, np.random.PCG64) or not isinstance(seed, int) or seed < 2**64:
            return False
        # Before NumPy 2, the copy of a seeded generator shows such a seed too, but its numbers do not come from that.
        return np.random.PCG64(seed).state["state"]["inc"] == generator.state["state"]["inc"]

    return any(map(is_unseeded, _generators(stream)))


def is_split_by_node(stream: Any) -> bool:
    return _has_stage(stream, "DistributedConfig")


def call_that_counts_examples(stream: Any) -> str | None:
    """The call that made a stage whose result depends on an example's number in the stream."""
    for call, stage in (("take()", "TakeExamplesIterable"), ("skip()", "SkipExamplesIterable")):
        if _has_stage(stream, stage):
            return call
    return "with_indices=True" if any(vars(stage).get("with_indices") for stage in _stages(stream)) else None


def is_read_by_file(stream: Any) -> bool:
    """Whether the stream has a shuffle buffer, and gives the same examples if it is read a few files at a time."""
    if not is_hugging_face(stream) or not has_shuffle_buffer(stream) or call_that_counts_examples(stream):
        return False
    # A shuffle has a stage that takes turns between the files, and that one reads each of them to its end.
    turns = (stage for stage in _stages(stream) if _is(stage, "CyclingMultiSourcesExamplesIterable"))
    reads_all = all(stage.stopping_strategy == "all_exhausted_without_replacement" for stage in turns)
    return reads_all and not _has_stage(stream, "RepeatExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable")


def parts(stream: Any, epoch: int, first: int, shuffled_files: int, seed: int) -> Iterator[Any]:
    """Streams that together give one epoch, from number `first` on.

    A shuffle buffer cannot be saved. So a stream with one is read `shuffled_files` at a time, or as many as its shuffle
    mixes if that is more. The buffer is empty between those parts, whose order comes from `seed`.
    """
    size = max(shuffled_files, *(vars(stage).get("max_input_shards", 0) for stage in _stages(stream)))
    count = math.ceil(stream.num_shards / size) if is_read_by_file(stream) else 1
    for number in np.random.RandomState(seed).permutation(count)[first:].tolist():
        part = independent_copy(stream.shard(count, number) if count > 1 else stream)
        part.set_epoch(epoch)
        yield part
