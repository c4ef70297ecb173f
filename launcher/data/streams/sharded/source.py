"""A sharded stream's batches, as all ranks read them together."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.data.batches import Batch, LocalBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position
from launcher.data.prefetch import iterate_ahead
from launcher.data.streams.base import StreamedSource, stated_length
from launcher.data.streams.sharded.reading import ShardBatch, ShardPlace, is_read_from_the_start, read_shards
from launcher.data.streams.sharded.shards import Shards, check_shuffles, too_few_files
from launcher.data.streams.sharing import check_stream
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import Refusal, refusal

_COMPARED_BATCHES = 16


class ShardedSource(StreamedSource):
    """Reads this rank's shards. The state in its `bookmark` is the `ShardPlace` of each of them."""

    def __init__(self, shards: Shards, batcher: MicroBatcher, context: Context, workers: int, drop_last: bool) -> None:
        super().__init__(batcher.dataset_name, drop_last)
        self._shards, self._batcher, self._context, self._workers = shards, batcher, context, workers
        self._promised_batches: int | None = None
        for stream in shards.own.values():
            check_stream(stream, self.name)
            check_shuffles(stream, self.name)
        count = batcher.micro_batches_per_batch
        if count > 1:
            context.note(f"{self.name} is read in {count} shards, one per micro-batch (loader.streams=sharded).")
        if batcher.split != "train" and shards.is_from_recipe and count > 1:
            self._compare_beginnings(next(self._read(batcher, Position(), {}, workers)))

    def state_dict(self) -> dict[str, Any]:
        """Only rank 0 gets the places of the shards."""
        own = {str(index): vars(place) for index, place in (self.bookmark.state or {}).items()}
        of_ranks = self._context.gather_on_rank_0(own)
        return {"shards": {index: place for each in of_ranks for index, place in each.items()}}

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None:
        if (size := state["micro_batch_size"]) != batcher.micro_batch_size:
            why = "With loader.streams=sharded, it decides which files each shard has."
            fix = f"Use micro_batch_size={size}, or start a new run with init_from=."
            raise refusal(f"resuming with micro_batch_size={batcher.micro_batch_size}", why, fix)
        saved = self._context.run_on_rank_0(lambda: state["shards"])
        places = {index: ShardPlace(**saved[str(index)]) for index in self._shards.own if str(index) in saved}
        self.seek(position, Bookmark(places))

    def epoch_size(self) -> int | None:
        """The size of as many full batches as an epoch has by the shards' `len()`."""
        size_of = self._batcher.size_of_micro_batch
        own = [(stated_length(stream) or 0) / size_of(index) for index, stream in self._shards.own.items()]
        batches = list(itertools.chain(*self._context.gather(own)))
        if not all(batches):
            return None
        self._promised_batches = math.floor(min(batches)) if self.drop_last else math.ceil(max(batches))
        return self._promised_batches * self._batcher.global_batch_size or None

    def read_next(self, batcher: MicroBatcher, records: int | None) -> tuple[Batch, Bookmark] | None:
        position = self.position
        self.iteration = self.iteration or self._open(batcher, position)
        read = next(self.iteration)
        if position.batches == 0 and batcher.split == "train":
            self._require_examples(read)
            self._compare_beginnings(read)
        local = _as_local_batch(read)
        *counts, examples, other_order = self._context.sum(
            [*batcher.counts_to_sum(local), local.examples, local.other_order]
        )
        if examples == 0 or (self.drop_last and examples < batcher.global_batch_size):
            self.end_epoch(int(examples))
            return None
        if other_order:
            self.refuse_other_examples(batcher)
        return batcher.whole_batch(local, counts, int(examples), position.epoch, pad=True), local.bookmark

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        batches = map(_as_local_batch, self._read(batcher, Position(), {}, self._workers if ahead else 0))
        limit = records and math.ceil(records / batcher.global_batch_size)
        return itertools.takewhile(lambda local: local.examples, itertools.islice(batches, limit))

    def _open(self, batcher: MicroBatcher, start: Position) -> Iterator[list[ShardBatch]]:
        if start.offset and any(map(is_read_from_the_start, self._shards.own.values())):
            self._context.note(
                f"The shards of {self.name} have no state that can be loaded, so they are read again from the start "
                "of the epoch to the saved position."
            )
        return self._read(batcher, start, self.bookmark.state or {}, self._workers)

    def _read(
        self, batcher: MicroBatcher, start: Position, places: dict[int, ShardPlace], workers: int
    ) -> Iterator[list[ShardBatch]]:
        """Each batch's part from this rank's shards, without end. Each loader process reads shards of its own."""
        indices, pin = list(self._shards.own), accelerator.is_gpu(self._context.device)
        groups = np.array_split(np.array(indices, int), max(1, min(workers, len(indices))))
        readers = (read_shards(self._shards, group.tolist(), batcher, start, places) for group in groups)
        for read in zip(*(iterate_ahead(reader, workers if indices else 0, pin) for reader in readers), strict=True):
            yield [shard for each in read for shard in each.shards]

    def _require_examples(self, first: list[ShardBatch]) -> None:
        empty = self._context.gather([shard.index for shard in first if not shard.examples])
        if indices := sorted(itertools.chain(*empty)):
            raise Refusal(too_few_files(self._batcher, f"Shard {indices[0]} has no examples."))

    def _compare_beginnings(self, first: list[ShardBatch]) -> None:
        """Refuses shards that are all the same. Files may begin alike, so in doubt it reads further."""
        checksums = list(itertools.chain(*self._context.gather([shard.place.checksum for shard in first])))
        if len(checksums) == 1 or len(set(checksums)) > 1:
            return
        plain = replace(self._batcher, collate=len, count=None, progress=None)
        *_, last = itertools.islice(self._read(plain, Position(), {}, self._workers), _COMPARED_BATCHES)
        if len(set(itertools.chain(*self._context.gather([shard.place.checksum for shard in last])))) == 1:
            why = f"Every example would be used {len(checksums)} times."
            fix = "Give each shard its own files, as in files[index::num_shards]."
            raise refusal(f"all shards of {self.name} begin with the same examples", why, fix)

    def finish_epoch(self, dropped: int) -> Bookmark:
        assert self.iteration is not None
        if dropped and self._context.sum([sum(shard.examples for shard in next(self.iteration))])[0]:
            self._context.note(
                f"With drop_last=true, an epoch of {self.name} ends when its shortest shard ends, so the rest of the "
                "longer ones is not used. Use drop_last=false, or give all shards equally many examples."
            )
        size_of, places = self._batcher.size_of_micro_batch, self.bookmark.state or {}
        own = max((math.ceil(place.examples / size_of(index)) for index, place in places.items()), default=0)
        if self._promised_batches and (batches := max(self._context.gather(own))) != self._promised_batches:
            self._context.note(
                f"An epoch of {self.name} had {batches} batches, and the len() of its shards gave "
                f"{self._promised_batches} for the learning-rate schedule. Let len() count one shard's examples, or "
                "set scheduler.total_steps."
            )
        return Bookmark()


def _as_local_batch(read: list[ShardBatch]) -> LocalBatch:
    bookmark = Bookmark({shard.index: shard.place for shard in read})
    examples, other_order = sum(shard.examples for shard in read), any(shard.other_order for shard in read)
    return LocalBatch([shard.micro for shard in read], examples, bookmark, other_order)
