"""The order in which an indexed dataset is read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from launcher.data.position import Position
from launcher.data.seeding import derive_seed


@dataclass(frozen=True)
class BatchIndices:
    """The indices of one batch, for all ranks, and where in the run the batch starts."""

    epoch: int
    offset: int
    indices: np.ndarray


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState gives the same numbers in every NumPy release, so an old checkpoint resumes in the same order.
    return np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(examples)


def batch_indices(
    start: Position, epoch_size: int, batch_size: int, order_of: Callable[[int], np.ndarray] | None, records: int | None
) -> Iterator[BatchIndices]:
    """The batches from `start` on, until `records` examples are used, or without end if that is None.

    `order_of(epoch)` gives the indices, of which the first `epoch_size` are used. None counts up from 0.
    """
    epoch, offset = start.epoch, start.offset
    while records != 0:
        order = order_of(epoch) if order_of else None
        while offset < epoch_size and records != 0:
            size = min(batch_size, epoch_size - offset, records or epoch_size)
            indices = np.arange(offset, offset + size) if order is None else order[offset : offset + size]
            yield BatchIndices(epoch, offset, indices)
            offset += size
            records = records and records - size
        epoch, offset = epoch + 1, 0
