"""Splitting a batch into micro-batches, and collating and counting each of them."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from launcher.data.batches import LocalBatch, MicroBatch
from launcher.data.order import BatchIndices
from launcher.data.seeding import derive_seed, seed_generators
from launcher.errors import TrainingError
from launcher.structure import map_tensors


@dataclass(frozen=True)
class MicroBatcher:
    """Makes this rank's micro-batches. Micro-batch j of a batch belongs to rank j modulo the number of ranks."""

    global_batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    seed: int
    split: str
    collate: Callable[[Any], Any]
    count: Callable[[Any], int] | None  # None counts the examples

    def local_ranges(self, size: int) -> list[range]:
        """This rank's examples in a batch of `size`, as one range per micro-step.

        All ranks have the same number of micro-steps. The range is empty where a rank is idle.
        """
        micro = self.micro_batch_size
        starts = (first + self.rank * micro for first in range(0, size, micro * self.ranks))
        return [range(min(start, size), min(start + micro, size)) for start in starts]

    def reading_seed(self, epoch: int, offset: int) -> int:
        return derive_seed(self.seed, self.split, "read", epoch, offset)

    def make(self, examples: Any, size: int, epoch: int, offset: int) -> MicroBatch | None:
        """Returns None for a micro-batch without items. Its mean is undefined, so it is never run."""
        batch = self.collate(examples)
        count = size if self.count is None else _as_count(self.count(batch))
        seed = derive_seed(self.seed, self.split, "forward", epoch, offset)
        return MicroBatch(batch, count, offset, seed) if count else None

    def read_indexed(self, dataset: Any, batch: BatchIndices) -> LocalBatch:
        """Reads this rank's examples of `batch` from an indexed dataset."""
        micro_batches: list[MicroBatch | None] = []
        taken = 0
        for part in self.local_ranges(len(batch.indices)):
            if not part:
                micro_batches.append(None)
                continue
            offset, indices = batch.offset + part.start, batch.indices[part.start : part.stop].tolist()
            seed_generators(self.reading_seed(batch.epoch, offset))
            get_many = getattr(dataset, "__getitems__", None)
            examples = get_many(indices) if get_many else [dataset[index] for index in indices]
            micro_batches.append(self.make(examples, len(indices), batch.epoch, offset))
            taken += len(indices)
        return LocalBatch(micro_batches, taken)


def _as_count(value: Any) -> int:
    try:
        count = operator.index(value) if not float(value).is_integer() else int(value)
    except (TypeError, ValueError, RuntimeError):
        count = -1
    if count < 0:
        raise TrainingError(
            f"count() returned {value!r}. It must return the number of items: a whole number, 0 or more."
        )
    return count


def collate(examples: Sequence[Any]) -> Any:
    """Torch's `default_collate`, extended to dataclasses and to fields that are None."""
    first = examples[0]
    if first is None and all(example is None for example in examples):
        return None
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        batch = copy.copy(first)
        for field in dataclasses.fields(first):
            object.__setattr__(batch, field.name, collate([getattr(example, field.name) for example in examples]))
        return batch
    if type(first) is dict:
        return {key: collate([example[key] for example in examples]) for key in first}
    if type(first) is tuple and all(len(example) == len(first) for example in examples):
        return [collate(column) for column in zip(*examples, strict=True)]
    return default_collate(examples)  # type: ignore[arg-type]


def count_examples(batch: Any) -> int:
    """The first dimension of the batch's first tensor."""
    sizes: list[int] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes.extend(tensor.shape[:1])
        return tensor

    map_tensors(note, batch)
    return sizes[0] if sizes else len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
