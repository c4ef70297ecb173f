"""The loader: it yields each step's batches, split over the ranks without padding, and tracks the position."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from launcher.config.schema import Length, Loading
from launcher.data.batches import Batch, LocalBatch, MicroBatch, StepData
from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import BatchIndices, batch_indices
from launcher.data.position import Position
from launcher.data.prefetch import iterate_ahead, map_ahead
from launcher.data.streams import is_stream
from launcher.data.streams.reading import preserving_state, read_stream
from launcher.data.streams.sharing import is_shared_stream
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal

_ONE_EPOCH = Length(epochs=1)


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
        drop_last: bool = False,
        micro_batch_size_is_default: bool = False,
    ) -> None:
        self.dataset, self.position = dataset, Position()
        # A default size depends on the number of slots, so a resumed run replaces it with the saved size.
        self.micro_batch_size_is_default = micro_batch_size_is_default
        self._batcher, self._context, self._workers = batcher, context, loading.workers
        self._length = length if length != Length() else _ONE_EPOCH
        self._batches_per_step, self._shuffle, self._drop_last = aggregation_frequency, shuffle, drop_last
        self._pin = accelerator.is_gpu(context.device)
        self._name = f'dataset("{batcher.split}")'
        self._stream_state: Any = None
        self._before_last_step = (self.position, self._stream_state)
        # The two sizes are None for a stream.
        self._examples = None if is_stream(dataset) else len(dataset)
        self._epoch_size = None if self._examples is None else self._examples_per_epoch(self._examples)
        # False if each rank has a stream of its own.
        self.is_shared = self._examples is not None or is_shared_stream(dataset, batcher, context, loading.streams)

    def __iter__(self) -> Iterator[StepData]:
        source = self._indexed_batches() if self._examples is not None else self._streamed_batches()
        while True:
            self._before_last_step = (self.position, self._stream_state)
            batches: list[Batch] = []
            while len(batches) < self._batches_per_step and not self.is_done and (batch := next(source, None)):
                batches.append(batch)
            if not batches:
                return
            self.position = self.position.after_step()
            per_batch = math.ceil(self._batcher.global_batch_size / self._batcher.micro_batch_size)
            yield StepData(self.position.steps, batches[-1].epoch, batches, per_batch)

    @property
    def is_done(self) -> bool:
        return self.position.has_reached(self._length)

    @property
    def total_steps(self) -> int | None:
        """The number of steps in the whole length. None if a stream would have to be read to find out."""
        length, size = self._length, self._batcher.global_batch_size
        if length.steps:
            return length.steps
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

    def rewind_step(self) -> None:
        """Goes back to the start of the step that was yielded last. Takes effect with the next `iter()`."""
        self.position, self._stream_state = self._before_last_step

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": asdict(self.position),
            "stream_state": self._stream_state,
            "examples": self._examples,
            "micro_batch_size": self.micro_batch_size,
            "own_streams": 0 if self.is_shared else self._context.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["examples"] != self._examples:
            why = f"It had {state['examples']} training examples, and now there are {self._examples}."
            raise refusal("the run cannot be resumed", why, "Restore the data, or start a new run with init_from=.")
        if state["own_streams"] != (0 if self.is_shared else self._context.size):
            why = "When each slot has its own stream, the saved position is valid only for the same number of slots."
            raise refusal(f"resuming on {self._context.size} slots", why, "Resume on as many slots as the run had.")
        self.position, self._stream_state = Position(**state["position"]), state["stream_state"]

    def one_epoch(self) -> Iterator[MicroBatch]:
        """This rank's micro-batches of one unshuffled epoch. It runs no collective, and leaves `position` alone."""
        return self._unshuffled(self._batcher, self.is_shared, self._workers)

    def first_micro_batch(self) -> MicroBatch:
        """The first micro-batch of the unshuffled data, whichever rank calls it."""
        with preserving_state(self.dataset):
            micro = next(self._unshuffled(replace(self._batcher, rank=0, ranks=1), shared=True, workers=0), None)
        if micro is None:
            raise TrainingError(f"{self._name} has no items to train on.")
        return micro

    def _unshuffled(self, batcher: MicroBatcher, shared: bool, workers: int) -> Iterator[MicroBatch]:
        if self._examples is None:
            batches = iterate_ahead(read_stream(self.dataset, batcher, shared, Position()), workers, self._pin)
        else:
            order = self._order(Position(), self._examples, shuffle=False, records=self._examples)
            batches = map_ahead(partial(batcher.read_indexed, self.dataset), order, workers, self._pin)
        return (micro for batch in batches for micro in batch.micro_batches if micro)

    def _order(self, start: Position, epoch_size: int, shuffle: bool, records: int | None) -> Iterator[BatchIndices]:
        assert self._examples is not None
        return batch_indices(
            start,
            examples=self._examples,
            epoch_size=epoch_size,
            batch_size=self._batcher.global_batch_size,
            shuffle=shuffle,
            seed=self._batcher.seed,
            records=records,
        )

    def _indexed_batches(self) -> Iterator[Batch]:
        assert self._epoch_size is not None
        records = self.position.records_left(self._length)
        to_read, order = itertools.tee(self._order(self.position, self._epoch_size, self._shuffle, records))
        read = map_ahead(partial(self._batcher.read_indexed, self.dataset), to_read, self._workers, self._pin)
        for batch, local in zip(order, read, strict=True):
            size = len(batch.indices)
            count = size if self._batcher.count is None else int(self._context.sum([local.count])[0])
            self.position = self.position.after_batch(size, size)
            if self.position.offset >= self._epoch_size:
                self.position = self.position.after_epoch()
            yield Batch(local.micro_batches, count, size, batch.epoch)

    def _streamed_batches(self) -> Iterator[Batch]:
        batcher, batch_size = self._batcher, self._batcher.global_batch_size
        micro_steps = len(batcher.local_ranges(batch_size))
        while not self.is_done:
            start, records = self.position, self.position.records_left(self._length)
            stream = read_stream(self.dataset, batcher, self.is_shared, start, self._stream_state, records)
            read = iterate_ahead(stream, self._workers, self._pin)
            while True:
                size = min(batch_size, self.position.records_left(self._length) or batch_size)
                # A rank whose stream has ended takes idle steps until the streams of all ranks have ended.
                local = next(read, None) or LocalBatch([], 0, self._stream_state)
                count, examples = map(int, self._context.sum([local.count, local.examples]))
                if examples == 0 or (self._drop_last and examples < size):
                    break
                self._stream_state = local.stream_state
                self.position = self.position.after_batch(examples if self.is_shared else size, examples)
                idle: list[MicroBatch | None] = [None] * (micro_steps - len(local.micro_batches))
                yield Batch(local.micro_batches + idle, count, examples, start.epoch)
            if self.position.offset == 0:
                raise TrainingError(
                    f"{self._name} gave no {'whole batch' if self._drop_last else 'examples'} in epoch {start.epoch}. "
                    "A stream must start from the beginning each time it is iterated."
                )
            self.position, self._stream_state = self.position.after_epoch(), None

    def _examples_per_epoch(self, examples: int) -> int:
        size = self._batcher.global_batch_size
        if examples == 0:
            fix = "Return a dataset with examples" + (", or None to skip it." if "validation" in self._name else ".")
            raise refusal(f"{self._name} is empty", "Its length is 0.", fix)
        if self._drop_last and examples < size:
            why = f"{self._name} has {examples} examples, which is less than one batch."
            fix = "Use drop_last=false, or a smaller batch."
            raise refusal(f"drop_last=true with global_batch_size={size}", why, fix)
        return examples - examples % size if self._drop_last else examples
