"""Reading this rank's part of each batch, from an indexed dataset or from a stream."""

import copy
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from launcher.data.micro_batches import Cutter, MicroBatch
from launcher.data.seeding import epoch_order, seed_generators
from launcher.structure import map_tensors


@dataclass(frozen=True)
class Part:
    """This rank's part of one batch. `examples` are those that this rank took from it."""

    turns: list[MicroBatch | None]
    examples: int
    stream_state: Any = None

    def pin_memory(self) -> "Part":
        return replace(self, turns=[micro and micro.pin_memory() for micro in self.turns])


@dataclass(frozen=True)
class Slice:
    """One batch of an indexed dataset."""

    epoch: int
    offset: int
    indices: np.ndarray


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))


def plan_slices(
    cutter: Cutter, examples: int, usable: int, shuffle: bool, epoch: int, offset: int, records: int | None
) -> Iterator[Slice]:
    """The batches from a position on, for ever or until `records` examples are used. Nothing before it is read."""
    while records != 0:
        order = epoch_order(examples, cutter.seed, epoch) if shuffle else None
        while offset < usable and records != 0:
            size = min(cutter.global_batch_size, usable - offset, records or usable)
            indices = np.arange(offset, offset + size) if order is None else order[offset : offset + size]
            yield Slice(epoch, offset, indices)
            offset += size
            records = records and records - size
        epoch, offset = epoch + 1, 0


def read_slice(dataset: Any, cutter: Cutter, batch: Slice) -> Part:
    turns: list[MicroBatch | None] = []
    taken = 0
    for turn in cutter.turns(len(batch.indices)):
        if not turn:
            turns.append(None)
            continue
        offset, indices = batch.offset + turn.start, batch.indices[turn.start : turn.stop].tolist()
        seed_generators(cutter.reading_seed(batch.epoch, offset))
        many = getattr(dataset, "__getitems__", None)
        examples = many(indices) if many else [dataset[index] for index in indices]
        turns.append(cutter.pack(examples, len(indices), batch.epoch, offset))
        taken += len(indices)
    return Part(turns, taken)


def read_stream(
    dataset: Iterable[Any], cutter: Cutter, shared: bool, epoch: int, resume_at: int, state: Any, records: int | None
) -> Iterator[Part]:
    """One pass over a stream, from the offset `resume_at`.

    A shared stream is the same on every rank, and each keeps its own micro-batches of it. Otherwise the stream is
    this rank's alone. Without `state_dict`, the only way to an offset is to read what comes before it.
    """
    stream: Any = dataset
    stateful = _is_stateful(stream)
    offset = resume_at if stateful and state is not None else 0
    seed_generators(cutter.reading_seed(epoch, -1))
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    if offset:
        stream.load_state_dict(state)
    items = iter(stream)
    while records != 0:
        skipping = offset < resume_at
        size = min(cutter.global_batch_size, resume_at - offset if skipping else records or cutter.global_batch_size)
        turns = cutter.turns(size)
        seed_generators(cutter.reading_seed(epoch, offset + (0 if shared else turns[0].start)))
        if shared:
            read = list(itertools.islice(items, size))
            mine = [read[turn.start : turn.stop] for turn in turns]
        else:
            mine = [list(itertools.islice(items, len(turn))) for turn in turns]
            read = list(itertools.chain(*mine))
        if not read and (shared or any(turns)):
            return
        if not skipping:
            packed: list[MicroBatch | None] = []
            for turn, examples in zip(turns, mine, strict=True):
                seed_generators(cutter.reading_seed(epoch, offset + turn.start) + 1)
                packed.append(cutter.pack(examples, len(examples), epoch, offset + turn.start) if examples else None)
            yield Part(packed, sum(map(len, mine)), copy.deepcopy(stream.state_dict()) if stateful else None)
            records = records and records - size
        offset += size


@contextmanager
def kept_in_place(stream: Any) -> Iterator[None]:
    """A stream that tracks its own position is put back to it afterwards."""
    before = copy.deepcopy(stream.state_dict()) if _is_stateful(stream) else None
    yield
    if before is not None:
        stream.load_state_dict(before)


def stream_signature(dataset: Iterable[Any], cutter: Cutter) -> str:
    """A digest of the stream's first batch, which tells whether the ranks have the same stream."""
    seed_generators(cutter.reading_seed(0, -1))
    digest = hashlib.sha256()
    with kept_in_place(dataset):
        for example in itertools.islice(dataset, cutter.global_batch_size):
            # A pickled tensor holds its address, so tensors are replaced by their bytes.
            plain = map_tensors(_tensor_bytes, example)
            try:
                digest.update(pickle.dumps(plain))
            except (pickle.PicklingError, TypeError, AttributeError):
                digest.update(repr(plain).encode())
    return digest.hexdigest()


def _is_stateful(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
