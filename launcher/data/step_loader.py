"""The loader: it yields each step's batches, split over the ranks without padding, and tracks the position."""

import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from launcher.config.schema import ENDLESS, Length, Loading
from launcher.data.batches import Batch, LocalBatch, MicroBatch, StepData
from launcher.data.indexed import IndexedSource
from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import BatchIndices, batch_indices
from launcher.data.own_order import OrderFunction
from launcher.data.position import Bookmark, Position
from launcher.data.prefetch import Lookahead, map_ahead
from launcher.data.streams import is_stream
from launcher.data.streams.sharded.shards import Shards, shards_of
from launcher.data.streams.sharded.source import ShardedSource
from launcher.data.streams.source import StreamSource
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal

_ONE_EPOCH = Length(epochs=1)

Source = StreamSource | ShardedSource
_ReadBatch = tuple[BatchIndices, LocalBatch, list[float]]  # with the counts of all ranks


def _open_stream(stream: Any, batcher: MicroBatcher, context: Context, loading: Loading, drop_last: bool) -> Source:
    if loading.streams == "sharded":
        if shards := stream if isinstance(stream, Shards) else shards_of(stream, batcher, context):
            return ShardedSource(shards, batcher, context, loading.workers, drop_last)
        loading = replace(loading, streams="auto")
    return StreamSource(stream, batcher, context, loading, drop_last)


