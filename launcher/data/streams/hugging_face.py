"""What the streams of Hugging Face's `datasets` need. This module never imports that library.

Such a stream is a chain of stages, and each stage keeps the position of the latest iteration. Streams that were made
from one another, as with `take` and `skip`, share stages. A state that was loaded applies to all later iterations of
the same epoch, and it lacks the examples in a shuffle buffer.
"""

import sys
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
        sys.modules["fsspec.asyn"].reset_lock()  # It would do this in a worker, for remote files.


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
    stages, buffers = [value for _, value in held_objects(stream) if _is(value)], _shuffle_buffers(stream)
    if not buffers or any(_is(stage, "DistributedConfig") for stage in stages):
        return None
    arguments = [value for stage in stages for value in vars(stage).get("kwargs", {}).values()]
    sources = [source for value in arguments for source in (value if isinstance(value, list) else [value])]
    # A table is told apart by its first row.
    samples = [source[:1] if hasattr(source, "to_iterable_dataset") else source for source in sources]
    generators: list[np.random.Generator] = [buffer.generator for buffer in buffers]
    return sorted(map(fingerprint, samples)), [str(generator.bit_generator.state) for generator in generators]
