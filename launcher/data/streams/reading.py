"""Reading one epoch of a stream on one rank."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from launcher.data.batches import LocalBatch, MicroBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Position
from launcher.data.seeding import seed_generators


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


def _is_stateful(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
