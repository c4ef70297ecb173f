"""What a loader yields. A step has one or more batches, and a batch has one or more micro-batches."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from launcher.data.examples import UNKNOWN, Examples
from launcher.data.position import Bookmark
from launcher.structure import copy_batch, map_batch

_SMALL_BYTES = 1 << 20  # torch would wake all its threads for such a copy, which takes longer than the copy.


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass."""

    batch: Any  # as `collate` made it
    count: float  # the items that the loss averages over, or the sum of their weights
    offset: int  # of its first example, within the epoch
    seed: int  # for the forward pass
    examples: Examples = UNKNOWN  # which ones it has, for error messages
    places: tuple[int, ...] = ()  # If the batch was sorted by length: numbers that sort its examples back.

    def pin_memory(self) -> "MicroBatch":
        return replace(self, batch=map_batch(_pin, self.batch))

    def on(self, device: torch.device) -> Any:
        """A new copy of the batch on `device`. The recipe may change it, and the next call is not affected."""
        return copy_batch(self.batch, device)


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    if type(tensor) is torch.Tensor and tensor.nbytes <= _SMALL_BYTES and _is_plain_memory(tensor):
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu", pin_memory=True)
        ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        return pinned
    # Pinning keeps the strides, and fails if elements share memory, as after `expand`. A clone has none that do.
    return (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


@dataclass(frozen=True)
class LocalBatch:
    """What this rank read of one batch, before the ranks have added up their counts."""

    micro_batches: list[MicroBatch | None]
    examples: int
    bookmark: Bookmark = field(default_factory=Bookmark)  # of a stream, after this batch
    other_order: bool = False  # a stream was read again up to its position, and gave other examples
    changed_state: bool = False  # of a loader process's copy of an indexed dataset

    def pin_memory(self) -> "LocalBatch":
        return replace(self, micro_batches=[micro and micro.pin_memory() for micro in self.micro_batches])


@dataclass(frozen=True)
class Batch:
    """This rank's micro-batches of one batch, with the totals of all ranks."""

    micro_batches: list[MicroBatch | None]  # one per micro-step; None where this rank is idle
    count: float
    examples: int
    epoch: int
    parts: int = 0  # its micro-batches on all ranks, if full batches differ in that


@dataclass(frozen=True)
class StepData:
    """The batches of one optimizer step. `number` counts from 1, and `epoch` is that of the last batch."""

    number: int
    epoch: int
    batches: list[Batch]
    micro_batches_per_batch: int  # of a full batch, on all ranks together
    default_micro_batch_size: int | None = None  # the size, if a hand-written loop did not give one
    was_read_ahead: bool = False  # during the step before, so that no code of the user's has read data since
    count_is_assumed: bool = False  # The micro-batches have their real counts, but the batches do not.

    @property
    def count(self) -> float:
        return sum(batch.count for batch in self.batches)

    @property
    def examples(self) -> int:
        return sum(batch.examples for batch in self.batches)

    @property
    def micro_steps(self) -> list[MicroBatch | None]:
        """This rank's micro-batches, with None where it is idle."""
        return [micro for batch in self.batches for micro in batch.micro_batches]

    def local_micro_batches(self) -> Iterator[MicroBatch]:
        return filter(None, self.micro_steps)
