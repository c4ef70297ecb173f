"""A summary of some examples of a dataset, by which two processes can tell whether they have the same data."""

import math
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import TensorDataset

from launcher.data.dataset_state import keeping_state
from launcher.data.inspection import find_generators
from launcher.data.micro_batches import examples_at
from launcher.data.prefetch import map_ahead
from launcher.data.seeding import preserving_generators, seed_generators, seeding_too
from launcher.data.streams import is_stream

T = TypeVar("T")

# A slow dataset gives fewer examples. Only those that both summaries have are compared.
_EXAMPLES, _SECONDS = 64, 0.5
_MAX_ELEMENTS, _MAX_NUMBERS = 1 << 16, 16  # per array, and per example
_TOLERANCE = 1e-3  # Different CPUs may round a transform differently.
_READS_OF_A_SUSPECT = 8
_ABSOLUTE_PATH = re.compile(r"/\S*[^\s/]")

# A checksum of all that must be equal, and then the numbers that must be close.
ExampleSummary = list[float]


@dataclass(frozen=True)
class DatasetSummary:
    """The field names are stored in checkpoints."""

    size: str
    examples: dict[str, ExampleSummary] = field(default_factory=dict)  # by index
    random: int = 0  # how many were left out, since they gave other values when they were read again
    whole: int | None = None  # a checksum of the labels and other whole numbers, if the dataset is a table of tensors


@dataclass(frozen=True)
class Sampler:
    """Reads examples for a summary. `collate` is applied to each, if it is given."""

    dataset: Any
    workers: int = 0
    collate: Callable[[Any], Any] | None = None

    def summary(self) -> DatasetSummary:
        if is_stream(self.dataset):
            return DatasetSummary("a stream")
        return read_aside(self._summary, self.dataset, self.workers)

    def difference(self, own: DatasetSummary, other: DatasetSummary) -> str | None:
        """Names what differs between this dataset, whose summary is `own`, and another one of the same size."""
        both = (index for index in own.examples if index in other.examples)
        suspects = {
            index: other.examples[index] for index in both if not _is_close(own.examples[index], other.examples[index])
        }
        changed = read_aside(partial(self._without_random, suspects), self.dataset, self.workers) if suspects else []
        # A transform that is random only at times may have given the same unusual value twice.
        if changed and 4 * len(changed) > own.random + other.random:
            return f"Example {min(changed)}"
        return "An example" if own.whole != other.whole and None not in (own.whole, other.whole) else None

    def _summary(self) -> DatasetSummary:
        size, deadline = len(self.dataset), time.monotonic() + _SECONDS
        # Both ends come first. Steps of the golden ratio then cover the dataset evenly, wherever they stop.
        spread = (size * (number * 2654435769 % 2**32) >> 32 for number in range(1, _EXAMPLES - 1))
        indices = dict.fromkeys([0, size - 1, *(spread if size > _EXAMPLES else range(size))] if size else [])
        examples, random = {}, 0
        for number, index in enumerate(indices):
            if number > 1 and time.monotonic() > deadline:
                break
            first, second = self._read(index), self._read(index)
            if first and second and _is_close(first, second):
                examples[str(index)] = first
            elif first or second:
                random += 1
        return DatasetSummary(f"{size} examples", examples, random, _checksum_of_labels(self.dataset))

    def _without_random(self, suspects: dict[str, ExampleSummary]) -> list[int]:
        changed, deadline = [], time.monotonic() + _SECONDS
        for index, theirs in suspects.items():
            first, *others = (self._read(int(index)) or theirs for _ in range(_READS_OF_A_SUSPECT))
            if not _is_close(first, theirs) and all(_is_close(first, other) for other in others):
                changed.append(int(index))
            if changed and time.monotonic() > deadline:
                break
        return changed

    def _read(self, index: int) -> ExampleSummary | None:
        seed_generators(index % 2**32)
        with suppress(Exception):  # It may need what a hook prepares. If the data are at fault, training shows that.
            examples = examples_at(self.dataset, [index])
            return _summarize([examples, self._collated(examples)])
        return None

    def _collated(self, examples: Any) -> Any:
        with suppress(Exception):  # It may need more examples than one.
            return self.collate and self.collate(examples)
        return None