class StepLoader:
    """Yields one `StepData` per step, from `position` up to `length`. An empty length means one epoch."""

    def __init__(
        self,
        dataset: Any,
        batcher: MicroBatcher,
        context: Context,
        loading: Loading,
        *,
        length: Length = _ONE_EPOCH,
        aggregation_frequency: int = 1,
        shuffle: bool = False,
        order: OrderFunction | None = None,
        drop_last: bool = False,
        micro_batch_size_is_default: bool = False,
        set_epoch: bool = True,
    ) -> None:
        self.name, self.set_name = batcher.dataset_name, batcher.set_name
        if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
            why = "The launcher makes the batches itself, so it would take each of these batches for one example."
            fix = "Return its dataset. Use global_batch_size, shuffle, loader.workers and collate for its arguments."
            raise refusal(f"{self.name} is a DataLoader", why, fix)
        self.dataset, self.position = dataset, Position()
        # A default size depends on the number of slots, so a resumed run replaces it with the saved size.
        self.micro_batch_size_is_default = micro_batch_size_is_default
        self._batcher, self._context, self._workers = batcher, context, loading.workers
        self._length = length if length != Length() else _ONE_EPOCH
        self._batches_per_step = aggregation_frequency
        self._pin = accelerator.is_gpu(context.device)
        self._before_last_step = (self.position, Bookmark())
        self._upcoming: weakref.ref[Lookahead[_ReadBatch]] | None = None  # the iterator owns it, and its processes
        self.on_micro_batch: Callable[[MicroBatch], None] = lambda micro: None  # is told what `one_epoch` yields
        # One of the two is None.
        self._indexed: IndexedSource | None = None
        self._stream: Source | None = None
        if is_stream(dataset):
            if order is not None:
                why = f"{self.name} is a stream, which has no indices."
                fix = "Return a dataset with __len__ and __getitem__, or let the stream choose its order itself."
                raise refusal("order() with a stream", why, fix)
            self._stream = _open_stream(dataset, batcher, context, loading, drop_last)
            needs_size = batcher.split == "train" and (self._length.epochs or self._length.records)
            self._epoch_size = self._stream.stated_epoch_size() if needs_size else None
        else:
            self._indexed = IndexedSource(
                dataset, batcher, context, shuffle=shuffle, order=order, drop_last=drop_last, set_epoch=set_epoch
            )
            self._epoch_size = self._indexed.epoch_size
        # False if each rank has a stream of its own.
        self.is_shared = self._stream is None or self._stream.is_shared

    def __iter__(self) -> Iterator[StepData]:
        source = self._indexed_batches() if self._stream is None else self._streamed_batches(self._stream)
        while True:
            self._before_last_step = (self.position, self._bookmark)
            batches: list[Batch] = []
            ready = self._batches_read_ahead()
            while len(batches) < self._batches_per_step and not self.is_done and (batch := next(source, None)):
                batches.append(batch)
            if not batches:
                self._seek(self._bookmark)  # This ends a stream's loader process.
                return
            self.position = self.position.after_step()
            per_batch = self._batcher.micro_batches_per_batch
            default_size = self.micro_batch_size if self.micro_batch_size_is_default else None
            number, epoch = self.position.steps, batches[-1].epoch
            yield StepData(number, epoch, batches, per_batch, default_size, was_read_ahead=ready >= len(batches))

    def _batches_read_ahead(self) -> int:
        upcoming = self._upcoming and self._upcoming()
        return upcoming.ready if upcoming else 0

    @property
    def is_done(self) -> bool:
        return self.position.has_reached(self._length)

    @property
    def total_steps(self) -> int | None:
        """The number of steps in the whole length. None if a stream would have to be read to find out."""
        length, size = self._length, self._batcher.global_batch_size
        if length.steps:
            return None if length == ENDLESS else length.steps
        batches = length.batches
        if batches is None and self._epoch_size is not None:
            epochs, rest = (length.epochs, 0) if length.epochs else divmod(length.records or 0, self._epoch_size)
            batches = epochs * math.ceil(self._epoch_size / size) + math.ceil(rest / size)
        return None if batches is None else math.ceil(batches / self._batches_per_step)

    @property
    def micro_batch_size(self) -> int:
        return self._batcher.micro_batch_size

    def set_micro_batch_size(self, size: int) -> None:
        """Takes effect with the next `iter()`."""
        self._batcher = replace(self._batcher, micro_batch_size=size)
        self._seek(self._bookmark)

    @property
    def batch_size(self) -> int:
        return self._batcher.global_batch_size

    def keep_all_ranks_busy(self) -> None:
        """For `one_epoch`: makes the batches larger, if that gives all ranks equal work and the same micro-batches."""
        per_batch, rest = divmod(self.batch_size, self.micro_batch_size)
        if self._indexed and not rest and self._length == _ONE_EPOCH:
            per_batch += -per_batch % self._context.size
            self._batcher = replace(self._batcher, global_batch_size=per_batch * self.micro_batch_size)

    def rewind_step(self) -> None:
        """Goes back to the start of the step that was yielded last. Takes effect with the next `iter()`."""
        self.position, bookmark = self._before_last_step
        self._seek(bookmark)

    def find_epoch_end(self) -> None:
        """Moves `position` to the next epoch if this one has no more batches. All ranks must call it.

        A stream shows its end only when it is read further, so this reads the next batch, and keeps it.
        """
        if self._stream is not None and self.position.offset and not self.is_done:
            self._epoch_goes_on(self._stream)

    @property
    def reads_in_processes(self) -> bool:
        return self._workers > 0

    def read_ahead(self) -> None:
        """Reads and counts the next step's batches, or a stream's next batch. All ranks must call it.

        It does not go beyond the epoch or the length, nor change what `state_dict` would resume from.
        """
        self.find_epoch_end()
        upcoming, source, position = self._upcoming and self._upcoming(), self._indexed, self.position
        if upcoming and source and position.offset and not self.is_done and (self._workers or not source.has_state):
            in_epoch = math.ceil((source.epoch_size - position.offset) / self.batch_size)
            in_length = self._length.batches - position.batches if self._length.batches else in_epoch
            upcoming.fill(min(self._batches_per_step, in_epoch, in_length))

    def state_dict(self) -> dict[str, Any]:
        """With a sharded stream, all ranks must call this and `load_state_dict`."""
        sharded = self._sharded
        bookmark = Bookmark() if sharded else self._bookmark
        return {
            "position": asdict(self.position),
            "stream_state": bookmark.state,
            "stream_checksum": bookmark.checksum,
            "dataset_state": self._indexed and self._indexed.state(),
            "examples": self._examples,
            "micro_batch_size": self.micro_batch_size,
            "own_streams": 0 if self.is_shared else self._context.size,
            **(self._indexed.order_state(self.position) if self._indexed else {}),
            **({"shards": sharded.saved_places()} if sharded else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["examples"] != self._examples:
            why = f"It had {state['examples']} training examples, and now there are {self._examples}."
            raise refusal("the run cannot be resumed", why, "Restore the data, or start a new run with init_from=.")
        self._require_same_shards(state)
        if state["own_streams"] != (0 if self.is_shared else self._context.size):
            why = "When each slot has its own stream, the saved position is valid only for the same number of slots."
            raise refusal(f"resuming on {self._context.size} slots", why, "Resume on as many slots as the run had.")
        self.position = Position(**state["position"])
        self._seek(Bookmark(state["stream_state"], state["stream_checksum"]))
        if self._sharded:
            self._sharded.load_places(state["shards"])
        if self._indexed:
            self._indexed.load_order_state(self.position, state)
            self._indexed.load_state(self._batcher, self.position, state["dataset_state"])

    def one_epoch(self) -> Generator[MicroBatch, None, None]:
        """This rank's micro-batches of one unshuffled epoch, or of the loader's length if that is shorter.

        Those with a count of 0 are included. It runs no collective, and leaves `position` alone.
        """
        length = self._length
        batches = length.steps * self._batches_per_step if length.steps else length.batches
        records = batches * self._batcher.global_batch_size if batches else length.records
        return self._unshuffled(self._batcher, ahead=True, records=records)

    def first_micro_batch(self) -> MicroBatch:
        """The first micro-batch with items in the unshuffled data, whichever rank calls it."""
        if self._sharded:  # Only rank 0 has the first shard, so all ranks must call this.
            return self._context.run_on_rank_0(self._first_micro_batch)
        return self._first_micro_batch()

    def _first_micro_batch(self) -> MicroBatch:
        with closing(self._unshuffled(replace(self._batcher, rank=0, ranks=1), ahead=False)) as micro_batches:
            first = next((micro for micro in micro_batches if micro.count), None)
        if first is None:
            raise TrainingError(f"{self.name} has no items to train on.")
        return first

    def _require_same_shards(self, state: dict[str, Any]) -> None:
        if ("shards" in state) != (self._sharded is not None):
            why = "The saved position is that of a stream " + ("in shards." if "shards" in state else "without shards.")
            fix = "Keep loader.streams as the run had it, or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        if self._sharded and state["micro_batch_size"] != self.micro_batch_size:
            why = "With loader.streams=sharded, it decides which files each shard has."
            fix = f"Use micro_batch_size={state['micro_batch_size']}, or start a new run with init_from=."
            raise refusal(f"resuming with micro_batch_size={self.micro_batch_size}", why, fix)

    @property
    def _sharded(self) -> ShardedSource | None:
        return self._stream if isinstance(self._stream, ShardedSource) else None

    @property
    def _examples(self) -> int | None:
        return self._indexed.examples if self._indexed else None

    @property
    def _bookmark(self) -> Bookmark:
        return self._stream.bookmark if self._stream else Bookmark()

    def _seek(self, bookmark: Bookmark) -> None:
        if self._stream:
            self._stream.seek(bookmark)

    def _unshuffled(
        self, batcher: MicroBatcher, ahead: bool, records: int | None = None
    ) -> Generator[MicroBatch, None, None]:
        if self._stream:
            batches = self._stream.from_the_start(batcher, ahead, records)
        else:
            assert self._examples is not None
            records = min(self._examples, records or self._examples)
            order = batch_indices(Position(), self._examples, batcher.global_batch_size, None, records)
            read = partial(batcher.read_indexed, self.dataset)
            batches = map_ahead(read, order, self._workers if ahead else 0, self._pin)
        for batch in batches:
            for micro in filter(None, batch.micro_batches):
                self.on_micro_batch(micro)
                yield micro

    def _indexed_batches(self) -> Iterator[Batch]:
        assert self._indexed is not None
        while not self.is_done:
            yield from self._read_indexed(self._indexed, self._batcher)

    def _read_indexed(self, source: IndexedSource, batcher: MicroBatcher) -> Iterator[Batch]:
        source.forget_before(self._before_last_step[0].epoch)
        order = source.batches(batcher, self.position, self.position.records_left(self._length))
        # Loader processes read ahead, and must not begin an epoch that is never trained.
        epochs = self._length.epochs or math.inf
        to_read, order = itertools.tee(itertools.takewhile(lambda batch: batch.epoch < epochs, order))
        read = map_ahead(partial(source.read, batcher), to_read, self._workers, self._pin)

        def counted(batch: BatchIndices, local: LocalBatch) -> _ReadBatch:
            source.set_epoch(batcher, batch.epoch)  # The recipe may look at this process's dataset too.
            if batcher.count is None:
                return batch, local, [len(batch.indices)]
            return batch, local, self._context.sum(batcher.counts_to_sum(local))

        upcoming = Lookahead(itertools.starmap(counted, zip(order, read, strict=True)))
        self._upcoming = weakref.ref(upcoming)
        for batch, local, counts in upcoming:
            size = len(batch.indices)
            self.position = self.position.after_batch(size, size)
            if self.position.offset >= source.epoch_size:
                self.position = self.position.after_epoch()
            yield batcher.whole_batch(local, counts, size, batch.epoch, pad=False)

    def _streamed_batches(self, stream: Source) -> Iterator[Batch]:
        batch_size = self._batcher.global_batch_size
        while not self.is_done:
            if self._epoch_goes_on(stream):
                batch, size = stream.take(), min(batch_size, self.position.records_left(self._length) or batch_size)
                self.position = self.position.after_batch(batch.examples if self.is_shared else size, batch.examples)
                yield batch

    def _epoch_goes_on(self, stream: Source) -> bool:
        goes_on = stream.has_next(self._batcher, self.position, self.position.records_left(self._length))
        if not goes_on:
            self.position = self.position.after_epoch()
        return goes_on
