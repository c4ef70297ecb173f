"""Reading a dataset that can only be iterated.

A shared stream is the same on every rank, and each rank keeps its own micro-batches from it. Otherwise each rank has a
stream of its own, and uses all of it.
"""

import copy
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import IterableDataset

from launcher.data.batches import LocalBatch, MicroBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Position
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.structure import map_tensors


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))


def is_shared_stream(dataset: Any, batcher: MicroBatcher, context: Context, streams: str) -> bool:
    """Whether all ranks have the same stream. `streams` is `loader.streams`. Refuses a stream that cannot be used."""
    name = f'dataset("{batcher.split}")'
    if not hasattr(dataset, "__iter__"):
        why = f"It is a {type(dataset).__name__}, which can be neither indexed nor iterated."
        raise refusal(f"{name} is not a dataset", why, "Give it __len__ and __getitem__, or __iter__.")
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        why = "An iterator can be read only once."
        fix = "Return an IterableDataset whose __iter__ starts from the beginning each time."
        raise refusal(f"{name} is an iterator", why, fix)
    if context.size == 1 or streams == "shared":
        return True
    if streams == "auto" and len(set(context.gather(_first_batch_digest(dataset, batcher)))) == 1:
        return True
    if batcher.micro_batch_size * (context.size - 1) >= batcher.global_batch_size:
        what = f"micro_batch_size={batcher.micro_batch_size} on {context.size} slots"
        why = f"Each slot has its own stream in {name}, and the batch is full before the last slot reads from it."
        raise refusal(what, why, f"Use micro_batch_size={max(1, batcher.global_batch_size // context.size)}.")
    return False


def read_stream(
    stream: Any, batcher: MicroBatcher, shared: bool, start: Position, state: Any = None, records: int | None = None
) -> Iterator[LocalBatch]:
    """The rest of one epoch from `start` on, or at most `records` examples of it.

    `state` is the stream's `state_dict()` at `start`. Without it, the examples before `start` are read and dropped.
    """
    epoch, stateful = start.epoch, _is_stateful(stream)
    offset = start.offset if stateful and state is not None else 0
    seed_generators(batcher.reading_seed(epoch, -1))
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    if offset:
        stream.load_state_dict(state)
    items, batch_size = iter(stream), batcher.global_batch_size
    while records != 0:
        skipping = offset < start.offset
        size = min(batch_size, start.offset - offset if skipping else records or batch_size)
        ranges = batcher.local_ranges(size)
        seed_generators(batcher.reading_seed(epoch, offset + (0 if shared else ranges[0].start)))
        if shared:
            read = list(itertools.islice(items, size))
            local = [read[part.start : part.stop] for part in ranges]
        else:
            local = [list(itertools.islice(items, len(part))) for part in ranges]
            read = list(itertools.chain(*local))
        if not read and (shared or any(ranges)):
            return
        if not skipping:
            made: list[MicroBatch | None] = []
            for part, examples in zip(ranges, local, strict=True):
                seed_generators(batcher.reading_seed(epoch, offset + part.start) + 1)
                made.append(batcher.make(examples, len(examples), epoch, offset + part.start) if examples else None)
            yield LocalBatch(made, sum(map(len, local)), copy.deepcopy(stream.state_dict()) if stateful else None)
            records = records and records - size
        offset += size


@contextmanager
def preserving_state(stream: Any) -> Iterator[None]:
    """If the stream has a `state_dict`, that state is loaded again afterwards."""
    before = copy.deepcopy(stream.state_dict()) if _is_stateful(stream) else None
    yield
    if before is not None:
        stream.load_state_dict(before)


def _first_batch_digest(stream: Iterable[Any], batcher: MicroBatcher) -> str:
    seed_generators(batcher.reading_seed(0, -1))
    digest = hashlib.sha256()
    with preserving_state(stream):
        for example in itertools.islice(stream, batcher.global_batch_size):
            # The pickle of a tensor contains its address, so tensors are replaced by their bytes.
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