def read_aside(read: Callable[[], T], dataset: Any, workers: int) -> T:
    """Calls a function that reads examples, so that training goes on as it would without that.

    With loader workers it runs in one too. A dataset may open a file on its first use, which workers must not share.
    """
    is_indexed = not is_stream(dataset)
    generators = find_generators({"dataset": dataset})
    with (
        preserving_generators(torch.device("cpu")),
        seeding_too(generators),
        keeping_state(dataset if is_indexed else None),
    ):
        return next(map_ahead(lambda _: read(), [None], min(workers, 1), False))


def leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    """The arrays, texts and other single values in an example. Tensors and lists of numbers come as arrays."""
    if (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    ):
        value = value.detach().cpu()
        yield (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    elif isinstance(value, np.ndarray | np.generic | int | float) or hasattr(type(value), "__array_interface__"):
        yield value if isinstance(value, str | bytes) else np.asarray(value)
    elif isinstance(value, list | tuple) and value and set(map(type, value)) in ({int}, {float}):
        yield np.asarray(value)
    elif depth and (parts := _parts(value)) is not None:
        for part in parts:
            yield from leaves(part, depth - 1)
    else:
        yield value


def _parts(value: Any) -> Any:
    if is_dataclass(value):
        return [getattr(value, each.name, None) for each in fields(value)]
    if hasattr(type(value), "to_dict") and not isinstance(value, Mapping):  # such as a graph, or a row of a table
        value = value.to_dict()
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    return value if isinstance(value, list | tuple) else None


def _summarize(example: Any) -> ExampleSummary:
    exact, numbers = 0, []
    for leaf in leaves(example):
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            exact = zlib.crc32(ascii(_lasting_part(leaf)).encode(), exact)
            continue
        values, exact = leaf.flat[:: leaf.size // _MAX_ELEMENTS + 1], zlib.crc32(str(leaf.shape).encode(), exact)
        is_small = leaf.size == 1 and abs(leaf.item()) < 0.1 / _TOLERANCE  # So 1 equals 1.0, and still differs from 2.
        if is_small or leaf.dtype.kind == "f" or (leaf.dtype == np.uint8 and leaf.ndim > 1):  # Images are rounded too.
            values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
            # Each place and each sign has its own weight, and no two terms cancel out.
            weights = 1 + np.arange(len(values)) * 0.618034 % 1
            numbers.append(float(((np.abs(values) + values / 2) * weights).sum()))
        else:
            exact = zlib.crc32(values.astype(np.int64).tobytes(), exact)
    return [exact, *(sum(numbers[start::_MAX_NUMBERS]) for start in range(min(len(numbers), _MAX_NUMBERS)))]


def _lasting_part(leaf: Any) -> str | bytes:
    """Of an absolute path, only the name counts. Each job or rank may have its copy of the data in another folder."""
    if isinstance(leaf, str) and _ABSOLUTE_PATH.fullmatch(leaf):
        return leaf.rpartition("/")[2]
    return leaf if isinstance(leaf, str | bytes) else type(leaf).__name__


def _checksum_of_labels(dataset: Any) -> int | None:
    if type(dataset) is not TensorDataset:
        return None
    labels = (each for each in dataset.tensors if each.dtype == torch.int64 and each.numel() <= 1 << 20)
    return zlib.crc32(b"".join(each.to_dense().cpu().numpy().tobytes() for each in labels))


def _is_close(first: ExampleSummary, second: ExampleSummary) -> bool:
    close = (math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=1e-6) for pair in zip(first[1:], second[1:], strict=True))
    return first[0] == second[0] and len(first) == len(second) and all(close)
