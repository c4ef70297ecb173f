"""A sharded stream's batches, as all ranks read them together."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from launcher.data.batches import Batch, LocalBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position
from launcher.data.prefetch import iterate_ahead
from launcher.data.streams.sharded.reading import ShardBatch, ShardPlace, is_read_from_the_start, read_shards
from launcher.data.streams.sharded.shards import Shards, check_shuffles, too_few_files
from launcher.data.streams.sharing import check_stream
from launcher.data.streams.source import SEED_THE_STREAM, stated_length
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import Refusal, TrainingError


class ShardedSource:
    """Like `StreamSource`. The state in its `bookmark` is the `ShardPlace` of each of this rank's shards."""

    is_shared = True  # in that the batches do not depend on the ranks

    def __init__(self, shards: Shards, batcher: MicroBatcher, context: Context, workers: int, drop_last: bool) -> None:
        self._shards, self._batcher, self._context = shards, batcher, context
        self._name, self._workers, self._drop_last = batcher.dataset_name, workers, drop_last
        self._promised_batches: int | None = None
        for stream in shards.own.values():
            check_stream(stream, self._name)
            check_shuffles(stream, self._name)
        count = batcher.micro_batches_per_batch
        if count > 1:
            context.note(f"{self._name} is read in {count} shards, one per micro-batch (loader.streams=sharded).")
        if batcher.split != "train" and shards.is_from_recipe and count > 1:
            self._compare_beginnings(next(self._read(batcher, 0, {}, workers)))
        self.seek(Bookmark())

    def seek(self, bookmark: Bookmark) -> None:
        """Drops the running iteration. The next one starts at `bookmark`."""
        self.bookmark = bookmark
        self._epoch: Iterator[list[ShardBatch]] | None = None
        self._next: tuple[Batch, Bookmark] | None = None

    def saved_places(self) -> dict[str, Any]:
        """The places of all shards, on rank 0. All ranks must call it."""
        own = {str(index): vars(place) for index, place in (self.bookmark.state or {}).items()}
        return {index: place for each in self._context.gather_on_rank_0(own) for index, place in each.items()}

    def load_places(self, saved: dict[str, Any]) -> None:
        """Takes what `saved_places` gave to rank 0, on any number of ranks. All ranks must call it."""
        places = {int(index): place for index, place in self._context.run_on_rank_0(lambda: saved).items()}
        self.seek(Bookmark({index: ShardPlace(**places[index]) for index in self._shards.own if index in places}))

    def stated_epoch_size(self) -> int | None:
        """The size of as many full batches as an epoch has by the shards' `len()`. All ranks must call it."""
        size_of = self._batcher.size_of_micro_batch
        own = [(stated_length(stream) or 0) / size_of(index) for index, stream in self._shards.own.items()]
        batches = list(itertools.chain(*self._context.gather(own)))
        if not all(batches):
            return None
        self._promised_batches = math.floor(min(batches)) if self._drop_last else math.ceil(max(batches))
        return self._promised_batches * self._batcher.global_batch_size or None

    def has_next(self, batcher: MicroBatcher, position: Position, records: int | None) -> bool:
        """Reads the batch at `position`, unless that is done already. False means that the epoch has ended."""
        if self._next is not None:
            return True
        if self._epoch is None:
            self._epoch = self._open(batcher, position)
        read = next(self._epoch)
        if position.batches == 0 and batcher.split == "train":
            self._require_examples(read)
            self._compare_beginnings(read)
        local = _as_local_batch(read)
        *counts, examples, other_order = self._context.sum(
            [*batcher.counts_to_sum(local), local.examples, local.other_order]
        )
        if examples == 0 or (self._drop_last and examples < batcher.global_batch_size):
            self._end_epoch(position, dropped=int(examples))
            return False
        if other_order:
            self._context.note(
                f"A shard of {self._name} was read again up to the saved position, and came in another order or with "
                f"other values. So the rest of this epoch may repeat some examples and miss others. {SEED_THE_STREAM}."
            )
        self._next = batcher.whole_batch(local, counts, int(examples), position.epoch, pad=True), local.bookmark
        return True

    def take(self) -> Batch:
        """The batch that `has_next` has read."""
        assert self._next is not None
        (batch, self.bookmark), self._next = self._next, None
        return batch

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        """One epoch of this rank's shards, without a collective. `ahead` allows loader processes."""
        batches = map(_as_local_batch, self._read(batcher, 0, {}, self._workers if ahead else 0))
        limit = records and math.ceil(records / batcher.global_batch_size)
        return itertools.takewhile(lambda local: local.examples, itertools.islice(batches, limit))

    def _open(self, batcher: MicroBatcher, start: Position) -> Iterator[list[ShardBatch]]:
        if start.offset and any(map(is_read_from_the_start, self._shards.own.values())):
            self._context.note(
                f"The shards of {self._name} have no state that can be loaded, so they are read again from the start "
                "of the epoch to the saved position."
            )
        return self._read(batcher, start.epoch, self.bookmark.state or {}, self._workers)

    def _read(
        self, batcher: MicroBatcher, epoch: int, places: dict[int, ShardPlace], workers: int
    ) -> Iterator[list[ShardBatch]]:
        """Each batch's part from this rank's shards, without end. Each loader process reads shards of its own."""
        indices, pin = list(self._shards.own), accelerator.is_gpu(self._context.device)
        groups = np.array_split(np.array(indices, int), max(1, min(workers, len(indices))))
        readers = (read_shards(self._shards, group.tolist(), batcher, epoch, places) for group in groups)
        for read in zip(*(iterate_ahead(reader, workers if indices else 0, pin) for reader in readers), strict=True):
            yield [shard for each in read for shard in each.shards]

    def _require_examples(self, first: list[ShardBatch]) -> None:
        empty = self._context.gather([shard.index for shard in first if not shard.examples])
        if indices := sorted(itertools.chain(*empty)):
            raise Refusal(too_few_files(self._batcher, f"Shard {indices[0]} has no examples."))

    def _compare_beginnings(self, first: list[ShardBatch]) -> None:
        checksums = list(itertools.chain(*self._context.gather([shard.place.checksum for shard in first])))
        if len(checksums) > 1 and len(set(checksums)) == 1:
            self._context.note(
                f"All shards of {self._name} begin with the same examples. If they are the same data, every example is "
                f"used {len(checksums)} times. Give each shard its own files, as in files[index::num_shards]."
            )

    def _end_epoch(self, position: Position, dropped: int) -> None:
        if position.offset == 0:
            raise TrainingError(
                f"The shards of {self._name} gave no {'whole batch' if self._drop_last else 'examples'} in epoch "
                f"{position.epoch}. A stream must start from the beginning each time it is iterated."
            )
        assert self._epoch is not None
        if dropped and self._context.sum([sum(shard.examples for shard in next(self._epoch))])[0]:
            self._context.note(
                f"With drop_last=true, an epoch of {self._name} ends when its shortest shard ends, so the rest of the "
                "longer ones is not used. Use drop_last=false, or give all shards equally many examples."
            )
        size_of, places = self._batcher.size_of_micro_batch, self.bookmark.state or {}
        own = max((math.ceil(place.examples / size_of(index)) for index, place in places.items()), default=0)
        if self._promised_batches and (batches := max(self._context.gather(own))) != self._promised_batches:
            self._context.note(
                f"An epoch of {self._name} had {batches} batches, and the len() of its shards gave "
                f"{self._promised_batches} for the learning-rate schedule. Let len() count one shard's examples, or "
                "set scheduler.total_steps."
            )
        self.seek(Bookmark())


def _as_local_batch(read: list[ShardBatch]) -> LocalBatch:
    bookmark = Bookmark({shard.index: shard.place for shard in read})
    examples, other_order = sum(shard.examples for shard in read), any(shard.other_order for shard in read)
    return LocalBatch([shard.micro for shard in read], examples, bookmark, other_order)
