"""Splitting a batch into micro-batches, and collating and counting each of them."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from launcher.data.batch_sizes import EarlierBatches
from launcher.data.batches import Batch, LocalBatch, MicroBatch
from launcher.data.by_length import ByLength
from launcher.data.examples import UNKNOWN, Examples
from launcher.data.named_sets import UNNAMED, dataset_name
from launcher.data.plan import PlannedBatch
from launcher.data.position import ReadingProgress
from launcher.data.seeding import derive_seed, seed_generators, seeding_too
from launcher.errors import TrainingError
from launcher.structure import copy_batch, map_tensors

_NUMPY_DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)


@dataclass(frozen=True)
class MicroBatcher:
    """Makes this rank's micro-batches. Micro-batch j of a batch belongs to rank j modulo the number of ranks.

    If they are dealt by their work, a rank may be idle in any micro-step. Their order is still by micro-step and rank.
    """

    global_batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    seed: int
    split: str
    collate: Callable[[Any], Any]
    count: Callable[[Any], float] | None  # None counts the examples
    set_name: str = UNNAMED  # if the split has several datasets
    allow_changed_data: bool = False
    progress: ReadingProgress | None = None
    # These take the place of `micro_batch_size`. `shares` is the most parts of a batch that the recipe's `order` gives.
    by_length: ByLength | None = None
    shares: int | None = None
    collate_is_default: bool = False  # A TensorDataset is then read without calling it.
    batches_per_step: int = 1
    # Those that the user's code may draw from while it reads. The copies of a batcher share this dict.
    generators: dict[str, Any] = dataclasses.field(default_factory=dict)
    earlier: EarlierBatches = dataclasses.field(default_factory=EarlierBatches)

    @property
    def dataset_name(self) -> str:
        return dataset_name(self.split, self.set_name)

    @property
    def micro_batches_per_batch(self) -> int:
        return math.ceil(self.global_batch_size / self.micro_batch_size)

    def without_collating(self) -> "MicroBatcher":
        """A copy whose micro-batches hold the examples themselves."""
        return dataclasses.replace(self, collate=lambda examples: examples, collate_is_default=False, count=None)

    def size_of_micro_batch(self, index: int) -> int:
        """In a full batch, whose last micro-batch may be smaller than the others."""
        return min(self.micro_batch_size, self.global_batch_size - index * self.micro_batch_size)

    def local_ranges(self, size: int) -> list[range]:
        """This rank's examples in a batch of `size`, as one range per micro-step.

        All ranks have the same number of micro-steps. The range is empty where a rank is idle.
        """
        micro = self.micro_batch_size
        starts = (first + self.rank * micro for first in range(0, size, micro * self.ranks))
        return [range(min(start, size), min(start + micro, size)) for start in starts]

    def reading_seed(self, epoch: int, offset: int) -> int:
        return derive_seed(self.seed, self.split, "read", epoch, offset)

    @contextmanager
    def seeded(self, seed: int, device: torch.device | None = None) -> Iterator[None]:
        with seeding_too(self.generators):
            seed_generators(seed, device)
            yield

    def reading(self, batch: int, epoch: int) -> AbstractContextManager[None]:
        """Goes around the user's code that reads the run's batch of this number."""
        return self.progress.at(batch, epoch) if self.progress else nullcontext()

    def make_streamed(self, examples: list[Any], epoch: int, offset: int, asked: Examples) -> MicroBatch | None:
        """`asked` are the examples that the stream would have given, had it not ended."""
        which = dataclasses.replace(asked, numbers=asked.numbers[: len(examples)])
        with self.seeded(self.reading_seed(epoch, offset) + 1), which:
            return self.make(examples, len(examples), epoch, offset, which) if examples else None

    def make(self, examples: Any, size: int, epoch: int, offset: int, which: Examples = UNKNOWN) -> MicroBatch:
        return self._counted(self.collate(examples), size, epoch, offset, which)

    def _counted(self, batch: Any, size: int, epoch: int, offset: int, which: Examples) -> MicroBatch:
        count = size if self.count is None else as_count(self.count(copy_batch(batch)))
        seed = derive_seed(self.seed, self.split, "forward", epoch, offset)
        return MicroBatch(batch, count, offset, seed, which)

    def counts_to_sum(self, local: LocalBatch) -> list[float]:
        """This rank's part of a sum over the ranks, whose result `whole_batch` takes.

        Each micro-batch has its own entry, so that the total of fractional counts does not depend on the slots.
        """
        counts = [micro.count if micro else 0 for micro in local.micro_batches]
        if self.count is None:
            return [sum(counts)]
        table = [0.0] * (max(self._micro_steps, len(counts)) * self.ranks)
        table[self.rank : len(counts) * self.ranks : self.ranks] = counts
        return table

    def whole_batch(self, local: LocalBatch, counts: Sequence[float], examples: int, epoch: int, pad: bool) -> Batch:
        """With `pad`, the batch gets the micro-steps of a full one, since the ranks may have read different amounts."""
        # The mean over no items is undefined, so such a micro-batch is not run.
        micro_batches = [micro if micro and micro.count else None for micro in local.micro_batches]
        idle: list[MicroBatch | None] = [None] * (self._micro_steps - len(micro_batches) if pad else 0)
        return Batch(micro_batches + idle, whole_if_possible(math.fsum(counts)), examples, epoch)

    @property
    def _micro_steps(self) -> int:
        return math.ceil(self.global_batch_size / (self.micro_batch_size * self.ranks))

    def read_indexed(self, dataset: Any, batch: PlannedBatch) -> LocalBatch:
        """Reads this rank's micro-batches of `batch` from an indexed dataset."""
        owners = batch.owners or [number % self.ranks for number in range(len(batch.parts))]
        micro_batches: list[MicroBatch | None] = []
        examples, before = 0, self.ranks
        for owner, (start, stop) in zip(owners, batch.parts, strict=True):
            if owner <= before:
                micro_batches.append(None)
            if (before := owner) == self.rank:
                micro_batches[-1] = self._read_part(dataset, batch, start, stop)
                examples += stop - start
        return LocalBatch(micro_batches, examples)

    def _read_part(self, dataset: Any, batch: PlannedBatch, start: int, stop: int) -> MicroBatch:
        offset, indices = batch.offset + start, batch.indices[start:stop].tolist()
        which = Examples(indices, self.dataset_name)
        with self.seeded(self.reading_seed(batch.epoch, offset)), which:
            rows = _rows_at(dataset, indices) if self.collate_is_default else None
            collated = rows or self.collate(examples_at(dataset, list(indices), which.source))
            micro = self._counted(collated, len(indices), batch.epoch, offset, which)
        if batch.places is None:
            return micro
        first = (batch.epoch << 40) + batch.offset  # A step may have batches of several epochs.
        return dataclasses.replace(micro, places=tuple((first + batch.places[start:stop]).tolist()))


def examples_at(dataset: Any, indices: list[int], name: str = "the dataset") -> Any:
    get_many = getattr(dataset, "__getitems__", None)
    return get_many(indices) if get_many else Examples(indices, name).take(dataset[index] for index in indices)


def _rows_at(dataset: Any, indices: list[int]) -> list[torch.Tensor] | None:
    """What `collate` makes of a TensorDataset's examples, without a tensor for each. None for other datasets."""
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return None
    # NumPy copies in this thread. torch would wake all its threads.
    return [torch.from_numpy(tensor.numpy().take(indices, 0)) for tensor in dataset.tensors]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_contiguous()
    return is_dense and tensor.is_cpu and not tensor.requires_grad and tensor.dtype in _NUMPY_DTYPES


def whole_if_possible(count: float) -> float:
    return int(count) if float(count).is_integer() else count


def as_count(value: Any) -> float:
    try:
        count = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise TrainingError(
            f"count() returned {value!r}. It must return one finite number, 0 or more: the number of items, or the "
            "sum of their weights."
        )
    return whole_if_possible(count)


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
