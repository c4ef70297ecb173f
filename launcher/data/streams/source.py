"""A stream's batches, as all ranks read them together."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from launcher.config.schema import Loading
from launcher.data.batches import Batch, LocalBatch
from launcher.data.inspection import held_objects
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position, has_state
from launcher.data.prefetch import iterate_ahead
from launcher.data.streams import hugging_face
from launcher.data.streams.base import SEED_THE_STREAM, StreamedSource, stated_length
from launcher.data.streams.reading import CHECKED_EXAMPLES, read_stream
from launcher.data.streams.rewinding import Rewinder
from launcher.data.streams.sharing import check_stream, is_shared_stream
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import refusal


class StreamSource(StreamedSource):
    """Reads a stream that all ranks share, or a stream of this rank's own."""

    def __init__(self, stream: Any, batcher: MicroBatcher, context: Context, loading: Loading, drop_last: bool) -> None:
        super().__init__(batcher.dataset_name, drop_last)
        check_stream(stream, self.name)
        self._stream, self._context, self._workers = stream, context, loading.workers
        self._batch_size = batcher.global_batch_size
        self._pin, self._rewinder = accelerator.is_gpu(context.device), Rewinder(stream)
        self.is_shared = is_shared_stream(self._rewinder, batcher, context, loading.streams)
        self._promised: int | None = None  # the length that the number of steps was worked out from
        self._first_checksum: int | None = None  # of the run's first batch

    def seek(self, position: Position, bookmark: Bookmark) -> None:
        super().seek(position, bookmark)
        self._start_at = bookmark

    def state_dict(self) -> dict[str, Any]:
        bookmark = self.bookmark
        return {
            "stream_state": bookmark.state,
            "stream_checksum": bookmark.checksum,
            "first_checksum": self._first_checksum,
        }

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None:
        # A batch of one example has another checksum than a larger one.
        sizes = {min(CHECKED_EXAMPLES, size) for _, size in (*batcher.earlier.changes, (position, self._batch_size))}
        self._first_checksum = saved = state.get("first_checksum") if len(sizes) == 1 else None
        if saved is not None and self._shows_its_start(batcher, position):
            now = self._checksum_of_start(batcher)
            is_changed = now not in (saved, None) and now == self._checksum_of_start(batcher)
            if self._context.sum([is_changed])[0]:
                self.refuse_other_examples(batcher)
                self._first_checksum = now
        self.seek(position, Bookmark(state["stream_state"], state["stream_checksum"]))

    def _shows_its_start(self, batcher: MicroBatcher, position: Position) -> bool:
        """Whether a resume compares the first batch. A stream that is read up to its position is checked on the way."""
        stream, recipe = self._stream, getattr(batcher.collate, "__self__", self)
        if hugging_face.is_hugging_face(stream):
            return not (position.offset and hugging_face.has_shuffle_buffer(stream))
        # A state of the user's own means that the start is never read again, and the recipe gives access to the model.
        return not (position.offset or has_state(stream) or any(each is recipe for _, each in held_objects(stream)))

    def _checksum_of_start(self, batcher: MicroBatcher) -> int | None:
        """None if the stream cannot be read yet, since it needs what a hook prepares."""
        plain = replace(batcher, collate=len, count=None)
        with suppress(Exception), closing(self.from_the_start(plain, True, self._batch_size)) as batches:
            return next((each.bookmark.checksum for each in batches), None)
        return None

    def epoch_size(self) -> int | None:
        length = stated_length(self._stream)
        lengths = [length] if self.is_shared else self._context.gather(length)
        if None in lengths:
            return None
        self._promised = total = int(lengths[0] or 0) if len(set(lengths)) == 1 else sum(filter(None, lengths))
        if not self.is_shared and len(set(lengths)) == 1:
            self._context.note(
                f"{self.name} has the length {total} on each slot, which is taken as the examples of all slots "
                "together. If it counts one slot's examples, set scheduler.total_steps."
            )
        self.left_over = total % self._batch_size if self.drop_last else 0
        return total - self.left_over or None

    def read_next(self, batcher: MicroBatcher, records: int | None) -> tuple[Batch, Bookmark] | None:
        position = self.position
        self.iteration = self.iteration or self._open(batcher, position, records)
        # A rank whose stream has ended takes idle steps until the streams of all ranks have ended.
        local = next(self.iteration, None) or LocalBatch([], 0, self.bookmark)
        checksum = local.bookmark.checksum or 0
        *counts, examples, other_order, checksums = self._context.sum(
            [*batcher.counts_to_sum(local), local.examples, local.other_order, checksum]
        )
        if examples == 0 or (self.drop_last and examples < min(self._batch_size, records or math.inf)):
            self.end_epoch(int(examples))
            return None
        if other_order:
            self.refuse_other_examples(batcher)
        if self.is_shared and checksums != checksum * self._context.size:
            what = f"{self.name} is used as a shared stream, but the slots read different examples from it"
            fix = f"{SEED_THE_STREAM} If it is split by rank, use loader.streams=per_slot."
            raise refusal(what, "Some would be repeated and others missed.", fix)
        if not position.batches:
            self._first_checksum = local.bookmark.checksum if records is None or records >= self._batch_size else None
        return batcher.whole_batch(local, counts, int(examples), position.epoch, pad=True), local.bookmark

    def from_the_start(
        self, batcher: MicroBatcher, ahead: bool, records: int | None
    ) -> Generator[LocalBatch, None, None]:
        workers, shared = self._workers if ahead else 0, self.is_shared or batcher.ranks == 1
        # A loader process reads its own copy.
        with nullcontext(self._stream) if workers else self._rewinder.borrow() as stream:
            batches = read_stream(stream, batcher, shared, Position(), Bookmark(), records)
            yield from iterate_ahead(batches, workers, self._pin)

    def _open(self, batcher: MicroBatcher, start: Position, records: int | None) -> Iterator[LocalBatch]:
        if start.offset and has_state(self._stream) and hugging_face.has_shuffle_buffer(self._stream):
            self._context.note(
                f"The state_dict() of {self.name} lacks the examples in its shuffle buffer. So the stream is read "
                "again from the start of the epoch to the saved position."
            )
        batches = read_stream(self._stream, batcher, self.is_shared, start, self._start_at, records)
        return iterate_ahead(batches, self._workers, self._pin)

    def finish_epoch(self, dropped: int) -> Bookmark:
        has_more = bool(dropped) and not self.is_shared and self._any_rank_has_more()
        if has_more:
            self._context.note(
                f"With drop_last=true, an epoch of {self.name} ends when the shortest of the slots' streams ends, so "
                "the rest of the longer ones is not used. Use drop_last=false, or give all slots equally many examples."
            )
        batches = math.ceil((self.position.offset + dropped) / self._batch_size)
        if self._promised and not has_more and batches != math.ceil(self._promised / self._batch_size):
            self._context.note(
                f"An epoch of {self.name} had {batches} batches, which does not fit its len(). The number of steps, "
                "and so the learning-rate schedule, was worked out from len(). Correct it, or set "
                "scheduler.total_steps."
            )
        # A resume needs the last state to end this epoch again. What a loader process changes does not last.
        return Bookmark() if self._workers or has_more else replace(self.bookmark, checksum=None)

    def _any_rank_has_more(self) -> bool:
        assert self.iteration is not None
        local = next(self.iteration, None)
        return self._context.sum([local.examples if local else 0])[0] > 0
