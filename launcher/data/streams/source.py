"""A stream's batches, as all ranks read them together."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from launcher.config.schema import Loading
from launcher.data.batches import Batch, LocalBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position, has_state
from launcher.data.prefetch import iterate_ahead
from launcher.data.streams import hugging_face
from launcher.data.streams.reading import read_stream
from launcher.data.streams.rewinding import Rewinder
from launcher.data.streams.sharing import check_stream, is_shared_stream
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError

SEED_THE_STREAM = "Give its shuffle a seed, or let it draw from torch's, NumPy's or Python's global generator"


def stated_length(stream: Any) -> int | None:
    try:
        return len(stream) or None
    except (TypeError, NotImplementedError):
        return None


class StreamSource:
    """Reads a stream one batch at a time. `bookmark` belongs to the last batch that was taken."""

    def __init__(self, stream: Any, batcher: MicroBatcher, context: Context, loading: Loading, drop_last: bool) -> None:
        check_stream(stream, batcher.dataset_name)
        self._stream, self._context, self._workers, self._drop_last = stream, context, loading.workers, drop_last
        self._name, self._batch_size = batcher.dataset_name, batcher.global_batch_size
        self._pin, self._rewinder = accelerator.is_gpu(context.device), Rewinder(stream)
        self.is_shared = is_shared_stream(self._rewinder, batcher, context, loading.streams)
        self._promised: int | None = None  # the length that the number of steps was worked out from
        self.seek(Bookmark())

    def seek(self, bookmark: Bookmark) -> None:
        """Drops the running iteration. The next one starts at `bookmark`."""
        self.bookmark = self._start_at = bookmark
        self._epoch: Iterator[LocalBatch] | None = None
        self._next: tuple[Batch, Bookmark] | None = None

    @cached_property
    def _length(self) -> int | None:
        return stated_length(self._stream)

    def stated_epoch_size(self) -> int | None:
        """The examples per epoch by the stream's `len()`, on all ranks together. All ranks must call it."""
        lengths = [self._length] if self.is_shared else self._context.gather(self._length)
        if None in lengths:
            return None
        self._promised = total = int(lengths[0] or 0) if len(set(lengths)) == 1 else sum(filter(None, lengths))
        if not self.is_shared and len(set(lengths)) == 1:
            self._context.note(
                f"{self._name} has the length {total} on each slot, which is taken as the examples of all slots "
                "together. If it counts one slot's examples, set scheduler.total_steps."
            )
        return (total - total % self._batch_size if self._drop_last else total) or None

    def has_next(self, batcher: MicroBatcher, position: Position, records: int | None) -> bool:
        """Reads the batch at `position`, unless that is done already. False means that the epoch has ended."""
        if self._next is not None:
            return True
        if self._epoch is None:
            self._epoch = self._open(batcher, position, records)
        # A rank whose stream has ended takes idle steps until the streams of all ranks have ended.
        local = next(self._epoch, None) or LocalBatch([], 0, self.bookmark)
        checksum = local.bookmark.checksum or 0
        *counts, examples, other_order, checksums = self._context.sum(
            [*batcher.counts_to_sum(local), local.examples, local.other_order, checksum]
        )
        if examples == 0 or (self._drop_last and examples < min(self._batch_size, records or math.inf)):
            self._end_epoch(position, dropped=int(examples))
            return False
        if other_order:
            self._context.note(
                f"{self._name} was read again up to the saved position, and came in another order or with other "
                f"values. So the rest of this epoch may repeat some examples and miss others. {SEED_THE_STREAM} "
                "(for WebDataset, use .shuffle(n, rng=random)), or give it state_dict() and load_state_dict()."
            )
        if self.is_shared and checksums != checksum * self._context.size:
            self._context.note(
                f"{self._name} is used as a shared stream, but the slots read different examples from it. So some may "
                f"be repeated and others missed. {SEED_THE_STREAM}. If it is split by rank, use "
                "loader.streams=per_slot."
            )
        self._next = batcher.whole_batch(local, counts, int(examples), position.epoch, pad=True), local.bookmark
        return True

    def take(self) -> Batch:
        """The batch that `has_next` has read."""
        assert self._next is not None
        (batch, self.bookmark), self._next = self._next, None
        return batch

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        """One epoch without a collective. Afterwards the stream is as it was. `ahead` allows a loader process."""
        workers, shared = self._workers if ahead else 0, self.is_shared or batcher.ranks == 1
        # A loader process reads its own copy.
        with nullcontext(self._stream) if workers else self._rewinder.borrow() as stream:
            batches = read_stream(stream, batcher, shared, Position(), Bookmark(), records)
            yield from iterate_ahead(batches, workers, self._pin)

    def _open(self, batcher: MicroBatcher, start: Position, records: int | None) -> Iterator[LocalBatch]:
        if start.offset and has_state(self._stream) and hugging_face.has_shuffle_buffer(self._stream):
            self._context.note(
                f"The state_dict() of {self._name} lacks the examples in its shuffle buffer. So the stream is read "
                "again from the start of the epoch to the saved position."
            )
        batches = read_stream(self._stream, batcher, self.is_shared, start, self._start_at, records)
        return iterate_ahead(batches, self._workers, self._pin)

    def _end_epoch(self, position: Position, dropped: int) -> None:
        if position.offset == 0:
            raise TrainingError(
                f"{self._name} gave no {'whole batch' if self._drop_last else 'examples'} in epoch {position.epoch}. "
                "A stream must start from the beginning each time it is iterated."
            )
        has_more = bool(dropped) and not self.is_shared and self._any_rank_has_more()
        if has_more:
            self._context.note(
                f"With drop_last=true, an epoch of {self._name} ends when the shortest of the slots' streams ends, so "
                "the rest of the longer ones is not used. Use drop_last=false, or give all slots equally many examples."
            )
        batches = math.ceil((position.offset + dropped) / self._batch_size)
        if self._promised and not has_more and batches != math.ceil(self._promised / self._batch_size):
            self._context.note(
                f"An epoch of {self._name} had {batches} batches, which does not fit its len(). The number of steps, "
                "and so the learning-rate schedule, was worked out from len(). Correct it, or set "
                "scheduler.total_steps."
            )
        # A resume needs the last state to end this epoch again. What a loader process changes does not last.
        last = Bookmark() if self._workers or has_more else replace(self.bookmark, checksum=None)
        self.seek(Bookmark())
        self.bookmark = last

    def _any_rank_has_more(self) -> bool:
        assert self._epoch is not None
        local = next(self._epoch, None)
        return self._context.sum([local.examples if local else 0])[0] > 0
