"""Reading one epoch of a stream on one rank, from its beginning or from a saved position."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from launcher.data.batches import LocalBatch
from launcher.data.examples import Examples
from launcher.data.inspection import fingerprint
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position, has_state
from launcher.data.seeding import seed_generators
from launcher.data.streams import hugging_face

# This many examples of each batch go into the bookmark's checksum.
CHECKED_EXAMPLES = 2


def read_stream(
    stream: Any,
    batcher: MicroBatcher,
    shared: bool,
    start: Position,
    bookmark: Bookmark,
    records: int | None = None,
) -> Iterator[LocalBatch]:
    """The rest of one epoch from `start` on, or at most `records` examples of it.

    If `bookmark` has no state that can be loaded, the examples before `start` are read again and dropped.
    """
    epoch, stateful = start.epoch, has_state(stream) and not hugging_face.has_shuffle_buffer(stream)
    loads = stateful and bookmark.state is not None
    if loads and start.offset == 0 and not hugging_face.is_hugging_face(stream):
        _finish_epoch(stream, batcher, epoch - 1, bookmark.state)
    offset = start.offset if loads else 0
    # An epoch that was saved without a checksum was begun in the order of a loader process, and must keep it.
    if hugging_face.is_hugging_face(stream) and (start.offset == 0 or bookmark.checksum is not None):
        hugging_face.keep_order_in_loader_process()
    batch_size = batcher.global_batch_size

    def reading(offset: int) -> AbstractContextManager[None]:
        return batcher.reading(start.batches + (offset - start.offset) // batch_size, epoch)

    with reading(0):
        stream = _begin_epoch(stream, batcher, epoch)
        if offset:
            stream.load_state_dict(bookmark.state)
        items = iter(stream)
    checksum, other_order = (bookmark.checksum or 0) if offset else 0, False
    while records != 0:
        skipping = offset < start.offset
        whole = batcher.earlier.size_at(epoch, offset, batch_size) if skipping else batch_size
        size = min(whole, start.offset - offset if skipping else records or batch_size)
        ranges = batcher.local_ranges(size)
        seed_generators(batcher.reading_seed(epoch, offset + (0 if shared else ranges[0].start)))
        asked = _examples_in(ranges, batcher, shared, epoch, offset)
        with reading(offset):
            if shared:
                read = Examples(range(offset, offset + size), batcher.dataset_name, epoch).take(items)
                local = [read[part.start : part.stop] for part in ranges]
            else:
                local = [each.take(items) for each in asked]
                read = list(itertools.chain(*local))
        if not read and (shared or any(ranges)):
            break
        checksum = fingerprint(read[:CHECKED_EXAMPLES], checksum)
        if skipping:
            other_order = bookmark.checksum not in (None, checksum)
        else:
            with reading(offset):
                parts = zip(local, ranges, asked, strict=True)
                made = [batcher.make_streamed(each, epoch, offset + part.start, which) for each, part, which in parts]
            after = Bookmark(copy.deepcopy(stream.state_dict()) if stateful else None, checksum)
            yield LocalBatch(made, sum(map(len, local)), after, other_order)
            records = records and records - size
        offset += size
    if loads and start.offset:
        hugging_face.forget_loaded_state(stream)


def _examples_in(ranges: list[range], batcher: MicroBatcher, shared: bool, epoch: int, offset: int) -> list[Examples]:
    """The positions of this rank's parts of the batch at `offset`. A rank's own stream has only that rank's parts."""
    name, starts = batcher.dataset_name, [offset + part.start for part in ranges]
    if not shared:
        batch_size, name = batcher.global_batch_size, f"rank {batcher.rank}'s {name}"
        before = offset // batch_size * sum(map(len, batcher.local_ranges(batch_size)))
        starts = [before + number * batcher.micro_batch_size for number in range(len(ranges))]
    return [Examples(range(start, start + len(part)), name, epoch) for start, part in zip(starts, ranges, strict=True)]


def _begin_epoch(stream: Any, batcher: MicroBatcher, epoch: int) -> Any:
    """Returns the object to iterate."""
    seed_generators(batcher.reading_seed(epoch, -1))
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    return hugging_face.independent_copy(stream) if hugging_face.is_hugging_face(stream) else stream


def _finish_epoch(stream: Any, batcher: MicroBatcher, epoch: int, state: Any) -> None:
    """Lets the stream end the epoch before the saved position, since the next epoch may depend on its state.

    `state` is from that epoch's last batch. A state from after the end would be ambiguous: some streams take it for
    the end of an epoch, and others for the beginning of the next.
    """
    _begin_epoch(stream, batcher, epoch).load_state_dict(state)
    deque(stream, maxlen=0)
    hugging_face.forget_loaded_state(stream)
