"""The batches of an indexed dataset, as a function of the seed, the epoch and the sizes. It knows no ranks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.data.seeding import derive_seed

MAX_LISTED_EXAMPLES = 1 << 22  # A list of more indices would take over 32 MiB on each rank.
_ROUNDS = 8
_BLOCK = 1 << 14  # how many indices are computed at a time


@dataclass(frozen=True)
class PlannedBatch:
    """The indices of one batch, and where in the run it starts."""

    epoch: int
    offset: int
    indices: np.ndarray
    parts: list[tuple[int, int]]  # each micro-batch's start and stop in `indices`
    # Only if it is cut by length:
    places: np.ndarray | None = None  # where each of the sorted indices was in the batch
    work: Sequence[float] = ()  # of each part
    owners: Sequence[int] = ()  # the rank of each part, once they are dealt


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState gives the same numbers in every NumPy release, so an old checkpoint resumes in the same order.
    return np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(examples)


class ComputedOrder:
    """A shuffled epoch that needs no memory. A Feistel network maps each place to an index, and no two to the same one.

    The network permutes the numbers below a power of 4. It is applied again to those that are not yet an index.
    This order is part of the checkpoint's format, so it must never change.
    """

    def __init__(self, examples: int, seed: int, epoch: int) -> None:
        self._examples, self._half_bits = examples, np.uint64(((examples - 1).bit_length() + 1) // 2)
        self._keys = [np.uint64(derive_seed(seed, "order", epoch, number) << 32) for number in range(_ROUNDS)]
        self._start, self._block = 0, np.empty(0, np.int64)

    def __getitem__(self, places: slice) -> np.ndarray:
        if not self._start <= places.start <= places.stop <= self._start + len(self._block):
            stop = min(self._examples, max(places.stop, places.start + _BLOCK))
            self._start, self._block = places.start, self._indices(np.arange(places.start, stop, dtype=np.uint64))
        return self._block[places.start - self._start : places.stop - self._start]

    def _indices(self, numbers: np.ndarray) -> np.ndarray:
        pending = np.arange(len(numbers))
        while len(pending):
            numbers[pending] = self._permuted(numbers[pending])
            pending = pending[numbers[pending] >= self._examples]
        return numbers.astype(np.int64)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self._half_bits) - np.uint64(1)
        left, right = numbers >> self._half_bits, numbers & mask
        for key in self._keys:
            left, right = right, left ^ (_mixed(right ^ key) & mask)
        return (left << self._half_bits) | right


def _mixed(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


Order = np.ndarray | ComputedOrder


def plan_epoch(
    order: Order | None, epoch: int, start: int, stop: int, batch_size: int, micro_batch_size: int
) -> Iterator[PlannedBatch]:
    """The batches of the places from `start` up to `stop` in an epoch's order. None stands for the dataset's order."""
    for offset in range(start, stop, batch_size):
        end = min(stop, offset + batch_size)
        indices = np.arange(offset, end) if order is None else order[offset:end]
        yield PlannedBatch(epoch, offset, indices, _parts(len(indices), micro_batch_size))


def plan_own_batches(
    order: np.ndarray, ends: Iterable[int], epoch: int, start: int, stop: int, micro_batch_size: int, shares: int | None
) -> Iterator[PlannedBatch]:
    """`plan_epoch` for batches that end at these places. With `shares`, each is cut into that many parts at most."""
    for end in ends:
        if start < (end := min(int(end), stop)):
            size = math.ceil((end - start) / shares) if shares else micro_batch_size
            yield PlannedBatch(epoch, start, order[start:end], _parts(end - start, size))
            start = end


def _parts(examples: int, size: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*range(0, examples, size), examples]))
