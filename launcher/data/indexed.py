"""An indexed dataset, with the calls that a plain loop makes on it: `set_epoch` and `state_dict`."""

import itertools
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from launcher.config.schema import Length
from launcher.data.batches import Batch, LocalBatch
from launcher.data.by_length import checked_lengths, cut_by_length, deal, note_idle_slots
from launcher.data.dataset_state import having_set_epoch, is_plain, keeping_state, keeps_state
from launcher.data.inspection import find_generators, fingerprint
from launcher.data.micro_batches import MicroBatcher
from launcher.data.own_order import OrderFunction, OwnOrder
from launcher.data.plan import (
    MAX_LISTED_EXAMPLES,
    ComputedOrder,
    PlannedBatch,
    epoch_order,
    plan_epoch,
    plan_own_batches,
)
from launcher.data.position import Bookmark, Position
from launcher.data.prefetch import Lookahead, map_ahead
from launcher.data.seeding import derive_seed, preserving_generators
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import refusal

_EPOCHS_ASKED_AHEAD = 4
_CPU = torch.device("cpu")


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
        self._with_epoch = having_set_epoch(dataset) if set_epoch else []
        self._epoch: int | None = None
        self._has_state, self._first_read_in = keeps_state(dataset), 0  # the process's id
        self._shuffle, self._computes_order = shuffle, self._size > MAX_LISTED_EXAMPLES
        self._own_order: OwnOrder | None = None
        if order is not None or batcher.by_length:
            self._set_epoch(batcher, 0)
        if order is not None:
            self._own_order = OwnOrder(order, dataset, batcher, context)
        self._indices_per_epoch = self._own_order.length if self._own_order else self._size
        self.own_ends = self._own_order.ends if self._own_order else None  # of epoch 0, if `order` gives the batches
        self.epochs_differ = False  # in their number of batches
        self._drop_last = drop_last and self.own_ends is None
        self._require_a_batch(self._indices_per_epoch, batcher.global_batch_size)
        self.left_over = self._indices_per_epoch % batcher.global_batch_size * self._drop_last
        self._lengths: dict[int | None, np.ndarray | None] = {}  # by the last epoch that the dataset was told
        self.is_cut_by_length = self._lengths_now(batcher) is not None

    @property
    def ready(self) -> Sequence[Batch]:
        upcoming = self._upcoming and self._upcoming()
        return upcoming.ready if upcoming else ()

    def epoch_size(self) -> int:
        return self._indices_per_epoch - self.left_over

    def find_other_epochs(self, batcher: MicroBatcher, epochs: int) -> None:
        """Sets `epochs_differ` before training, if `order` gives other numbers of batches in the first epochs."""
        if self._own_order and self.own_ends is not None and epochs > 1:
            later = range(1, min(epochs, _EPOCHS_ASKED_AHEAD))
            self.epochs_differ = self._own_order.will_differ(later, partial(self._set_epoch, batcher))

    def seek(self, position: Position, bookmark: Bookmark) -> None:
        self.position = position

    def batches(self, batcher: MicroBatcher, length: Length) -> Iterator[Batch]:
        def counted(batch: PlannedBatch, local: LocalBatch) -> Batch:
            self._set_epoch(batcher, batch.epoch)  # The recipe may look at this process's dataset too.
            if local.changed_state:
                why = f"Reading {self._name} changes its state_dict(), and a loader worker's copy cannot be saved."
                raise refusal(f"loader.workers={self._workers}", why, "Use loader.workers=0, or remove that state.")
            if self.position.batches == first and (lengths := next(iter(self._lengths.values()))) is not None:
                note_idle_slots(batch, lengths, batcher.batches_per_step, self._context)
            size = len(batch.indices)
            counts = [size] if batcher.count is None else self._context.sum(batcher.counts_to_sum(local))
            whole = batcher.whole_batch(local, counts, size, batch.epoch, pad=False)
            return replace(whole, parts=len(batch.parts)) if batch.work or self.own_ends is not None else whole

        steps, began_in = self.position.steps, self.position.epoch  # A step that is split anew goes back to its epoch.
        first = self.position.batches
        while not self.position.has_reached(length):
            # Loader processes get a copy of what the user's code has left, so that runs before they start.
            size = self._begin_epoch(batcher, began_in, length)
            if self._left_in_epoch(batcher) == 0:  # as in `load_state_dict`, for an epoch of another length
                self.position = self.position.after_epoch()
                continue
            starts = (n % batcher.batches_per_step == 0 for n in itertools.count(self.position.batches - first))
            to_read, plan = itertools.tee(self._by_length(batcher, self._plan(batcher, self.position, length), starts))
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
                if self._left_in_epoch(batcher) == 0:
                    self.position = self.position.after_epoch()
                yield batch
                if self.position.steps != steps:
                    steps, began_in = self.position.steps, self.position.epoch
                if self._with_epoch and not self.position.offset and not self.position.has_reached(length):
                    with batcher.reading(self.position.batches, self.position.epoch):
                        self._set_epoch(batcher, self.position.epoch)
                    if self._size != size:  # What was planned ahead does not fit.
                        break

    def read_ahead(self, batcher: MicroBatcher, length: Length, batches: int) -> None:
        # Reading may change the dataset's state, which a checkpoint must have from before that.
        if self._upcoming and (upcoming := self._upcoming()) and (self._workers or not self._has_state):
            in_epoch = self._left_in_epoch(batcher)
            in_length = length.batches - self.position.batches if length.batches else in_epoch
            upcoming.fill(min(batches, in_epoch, in_length))

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        sizes = batcher.global_batch_size, batcher.micro_batch_size
        plan = plan_epoch(None, 0, 0, min(self._size, records or self._size), *sizes)
        plan = self._by_length(batcher, plan, starts=itertools.repeat(False))
        return map_ahead(partial(self._read, batcher), plan, self._workers if ahead else 0, self._pin)

    def state_dict(self) -> dict[str, Any]:
        state = {"dataset_state": self._dataset_state()} | ({"epochs_differ": True} if self.epochs_differ else {})
        if self._own_order is None:
            return state | ({"computed_order": True} if self._computes_order else {})
        return state | self._own_order.state_dict(self.position)

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None:
        if (length := state.get("order_length", self._size)) != self._indices_per_epoch:
            why = f"An epoch had {length} examples, and now it has {self._indices_per_epoch}."
            fix = "Restore the recipe's order(), or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        self.position, self._computes_order = position, state.get("computed_order", False)
        self.epochs_differ = state.get("epochs_differ", False)
        if self._own_order:
            self._own_order.load_state_dict(position, state)
        if state["dataset_state"] is not None and self._has_state:
            self._epoch = None
            if position.offset:  # The state is from after this call, which may reset it.
                self._set_epoch(batcher, position.epoch)
            self._dataset.load_state_dict(state["dataset_state"])
        if self._drop_last and not self.epochs_differ:
            dropped = batcher.earlier.dropped(position.epoch, self._indices_per_epoch, batcher.global_batch_size)
            if position.offset >= self._indices_per_epoch - dropped:  # A larger batch no longer fits into this epoch.
                self.position = position.after_epoch()

    def _begin_epoch(self, batcher: MicroBatcher, oldest_epoch: int, length: Length) -> int:
        """Makes the calls that the epoch at `position` needs. Returns the dataset's length."""
        epoch, first_ends = self.position.epoch, self.own_ends
        self._set_epoch(batcher, epoch)
        unit, before, now = "examples", self._indices_per_epoch, self._size
        if self._own_order:
            self._own_order.forget_before(oldest_epoch)
            ends, now = self._own_order.of(epoch).ends, before
            if ends is not None and first_ends is not None:
                unit, before, now = "batches", len(first_ends), len(ends)
        else:
            self._require_a_batch(now, batcher.global_batch_size)
        if now != before and not self.epochs_differ:
            self.epochs_differ = True
            if length.epochs or (length.records and first_ends is None):
                self._context.note(
                    f"Epoch {epoch} of {self._name} has {now} {unit}, and the number of steps was worked out from "
                    f"{before}. If the learning-rate schedule depends on that number, set scheduler.total_steps."
                )
                if batcher.progress:
                    batcher.progress.shown.total_steps = None
        self._lengths_now(batcher)
        return self._size

    def _left_in_epoch(self, batcher: MicroBatcher) -> int:
        """The batches after `position`."""
        offset, size = self.position.offset, batcher.global_batch_size
        if self._own_order and (ends := self._own_order.of(self.position.epoch).ends) is not None:
            return len(ends) - int(ends.searchsorted(offset, "right"))
        return math.ceil(max(0, self._end_of(batcher, self.position.epoch) - offset) / size)

    def _end_of(self, batcher: MicroBatcher, epoch: int) -> int:
        examples = len(self._own_order.of(epoch).indices) if self._own_order else self._size
        return examples - batcher.earlier.dropped(epoch, examples, batcher.global_batch_size) * self._drop_last

    def _plan(self, batcher: MicroBatcher, start: Position, length: Length) -> Iterator[PlannedBatch]:
        """The batches that may be read ahead. That is one epoch, if the next depends on a call of the user's code."""
        offset, records = start.offset, start.records_left(length) or math.inf
        is_single = self._own_order or self.epochs_differ or (self._with_epoch and self.is_cut_by_length)
        size, micro = batcher.global_batch_size, batcher.micro_batch_size
        for epoch in itertools.count(start.epoch):
            if epoch == (start.epoch + 1 if is_single else length.epochs) or not records:
                return
            stop = int(min(self._end_of(batcher, epoch), offset + records))
            if not self._own_order:
                shuffled = ComputedOrder if self._computes_order else epoch_order
                order = shuffled(self._size, batcher.seed, epoch) if self._shuffle else None
                yield from plan_epoch(order, epoch, offset, stop, size, micro)
            elif (own := self._own_order.of(epoch)).ends is None:
                yield from plan_epoch(own.indices, epoch, offset, stop, size, micro)
            else:
                yield from plan_own_batches(own.indices, own.ends, epoch, offset, stop, micro, batcher.shares)
            offset, records = 0, records - (stop - offset)

    def _by_length(
        self, batcher: MicroBatcher, plan: Iterator[PlannedBatch], starts: Iterable[bool]
    ) -> Iterator[PlannedBatch]:
        lengths = next(iter(self._lengths.values()))
        if lengths is None or batcher.by_length is None:
            return plan
        plan = cut_by_length(plan, lengths, batcher.by_length.tokens)
        return deal(plan, batcher.ranks, batcher.by_length.in_rounds, starts) if batcher.ranks > 1 else plan

    def _lengths_now(self, batcher: MicroBatcher) -> np.ndarray | None:
        """The recipe is asked again only after `set_epoch`, which may change the examples."""
        if self._epoch not in self._lengths:
            self._lengths = {self._epoch: None}
            if batcher.by_length:
                seed, context = derive_seed(batcher.seed, "lengths", self._epoch), self._context
                with preserving_generators(_CPU), batcher.seeded(seed), context.heartbeat.long_timeout():
                    with keeping_state(self._dataset):
                        given = batcher.by_length.lengths(self._dataset)
                    self._lengths[self._epoch] = checked_lengths(given, self._size, self._name, context)
        return self._lengths[self._epoch]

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
        self._size = len(self._dataset)

    def _dataset_state(self) -> Any:
        """The dataset's own state, or None."""
        state = self._dataset.state_dict() if self._has_state else None
        if not is_plain(state):
            fix = "Make it return only tensors, arrays, numbers, strings, and lists and dicts of them."
            raise refusal(f"the state_dict() of {self._name} cannot be saved", "A resumed run would lack it.", fix)
        return state

    def _state_checksum(self) -> int:
        return fingerprint([self._dataset.state_dict()], max_depth=32)

    def _require_a_batch(self, examples: int, batch_size: int) -> None:
        if not examples:
            raise refusal(f"{self._name} is empty", f"set_epoch({self._epoch}) has left no examples.", "Keep some.")
        if self._drop_last and examples < batch_size:
            source = "order() gives" if self._own_order else f"{self._name} has"
            why = f"{source} {examples} examples, which is less than one batch."
            fix = "Use drop_last=false, or a smaller batch."
            raise refusal(f"drop_last=true with global_batch_size={batch_size}", why, fix)
