"""Micro-batches: making them, counting them and moving them."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from launcher.data.seeding import derive_seed
from launcher.errors import TrainingError
from launcher.structure import map_tensors


@dataclass(frozen=True)
class MicroBatch:
    batch: Any
    count: int
    offset: int  # of its first example, within the epoch
    seed: int

    def pin_memory(self) -> "MicroBatch":
        return dataclasses.replace(self, batch=map_tensors(_pin, self.batch))

    def on(self, device: torch.device) -> Any:
        if device.type == "cpu":
            return self.batch
        moved = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), self.batch)
        # A batch class that hides its tensors, such as a graph, moves itself.
        return moved.to(device) if moved is self.batch and hasattr(moved, "to") else moved


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.device.type == "cpu" and tensor.layout == torch.strided else tensor


@dataclass(frozen=True)
class Cutter:
    """Cuts batches into micro-batches and deals them: the j-th goes to rank j modulo the ranks."""

    global_batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    seed: int
    split: str
    collate: Callable[[Any], Any]
    count: Callable[[Any], int] | None

    def turns(self, size: int) -> list[range]:
        """This rank's part of a batch, turn by turn. All ranks have as many turns; an idle one is empty."""
        micro = self.micro_batch_size
        starts = (turn + self.rank * micro for turn in range(0, size, micro * self.ranks))
        return [range(min(start, size), min(start + micro, size)) for start in starts]

    def reading_seed(self, epoch: int, offset: int) -> int:
        return derive_seed(self.seed, self.split, "read", epoch, offset)

    def pack(self, examples: Any, size: int, epoch: int, offset: int) -> MicroBatch | None:
        """None for a micro-batch of no items: its mean is undefined, so it is never run."""
        batch = self.collate(examples)
        count = size if self.count is None else _as_count(self.count(batch))
        seed = derive_seed(self.seed, self.split, "forward", epoch, offset)
        return MicroBatch(batch, count, offset, seed) if count else None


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
    """Torch's collation, which also goes through dataclasses and passes None along."""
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
