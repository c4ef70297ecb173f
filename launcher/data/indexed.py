"""An indexed dataset, with the calls that a plain loop makes on it: `set_epoch` and `state_dict`."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from launcher.data.batches import LocalBatch
from launcher.data.inspection import find_generator
from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import MAX_LISTED_EXAMPLES, BatchIndices, ComputedOrder, batch_indices, epoch_order
from launcher.data.own_order import OrderFunction, OwnOrder
from launcher.data.position import Position, has_state
from launcher.data.seeding import seed_generators
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal


class IndexedSource:
    """Reads a dataset that has `__len__` and `__getitem__`. Each loader process has its own copy of this object."""

    def __init__(
        self,
        dataset: Any,
        batcher: MicroBatcher,
        context: Context,
        *,
        shuffle: bool,
        order: OrderFunction | None,
        drop_last: bool,
        set_epoch: bool,
    ) -> None:
        self._dataset, self._context, self._name = dataset, context, batcher.dataset_name
        self.examples = len(dataset)
        if self.examples == 0:
            fix = "Return a dataset with examples" + (", or None to skip it." if "validation" in self._name else ".")
            raise refusal(f"{self._name} is empty", "Its length is 0.", fix)
        self._with_epoch = _having_set_epoch(dataset) if set_epoch else []
        self._epoch: int | None = None
        # A module's state_dict has its constant data.
        self.has_state = has_state(dataset) and not isinstance(dataset, torch.nn.Module)
        if (path := find_generator(dataset)) is not None:
            context.note(
                f"{self._name} holds its own random number generator, at {path.lstrip('.')}. If it draws from that "
                "while it reads examples, all slots and loader workers draw the same numbers, and a resumed run "
                "repeats them. Seed it in __getitem__ from torch's generator, as in "
                "np.random.default_rng(torch.randint(2**31, ()).item())."
            )
        self._shuffle, self._computes_order = shuffle, self.examples > MAX_LISTED_EXAMPLES
        self._own_order: OwnOrder | None = None
        if order is not None:
            self.set_epoch(batcher, 0)
            self._own_order = OwnOrder(order, dataset, batcher.seed, context)
        self._indices_per_epoch = self._own_order.length if self._own_order else self.examples
        self.epoch_size = self._examples_per_epoch(batcher.global_batch_size, drop_last)

    def batches(self, batcher: MicroBatcher, start: Position, records: int | None) -> Iterator[BatchIndices]:
        """The batches from `start` on that may be read ahead, with at most `records` examples.

        The recipe's `order` may depend on its state. So its batches end with the epoch, and the next call goes on.
        """
        self.set_epoch(batcher, start.epoch)
        if self._own_order is None:
            shuffled = partial(ComputedOrder if self._computes_order else epoch_order, self.examples, batcher.seed)
            order_of = shuffled if self._shuffle else None
            return batch_indices(start, self.epoch_size, batcher.global_batch_size, order_of, records)
        indices, rest = self._own_order.indices(start.epoch), self.epoch_size - start.offset
        records = rest if records is None else min(records, rest)
        return batch_indices(start, self.epoch_size, batcher.global_batch_size, lambda _: indices, records)

    def forget_before(self, epoch: int) -> None:
        """Frees the indices of epochs to which the loader cannot go back."""
        if self._own_order:
            self._own_order.forget_before(epoch)

    def order_state(self, position: Position) -> dict[str, Any]:
        """The entries of the loader's state that say which order it has."""
        if self._own_order is None:
            return {"computed_order": True} if self._computes_order else {}
        checksum = self._own_order.checksum(position.epoch) if position.offset else None
        return {"order_length": self._own_order.length, "order_checksum": checksum}

    def load_order_state(self, position: Position, state: dict[str, Any]) -> None:
        if (length := state.get("order_length", self.examples)) != self._indices_per_epoch:
            why = f"An epoch had {length} examples, and now it has {self._indices_per_epoch}."
            fix = "Restore the recipe's order(), or start a new run with init_from=."
            raise refusal("the run cannot be resumed", why, fix)
        self._computes_order = state.get("computed_order", False)
        if self._own_order:
            self._own_order.expect(position.epoch, state.get("order_checksum"))

    def read(self, batcher: MicroBatcher, batch: BatchIndices) -> LocalBatch:
        self.set_epoch(batcher, batch.epoch)
        return batcher.read_indexed(self._dataset, batch)

    def set_epoch(self, batcher: MicroBatcher, epoch: int) -> None:
        """Tells the dataset, unless this process has done so already."""
        if not self._with_epoch or epoch == self._epoch:
            return
        self._epoch = epoch
        seed_generators(batcher.reading_seed(epoch, -1))
        for each in self._with_epoch:
            each.set_epoch(epoch)
        if len(self._dataset) != self.examples:
            raise TrainingError(
                f"set_epoch({epoch}) changed the length of {self._name} from {self.examples} to {len(self._dataset)}.\n"
                "  Keep the length the same in all epochs, or make the dataset a stream."
            )

    def state(self) -> Any:
        """The dataset's own state, or None."""
        state = self._dataset.state_dict() if self.has_state else None
        if _is_plain(state):
            return state
        self._context.note(
            f"The state_dict() of {self._name} is not saved, so a resumed run does not have it. "
            "Make it return only tensors, arrays, numbers, strings, and lists and dicts of them."
        )
        return None

    def load_state(self, batcher: MicroBatcher, position: Position, state: Any) -> None:
        if state is None or not self.has_state:
            return
        self._epoch = None
        if position.offset:
            # The state is from after this call, which may reset it.
            self.set_epoch(batcher, position.epoch)
        self._dataset.load_state_dict(state)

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
