"""An indexed dataset, with the calls that a plain loop makes on it: `set_epoch` and `state_dict`."""

import copy
import itertools
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from launcher.config.schema import Length
from launcher.data.batches import Batch, LocalBatch
from launcher.data.inspection import find_generators, fingerprint
from launcher.data.micro_batches import MicroBatcher
from launcher.data.own_order import OrderFunction, OwnOrder
from launcher.data.plan import MAX_LISTED_EXAMPLES, ComputedOrder, Order, PlannedBatch, epoch_order, plan_epoch
from launcher.data.position import Bookmark, Position, has_state
from launcher.data.prefetch import Lookahead, map_ahead
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal


class IndexedSource:
    """Reads a dataset that has `__len__` and `__getitem__`. Each loader process has its own copy of this object."""

    is_shared = True

    def __init__(
        self,
        dataset: Any,
        batcher: MicroBatcher,
        context: Context,
        workers: int,
        *,
        shuffle: bool,
        order: OrderFunction | None,
        drop_last: bool,
        set_epoch: bool,
    ) -> None:
        self._dataset, self._context, self._name = dataset, context, batcher.dataset_name
        self._workers, self._pin = workers, accelerator.is_gpu(context.device)
        self.position, self.bookmark = Position(), Bookmark()
        self._upcoming: weakref.ref[Lookahead[Batch]] | None = None  # the iterator owns it, and its processes
        self.examples: int | None = len(dataset)
        self._size = len(dataset)
        if self._size == 0:
            fix = "Return a dataset with examples" + (", or None to skip it." if "validation" in self._name else ".")
            raise refusal(f"{self._name} is empty", "Its length is 0.", fix)
        self._with_epoch = _having_set_epoch(dataset) if set_epoch else []
        self._epoch: int | None = None
        self._has_state, self._first_read_in = keeps_state(dataset), 0  # the process's id
        self._shuffle, self._computes_order = shuffle, self._size > MAX_LISTED_EXAMPLES
        self._own_order: OwnOrder | None = None
        if order is not None:
            self._set_epoch(batcher, 0)
            self._own_order = OwnOrder(order, dataset, batcher, context)
        self._indices_per_epoch = self._own_order.length if self._own_order else self._size
        self._epoch_size = self._examples_per_epoch(batcher.global_batch_size, drop_last)
        self._drop_last, self.left_over = drop_last, self._indices_per_epoch - self._epoch_size

    @property
    def ready(self) -> int:
        upcoming = self._upcoming and self._upcoming()
        return upcoming.ready if upcoming else 0

    def epoch_size(self) -> int:
        return self._epoch_size

    def seek(self, position: Position, bookmark: Bookmark) -> None:
        self.position = position

    def batches(self, batcher: MicroBatcher, length: Length) -> Iterator[Batch]:
        def counted(batch: PlannedBatch, local: LocalBatch) -> Batch:
            self._set_epoch(batcher, batch.epoch)  # The recipe may look at this process's dataset too.
            if local.changed_state:
                why = f"Reading {self._name} changes its state_dict(), and a loader worker's copy cannot be saved."
                raise refusal(f"loader.workers={self._workers}", why, "Use loader.workers=0, or remove that state.")
            size = len(batch.indices)
            counts = [size] if batcher.count is None else self._context.sum(batcher.counts_to_sum(local))
            return batcher.whole_batch(local, counts, size, batch.epoch, pad=False)

        steps, began_in = self.position.steps, self.position.epoch  # A step that is split anew goes back to its epoch.
        while not self.position.has_reached(length):
            self._set_epoch(batcher, self.position.epoch)
            if self._own_order:  # Loader processes get a copy of what the call has left, so it comes before they start.
                self._own_order.forget_before(began_in)
                self._own_order.indices(self.position.epoch)
            to_read, plan = itertools.tee(self._plan(batcher, self.position, length))
            read = map_ahead(
                partial(self._read_for_step, batcher),
                enumerate(to_read, self.position.batches),
                self._workers,
                self._pin,
            )
            upcoming = Lookahead(itertools.starmap(counted, zip(plan, read, strict=True)))
            self._upcoming = weakref.ref(upcoming)
            for batch in upcoming:
                if not self.position.batches:
                    self._dataset_state()  # If it cannot be saved, that must not wait for the first checkpoint.
                self.position = self.position.after_batch(batch.examples, batch.examples)
                if self.position.offset >= self._end_of(batcher, self.position.epoch):
                    self.position = self.position.after_epoch()
                yield batch
                if self.position.steps != steps:
                    steps, began_in = self.position.steps, self.position.epoch

    def read_ahead(self, batcher: MicroBatcher, length: Length, batches: int) -> None:
        # Reading may change the dataset's state, which a checkpoint must have from before that.
        if self._upcoming and (upcoming := self._upcoming()) and (self._workers or not self._has_state):
            end = self._end_of(batcher, self.position.epoch)
            in_epoch = math.ceil((end - self.position.offset) / batcher.global_batch_size)
            in_length = length.batches - self.position.batches if length.batches else in_epoch
            upcoming.fill(min(batches, in_epoch, in_length))

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        sizes = batcher.global_batch_size, batcher.micro_batch_size
        plan = plan_epoch(None, 0, 0, min(self._size, records or self._size), *sizes)
        return map_ahead(partial(self._read, batcher), plan, self._workers if ahead else 0, self._pin)

    def state_dict(self) -> dict[str, Any]:
        state = {"dataset_state": self._dataset_state()}
        if self._own_order is None:
            return state | ({"computed_order": True} if self._computes_order else {})
        return state | self._own_order.state_dict(self.position)

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None:
        if (length := state.get("order_length", self._size)) != self._indices_per_epoch:
            why = f"An epoch had {length} examples, and now it has {self._indices_per_epoch}."
            fix = "Restore the recipe's order(), or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        self.position, self._computes_order = position, state.get("computed_order", False)
        if self._own_order:
            self._own_order.load_state_dict(position, state)
        if state["dataset_state"] is not None and self._has_state:
            self._epoch = None
            if position.offset:  # The state is from after this call, which may reset it.
                self._set_epoch(batcher, position.epoch)
            self._dataset.load_state_dict(state["dataset_state"])
        if position.offset >= self._end_of(batcher, position.epoch):  # A larger batch no longer fits into this epoch.
            self.position = position.after_epoch()

    def _end_of(self, batcher: MicroBatcher, epoch: int) -> int:
        examples = self._indices_per_epoch
        return examples - batcher.earlier.dropped(epoch, examples, batcher.global_batch_size) * self._drop_last

    def _plan(self, batcher: MicroBatcher, start: Position, length: Length) -> Iterator[PlannedBatch]:
        """The batches that may be read ahead. With a recipe's `order`, which may use its state, that is one epoch."""
        offset, records = start.offset, start.records_left(length) or math.inf
        last = start.epoch + 1 if self._own_order else length.epochs
        sizes = batcher.global_batch_size, batcher.micro_batch_size
        for epoch in itertools.count(start.epoch):
            if epoch == last or not records:
                return
            stop = int(min(self._end_of(batcher, epoch), offset + records))
            yield from plan_epoch(self._order(batcher, epoch), epoch, offset, stop, *sizes)
            offset, records = 0, records - (stop - offset)

    def _order(self, batcher: MicroBatcher, epoch: int) -> Order | None:
        if self._own_order:
            return self._own_order.indices(epoch)
        shuffled = ComputedOrder if self._computes_order else epoch_order
        return shuffled(self._size, batcher.seed, epoch) if self._shuffle else None

    def _read_for_step(self, batcher: MicroBatcher, numbered: tuple[int, PlannedBatch]) -> LocalBatch:
        number, batch = numbered
        with batcher.reading(number, batch.epoch):
            self._set_epoch(batcher, batch.epoch)
            if not self._has_state or self._first_read_in == os.getpid():
                return self._read(batcher, batch)
            before = self._state_checksum() if self._workers else None
            local = self._read(batcher, batch)
            return replace(local, changed_state=before is not None and self._state_checksum() != before)

    def _read(self, batcher: MicroBatcher, batch: PlannedBatch) -> LocalBatch:
        local = batcher.read_indexed(self._dataset, batch)
        if local.examples and self._first_read_in != os.getpid():
            self._first_read_in = os.getpid()
            if self._find_generators(batcher):  # The dataset has made one on its first use, which was not seeded.
                return batcher.read_indexed(self._dataset, batch)
        return local

    def _find_generators(self, batcher: MicroBatcher) -> bool:
        """Whether there is a new one."""
        found, known = find_generators({"dataset": self._dataset}), set(map(id, batcher.generators.values()))
        batcher.generators.update(found)
        return not known.issuperset(map(id, found.values()))

    def _set_epoch(self, batcher: MicroBatcher, epoch: int) -> None:
        """Tells the dataset, unless this process has done so already."""
        if not self._with_epoch or epoch == self._epoch:
            return
        self._epoch = epoch
        with batcher.seeded(batcher.reading_seed(epoch, -1)):
            for each in self._with_epoch:
                each.set_epoch(epoch)
        self._find_generators(batcher)
        if len(self._dataset) != self._size:
            raise TrainingError(
                f"set_epoch({epoch}) changed the length of {self._name} from {self._size} to {len(self._dataset)}.\n"
                "  Keep the length the same in all epochs, or make the dataset a stream."
            )

    def _dataset_state(self) -> Any:
        """The dataset's own state, or None."""
        state = self._dataset.state_dict() if self._has_state else None
        if not _is_plain(state):
            fix = "Make it return only tensors, arrays, numbers, strings, and lists and dicts of them."
            raise refusal(f"the state_dict() of {self._name} cannot be saved", "A resumed run would lack it.", fix)
        return state

    def _state_checksum(self) -> int:
        return fingerprint([self._dataset.state_dict()], max_depth=32)

    def _examples_per_epoch(self, batch_size: int, drop_last: bool) -> int:
        examples = self._indices_per_epoch
        if drop_last and examples < batch_size:
            source = "order() gives" if self._own_order else f"{self._name} has"
            why = f"{source} {examples} examples, which is less than one batch."
            fix = "Use drop_last=false, or a smaller batch."
            raise refusal(f"drop_last=true with global_batch_size={batch_size}", why, fix)
        return examples - examples % batch_size if drop_last else examples


def keeps_state(dataset: Any) -> bool:
    """A module's state_dict has its constant data."""
    return has_state(dataset) and not isinstance(dataset, torch.nn.Module)


@contextmanager
def keeping_state(dataset: Any) -> Iterator[None]:
    """For reading that is no part of training. Afterwards, an indexed dataset's own state is as it was."""
    try:
        before = copy.deepcopy(dataset.state_dict()) if keeps_state(dataset) else None
    except Exception:  # It may need a call of `set_epoch` first, which then sets the state anew.
        before = None
    try:
        yield
    finally:
        if before is not None and fingerprint([before], 0, 32) != fingerprint([dataset.state_dict()], 0, 32):
            dataset.load_state_dict(before)


def _having_set_epoch(dataset: Any) -> list[Any]:
    """The dataset if it has that method. Torch's wrappers do not pass the call on, so their datasets are looked at."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    if isinstance(dataset, Subset):
        return _having_set_epoch(dataset.dataset)
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return list({id(each): each for part in parts for each in _having_set_epoch(part)}.values())


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return isinstance(value, dict) and _is_plain(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcSUM"
    return value is None or isinstance(value, int | float | str | bytes | Path | torch.Tensor)
