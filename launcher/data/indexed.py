"""An indexed dataset, with the calls that a plain loop makes on it: `set_epoch` and `state_dict`."""

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from launcher.config.schema import Length
from launcher.data.batches import Batch, LocalBatch
from launcher.data.inspection import find_generator
from launcher.data.micro_batches import MicroBatcher
from launcher.data.own_order import OrderFunction, OwnOrder
from launcher.data.plan import MAX_LISTED_EXAMPLES, ComputedOrder, Order, PlannedBatch, epoch_order, plan_epoch
from launcher.data.position import Bookmark, Position, has_state
from launcher.data.prefetch import Lookahead, map_ahead
from launcher.data.seeding import seed_generators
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
        # A module's state_dict has its constant data.
        self._has_state = has_state(dataset) and not isinstance(dataset, torch.nn.Module)
        if (path := find_generator(dataset)) is not None:
            context.note(
                f"{self._name} holds its own random number generator, at {path.lstrip('.')}. If it draws from that "
                "while it reads examples, all slots and loader workers draw the same numbers, and a resumed run "
                "repeats them. Seed it in __getitem__ from torch's generator, as in "
                "np.random.default_rng(torch.randint(2**31, ()).item())."
            )
        self._shuffle, self._computes_order = shuffle, self._size > MAX_LISTED_EXAMPLES
        self._own_order: OwnOrder | None = None
        if order is not None:
            self._set_epoch(batcher, 0)
            self._own_order = OwnOrder(order, dataset, batcher.seed, context)
        self._indices_per_epoch = self._own_order.length if self._own_order else self._size
        self._epoch_size = self._examples_per_epoch(batcher.global_batch_size, drop_last)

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
            read = map_ahead(partial(self._read, batcher), to_read, self._workers, self._pin)
            upcoming = Lookahead(itertools.starmap(counted, zip(plan, read, strict=True)))
            self._upcoming = weakref.ref(upcoming)
            for batch in upcoming:
                self.position = self.position.after_batch(batch.examples, batch.examples)
                if self.position.offset >= self._epoch_size:
                    self.position = self.position.after_epoch()
                yield batch
                if self.position.steps != steps:
                    steps, began_in = self.position.steps, self.position.epoch

    def read_ahead(self, batcher: MicroBatcher, length: Length, batches: int) -> None:
        # Reading may change the dataset's state, which a checkpoint must have from before that.
        if self._upcoming and (upcoming := self._upcoming()) and (self._workers or not self._has_state):
            in_epoch = math.ceil((self._epoch_size - self.position.offset) / batcher.global_batch_size)
            in_length = length.batches - self.position.batches if length.batches else in_epoch
            upcoming.fill(min(batches, in_epoch, in_length))

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        sizes = batcher.global_batch_size, batcher.micro_batch_size
        plan = plan_epoch(None, 0, 0, min(self._size, records or self._size), *sizes)
        return map_ahead(partial(batcher.read_indexed, self._dataset), plan, self._workers if ahead else 0, self._pin)

    def state_dict(self) -> dict[str, Any]:
        state = {"dataset_state": self._dataset_state()}
        if self._own_order is None:
            return state | ({"computed_order": True} if self._computes_order else {})
        checksum = self._own_order.checksum(self.position.epoch) if self.position.offset else None
        return state | {"order_length": self._own_order.length, "order_checksum": checksum}

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None:
        if (length := state.get("order_length", self._size)) != self._indices_per_epoch:
            why = f"An epoch had {length} examples, and now it has {self._indices_per_epoch}."
            fix = "Restore the recipe's order(), or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        self.position, self._computes_order = position, state.get("computed_order", False)
        if self._own_order:
            self._own_order.expect(position.epoch, state.get("order_checksum"))
        if state["dataset_state"] is not None and self._has_state:
            self._epoch = None
            if position.offset:  # The state is from after this call, which may reset it.
                self._set_epoch(batcher, position.epoch)
            self._dataset.load_state_dict(state["dataset_state"])

    def _plan(self, batcher: MicroBatcher, start: Position, length: Length) -> Iterator[PlannedBatch]:
        """The batches that may be read ahead. With a recipe's `order`, which may use its state, that is one epoch."""
        offset, records = start.offset, start.records_left(length) or math.inf
        last = start.epoch + 1 if self._own_order else length.epochs
        sizes = batcher.global_batch_size, batcher.micro_batch_size
        for epoch in itertools.count(start.epoch):
            if epoch == last or not records:
                return
            stop = int(min(self._epoch_size, offset + records))
            yield from plan_epoch(self._order(batcher, epoch), epoch, offset, stop, *sizes)
            offset, records = 0, records - (stop - offset)

    def _order(self, batcher: MicroBatcher, epoch: int) -> Order | None:
        if self._own_order:
            return self._own_order.indices(epoch)
        shuffled = ComputedOrder if self._computes_order else epoch_order
        return shuffled(self._size, batcher.seed, epoch) if self._shuffle else None

    def _read(self, batcher: MicroBatcher, batch: PlannedBatch) -> LocalBatch:
        self._set_epoch(batcher, batch.epoch)
        return batcher.read_indexed(self._dataset, batch)

    def _set_epoch(self, batcher: MicroBatcher, epoch: int) -> None:
        """Tells the dataset, unless this process has done so already."""
        if not self._with_epoch or epoch == self._epoch:
            return
        self._epoch = epoch
        seed_generators(batcher.reading_seed(epoch, -1))
        for each in self._with_epoch:
            each.set_epoch(epoch)
        if len(self._dataset) != self._size:
            raise TrainingError(
                f"set_epoch({epoch}) changed the length of {self._name} from {self._size} to {len(self._dataset)}.\n"
                "  Keep the length the same in all epochs, or make the dataset a stream."
            )

    def _dataset_state(self) -> Any:
        """The dataset's own state, or None."""
        state = self._dataset.state_dict() if self._has_state else None
        if _is_plain(state):
            return state
        self._context.note(
            f"The state_dict() of {self._name} is not saved, so a resumed run does not have it. "
            "Make it return only tensors, arrays, numbers, strings, and lists and dicts of them."
        )
        return None

    def _examples_per_epoch(self, batch_size: int, drop_last: bool) -> int:
        examples = self._indices_per_epoch
        if drop_last and examples < batch_size:
            source = "order() gives" if self._own_order else f"{self._name} has"
            why = f"{source} {examples} examples, which is less than one batch."
            fix = "Use drop_last=false, or a smaller batch."
            raise refusal(f"drop_last=true with global_batch_size={batch_size}", why, fix)
        return examples - examples % batch_size if drop_last else examples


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
