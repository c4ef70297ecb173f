"""The loader: it yields each step's batches, split over the ranks without padding, and tracks the position."""

import copy
import itertools
import math
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from torch.utils.data import DataLoader

from launcher.config.schema import ENDLESS, Length, Loading
from launcher.data.batch_sizes import EARLIER_BATCHES, EarlierBatches
from launcher.data.batches import Batch, MicroBatch, StepData
from launcher.data.dataset_state import keeps_state
from launcher.data.indexed import IndexedSource
from launcher.data.inspection import find_generators
from launcher.data.micro_batches import MicroBatcher
from launcher.data.own_order import OrderFunction
from launcher.data.position import Bookmark, Position, ReadingProgress, Shown
from launcher.data.sample import read_aside
from launcher.data.source import Source
from launcher.data.streams import is_stream
from launcher.data.streams.sharded.shards import Shards, shards_of
from launcher.data.streams.sharded.source import ShardedSource
from launcher.data.streams.source import StreamSource
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal

_ONE_EPOCH = Length(epochs=1)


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
        progress: Shown | None = None,
        ends_step_with_epoch: bool = False,
    ) -> None:
        self.name, self.set_name = batcher.dataset_name, batcher.set_name
        if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
            why = "The launcher makes the batches itself, so it would take each of these batches for one example."
            fix = "Return its dataset. Use global_batch_size, shuffle, loader.workers, order and collate for the rest."
            raise refusal(f"{self.name} is a DataLoader", why, fix)
        self.dataset = dataset
        # A stream's own generators go on as they would in a plain loop.
        readers = {
            "dataset": None if is_stream(dataset) else dataset,
            "collate": batcher.collate,
            "count": batcher.count,
        }
        reading = ReadingProgress(progress, aggregation_frequency) if progress else None
        generators = find_generators(readers | {"order": order})
        batcher = replace(batcher, progress=reading, generators=generators, batches_per_step=aggregation_frequency)
        # A default size depends on the number of slots, so a resumed run replaces it with the saved size.
        self.micro_batch_size_is_default = micro_batch_size_is_default
        self._batcher, self._context, self._workers = batcher, context, loading.workers
        self._length = length if length != Length() else _ONE_EPOCH
        self._batches_per_step, self._drop_last = aggregation_frequency, drop_last
        self._ends_step_with_epoch = ends_step_with_epoch
        self._before_last_step = (Position(), Bookmark())
        self.on_micro_batch: Callable[[MicroBatch], None] = lambda micro: None  # is told what `one_epoch` yields
        self.more_state: dict[str, Any] = {}  # is saved with the loader's own
        self._source: Source
        self._indexed: IndexedSource | None = None
        if not is_stream(dataset):
            options = {"shuffle": shuffle, "drop_last": drop_last, "set_epoch": set_epoch}
            self._indexed = IndexedSource(dataset, batcher, context, loading.workers, order=order, **options)
            self._source = self._indexed
        elif batcher.by_length:
            why = f"{self.name} is a stream, whose lengths are not known in advance."
            fix = "Return a dataset with __len__ and __getitem__, or use micro_batch_size."
            raise refusal(f"micro_batch_tokens={batcher.by_length.tokens} with a stream", why, fix)
        elif order is None:
            self._source = _open_stream(dataset, batcher, context, loading, drop_last)
        else:
            why = f"{self.name} is a stream, which has no indices."
            fix = "Return a dataset with __len__ and __getitem__, or let the stream choose its order itself."
            raise refusal("order() with a stream", why, fix)
        needs_size = batcher.split == "train" and (self._length.epochs or self._length.records)
        self._epoch_size = self._source.epoch_size() if needs_size or self._source.examples else None
        self.is_shared = self._source.is_shared
        self._is_sharded = isinstance(self._source, ShardedSource)

    def __iter__(self) -> Iterator[StepData]:
        source = self._source
        upcoming = source.batches(self._batcher, self._length)
        while True:
            self._before_last_step = (source.position, source.bookmark)
            batches: list[Batch] = []
            ready = len(source.ready)
            while len(batches) < self._batches_per_step and not self.is_done and (batch := next(upcoming, None)):
                batches.append(batch)
                if self._ends_step_with_epoch and source.position.epoch > batch.epoch:
                    break
            if not batches:
                self.stop_reading()
                return
            source.position = source.position.after_step()
            per_batch = max(batch.parts for batch in batches) or self._batcher.micro_batches_per_batch
            default_size = self.micro_batch_size if self.micro_batch_size_is_default else None
            number, epoch = source.position.steps, batches[-1].epoch
            yield StepData(number, epoch, batches, per_batch, default_size, was_read_ahead=ready >= len(batches))

    @property
    def position(self) -> Position:
        return self._source.position

    def stop_reading(self) -> None:
        """Ends a stream's loader process. The position stays."""
        self._source.seek(self._source.position, self._source.bookmark)

    @property
    def counts_examples(self) -> bool:
        """Whether it has no `count` function."""
        return self._batcher.count is None

    def collate(self, examples: Any) -> Any:
        return self._batcher.collate(examples)

    @property
    def is_done(self) -> bool:
        return self.position.has_reached(self._length)

    def find_other_epochs(self, saved: Mapping[str, Any] | None) -> None:
        """Tells `total_steps` if the epochs differ in length, before `saved` is loaded. All ranks must call it."""
        if self._indexed and saved:
            self._indexed.epochs_differ = saved.get("epochs_differ", False)
        elif self._indexed:
            self._indexed.find_other_epochs(self._batcher, self._length.epochs or 0)

    @property
    def total_steps(self) -> int | None:
        """The number of steps in the whole length. None if the data would have to be read to find out."""
        if self._length.steps:
            return None if self._length == ENDLESS else self._length.steps
        start, per_step = self._batcher.earlier.end, self._batches_per_step
        if (left := self._batches_after(start, self._length)) is None:
            return None
        if not self._ends_step_with_epoch or per_step == 1:
            return start.steps + math.ceil(max(0, left) / per_step)
        first, two = (self._batches_after(start, Length(epochs=start.epoch + number)) for number in (1, 2))
        if first is None or two is None:
            return None
        epochs, rest = divmod(max(0, left - first), two - first)
        steps = [math.ceil(batches / per_step) for batches in (max(0, min(left, first)), two - first, rest)]
        return start.steps + steps[0] + epochs * steps[1] + steps[2]

    def _batches_after(self, start: Position, length: Length) -> int | None:
        indexed = self._indexed
        if length.batches:
            return length.batches - start.batches
        if self._epoch_size is None or (indexed and indexed.epochs_differ):
            return None
        if not indexed or (ends := indexed.own_ends) is None:
            examples = self._epoch_size + self._source.left_over
            return self._batcher.earlier.batches_after(length, examples, self.batch_size, self._drop_last)
        if length.epochs:
            return length.epochs * len(ends) - start.batches
        records = length.records or 0
        return int(ends.searchsorted(records)) + 1 - start.batches if records <= ends[-1] else None

    @property
    def own_batches(self) -> int:
        """How many batches the recipe's `order` gives in epoch 0. It is 0 if the launcher makes them."""
        return 0 if not self._indexed or self._indexed.own_ends is None else len(self._indexed.own_ends)

    def set_earlier_batches(self, state: list[dict[str, Any]]) -> None:
        """For a run in which a resume has changed the batch size or the aggregation. It goes before the loading."""
        if state[-1]["size"] != self.batch_size and (self._is_sharded or not self.is_shared):
            why = "It decides which examples each of the stream's shards or slots gets."
            fix = f"Use global_batch_size={state[-1]['size']}, and change aggregation_frequency instead."
            raise refusal(f"resuming with global_batch_size={self.batch_size}", why, fix)
        self._batcher = replace(self._batcher, earlier=EarlierBatches.from_state(state))
        self.more_state[EARLIER_BATCHES] = state

    @property
    def micro_batch_size(self) -> int:
        return self._batcher.micro_batch_size

    @property
    def micro_batch_tokens(self) -> int | None:
        by_length = self._batcher.by_length
        return by_length.tokens if by_length and self._indexed and self._indexed.is_cut_by_length else None

    @property
    def size_in_use(self) -> int | None:
        """`micro_batch_size`, or None if the lengths or the size of each batch decide the cut."""
        return None if self.micro_batch_tokens or (self.own_batches and self._batcher.shares) else self.micro_batch_size

    def set_micro_batch_size(self, size: int) -> None:
        """Takes effect with the next `iter()`."""
        self._batcher = replace(self._batcher, micro_batch_size=size)
        self._source.seek(self.position, self._source.bookmark)

    @property
    def batch_size(self) -> int:
        return self._batcher.global_batch_size

    def keep_all_ranks_busy(self) -> None:
        """For `one_epoch`: makes the batches larger, if that gives all ranks equal work and the same micro-batches."""
        per_batch, rest = divmod(self.batch_size, self.micro_batch_size)
        if self._source.examples and self.size_in_use and not rest and self._length == _ONE_EPOCH:
            per_batch += -per_batch % self._context.size
            self._batcher = replace(self._batcher, global_batch_size=per_batch * self.micro_batch_size)

    def rewind_step(self) -> None:
        """Goes back to the start of the step that was yielded last. Takes effect with the next `iter()`."""
        self._source.seek(*self._before_last_step)

    def find_epoch_end(self) -> None:
        """Moves `position` to the next epoch if this one has no more batches. All ranks must call it.

        A stream shows its end only when it is read further, so this reads the next batch, and keeps it.
        """
        self._read_ahead(0)

    @property
    def reads_in_processes(self) -> bool:
        return self._workers > 0

    @property
    def upcoming(self) -> MicroBatch | None:
        """This rank's next micro-batch, if it has been read ahead."""
        return next((micro for batch in self._source.ready for micro in batch.micro_batches), None)

    def read_ahead(self) -> None:
        """Reads and counts the next step's batches, or a stream's next batch. All ranks must call it.

        It does not go beyond the epoch or the length, nor change what `state_dict` would resume from.
        """
        self._read_ahead(self._batches_per_step)

    def _read_ahead(self, batches: int) -> None:
        if self.position.offset and not self.is_done:
            self._source.read_ahead(self._batcher, self._length, batches)

    def state_dict(self) -> dict[str, Any]:
        """With a sharded stream, all ranks must call this and `load_state_dict`."""
        return self._state_of(self._source)

    def state_after(self, step: int) -> dict[str, Any] | None:
        """`state_dict` as it was after the last whole step, although the next may be read. No other rank is needed.

        None if other ranks have a part of it, or if the dataset's own state may have changed since.
        """
        source = copy.copy(self._source)
        if self._context.size > 1 and (self._is_sharded or not self.is_shared):
            return None
        if self._before_last_step[0].steps == step:
            if source.examples and keeps_state(self.dataset) and not self._workers:
                return None
            source.seek(*self._before_last_step)
        return self._state_of(source)

    def _state_of(self, source: Source) -> dict[str, Any]:
        return {
            "position": asdict(source.position),
            **dict.fromkeys(("stream_state", "stream_checksum", "dataset_state")),
            "examples": self._source.examples,
            "micro_batch_size": self.size_in_use,
            **({"shares": self._batcher.shares} if self.own_batches and self._batcher.shares else {}),
            "own_streams": 0 if self.is_shared else self._context.size,
            **source.state_dict(),
            **self.more_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["examples"] != self._source.examples:
            why = f"It had {state['examples']} training examples, and now there are {self._source.examples}."
            raise refusal("the run cannot be resumed", why, "Restore the data, or start a new run with init_from=.")
        if ("shards" in state) != self._is_sharded:
            why = "The saved position is that of a stream " + ("in shards." if "shards" in state else "without shards.")
            fix = "Keep loader.streams as the run had it, or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        if state["own_streams"] != (0 if self.is_shared else self._context.size):
            why = "When each slot has its own stream, the saved position is valid only for the same number of slots."
            raise refusal(f"resuming on {self._context.size} slots", why, "Resume on as many slots as the run had.")
        self._source.load_state_dict(self._batcher, Position(**state["position"]), state)
        if self._batcher.progress:
            self._batcher.progress.start = self.position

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
        if self._is_sharded:  # Only rank 0 has the first shard, so all ranks must call this.
            return self._context.run_on_rank_0(self._first_micro_batch)
        return self._first_micro_batch()

    def first_examples(self, count: int) -> list[Any]:
        """Up to `count` examples from the start of the unshuffled data, the same on all ranks, which must all call it.

        It does not disturb a running epoch. The list is empty if the examples cannot be had one by one.
        """
        plain = replace(self._batcher.without_collating(), rank=0, ranks=1, progress=None)

        def read() -> bytes:
            try:
                batches = self._source.from_the_start(plain, False, count)
                parts = [micro.batch for batch in batches for micro in batch.micro_batches if micro]
                return pickle.dumps([each for part in parts if isinstance(part, list) for each in part][:count])
            except Exception:  # If the data are at fault, training shows that.
                return pickle.dumps([])

        # A second iteration could disturb a stream, so it runs in a process of its own.
        workers = self._workers if self._source.examples else 1
        return pickle.loads(self._context.run_on_rank_0(lambda: read_aside(read, self.dataset, workers)))

    def _first_micro_batch(self) -> MicroBatch:
        with closing(self._unshuffled(replace(self._batcher, rank=0, ranks=1), ahead=False)) as micro_batches:
            with_items = (micro for micro in micro_batches if micro.count)
            # Of those that are cut by length, one with many rows is the most likely to show the padding.
            candidates = itertools.islice(with_items, 8 if self.micro_batch_tokens else 1)
            first = max(candidates, key=lambda micro: len(micro.places), default=None)
        if first is None:
            raise TrainingError(f"{self.name} has no items to train on.")
        return first

    def _unshuffled(
        self, batcher: MicroBatcher, ahead: bool, records: int | None = None
    ) -> Generator[MicroBatch, None, None]:
        for batch in self._source.from_the_start(replace(batcher, progress=None), ahead, records):
            for micro in filter(None, batch.micro_batches):
                self.on_micro_batch(micro)
                yield micro
