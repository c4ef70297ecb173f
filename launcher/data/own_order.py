"""The indices or the batches that a recipe's `order(dataset, epoch)` gives, checked and compared between the ranks."""

import itertools
import operator
import reprlib
import zlib
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import OR_ALLOW_CHANGES, Position
from launcher.data.sample import read_aside
from launcher.data.seeding import derive_seed
from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.errors import TrainingError, refusal

OrderFunction = Callable[[Any, int], Any]

_CHUNK = 1 << 16
# An iterator is taken as endless after this many indices, or this many times the dataset's length if that is more.
_MAX_INDICES, _MAX_REPEATS = 10**7, 10
_MAX_SAVED_INDICES = 1 << 20  # Of a longer order, a checkpoint has only the checksum.
_RETURN_INDICES = "Return the indices as a list, a tensor, an array, a sampler or a generator."
_ONE_KIND = "Give either one index after another, or one list of indices for each batch."
_OF_AN_EPOCH = ("order_checksum", "order_indices", "order_ends")
_DRAW_FROM_SEEDED = (
    "Let it draw only from torch's, NumPy's or Python's global generator, or seed its own from the epoch."
)


class OrderError(TrainingError):
    """`order()` gave something that cannot be used. All ranks raise it together."""


@dataclass(frozen=True)
class EpochOrder:
    """An epoch's indices. If they came as batches, `ends` has the place at which each of those ends."""

    indices: np.ndarray
    ends: np.ndarray | None = None

    @property
    def checksum(self) -> int:
        checksum = zlib.crc32(self.indices.data)
        return checksum if self.ends is None else zlib.crc32(self.ends.data, checksum)


class OwnOrder:
    """Calls `order` once per epoch. All ranks must make the same calls.

    `length` and `ends` are those of epoch 0. Only an order that gives batches may have another length later.
    """

    def __init__(self, function: OrderFunction, dataset: Any, batcher: MicroBatcher, context: Context) -> None:
        self._function, self._dataset, self._batcher, self._context = function, dataset, batcher, context
        self._orders: dict[int, EpochOrder] = {}
        self._begun: dict[int, dict[str, Any]] = {}  # the state of the epoch that a resume goes on with
        self.length = 0
        self.length, self.ends = len(self.of(0).indices), self.of(0).ends

    def of(self, epoch: int) -> EpochOrder:
        """A resumed epoch keeps its indices, since `order` may read state that has changed since."""
        if epoch not in self._orders:
            self._orders[epoch] = self._ask_all_ranks(epoch)
        begun = self._begun.pop(epoch, {})
        if begun.get("order_indices") is not None:
            self._orders[epoch] = EpochOrder(begun["order_indices"].astype(np.int64), begun["order_ends"])
        elif begun and begun["order_checksum"] != self._orders[epoch].checksum:
            why = "The rest of this epoch would repeat some examples and miss others."
            fix = f"{_DRAW_FROM_SEEDED} State that it reads must not change during an epoch. {OR_ALLOW_CHANGES}"
            if not self._batcher.allow_changed_data:
                raise refusal(f"order() gave other indices for epoch {epoch} than before the resume", why, fix)
        return self._orders[epoch]

    def will_differ(self, epochs: Iterable[int], set_epoch: Callable[[int], None]) -> bool:
        """Whether one of these epochs would have another number of batches, as far as that can be told now.

        It asks in a process of its own, so that what `order` changes does not last.
        """

        def differs(epoch: int) -> bool:
            set_epoch(epoch)
            with self._batcher.seeded(derive_seed(self._batcher.seed, "order", epoch)):
                later, now = (None if ends is None else len(ends) for ends in (self._call(epoch).ends, self.ends))
                return later != now

        def ask() -> bool:
            # It may need a GPU, other ranks, or what training will make.
            with suppress(Exception), ForwardCollectives.forbidden("order() calls a collective."):
                return any(map(differs, epochs))
            return False

        return self._context.run_on_rank_0(lambda: read_aside(ask, self._dataset, workers=1))

    def forget_before(self, epoch: int) -> None:
        self._orders = {each: order for each, order in self._orders.items() if each >= epoch}

    def state_dict(self, position: Position) -> dict[str, Any]:
        state = {"order_length": self.length, **dict.fromkeys(_OF_AN_EPOCH)}
        if position.epoch in self._begun or not position.offset:
            return state | self._begun.get(position.epoch, {})
        order = self._orders[position.epoch]
        if len(order.indices) <= _MAX_SAVED_INDICES:
            state["order_indices"] = order.indices.astype(np.min_scalar_type(-1 - order.indices.max()))
            state["order_ends"] = order.ends
        return state | {"order_checksum": order.checksum}

    def load_state_dict(self, position: Position, state: dict[str, Any]) -> None:
        if state.get("order_checksum") is not None:
            self._begun = {position.epoch: {key: state.get(key) for key in _OF_AN_EPOCH}}
            if position.epoch in self._orders and self._orders[position.epoch].checksum != state["order_checksum"]:
                del self._orders[position.epoch]  # The first call came before the recipe had its saved state.

    def _call(self, epoch: int) -> EpochOrder:
        return _as_order(self._function(self._dataset, epoch), len(self._dataset))

    def _ask_all_ranks(self, epoch: int) -> EpochOrder:
        context, order, problem = self._context, EpochOrder(np.empty(0, np.int64)), None
        seed = derive_seed(self._batcher.seed, "order", epoch)
        with self._batcher.seeded(seed, context.device), context.heartbeat.long_timeout():
            try:
                self._check(order := self._call(epoch))
            except OrderError as error:
                problem = f"order(dataset, {epoch}) {error}"
            problems, checksums = zip(*context.gather((problem, order.checksum)), strict=True)
        if any(problems):
            raise OrderError(next(filter(None, problems)))
        if other := next((rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]), None):
            raise OrderError(
                f"order(dataset, {epoch}) gave other indices on rank {other} than on rank 0.\n  It must give the "
                f"indices of all slots, so do not use a DistributedSampler. {_DRAW_FROM_SEEDED}"
            )
        return order

    def _check(self, order: EpochOrder) -> None:
        indices, examples = order.indices, len(self._dataset)
        if not len(indices):
            raise OrderError(f"gave no indices.\n  {_RETURN_INDICES} An iterator must be a new one in each call.")
        if self.length and (order.ends is None) != (self.ends is None):
            raise OrderError(f"gave {'no ' * (order.ends is None)}batches, unlike in epoch 0.\n  {_ONE_KIND}")
        if self.length and order.ends is None and len(indices) != self.length:
            raise OrderError(
                f"gave {len(indices)} indices, and epoch 0 had {self.length}.\n"
                "  The number of steps is worked out from epoch 0, so give as many indices in each epoch. "
                "Or give lists of indices, one for each batch."
            )
        for index in (indices.min(), indices.max()):
            if not 0 <= index < examples:
                raise OrderError(
                    f"gave the index {index}, and the dataset has {examples} examples.\n"
                    f"  Give indices from 0 to {examples - 1}."
                )


def _as_order(given: Any, examples: int) -> EpochOrder:
    """With new arrays, since the recipe may change its own later."""
    if isinstance(given, torch.Tensor) and not given.is_floating_point():
        given = given.cpu().numpy()
    if isinstance(given, np.ndarray) and given.ndim in (1, 2) and given.dtype.kind in "iu":
        ends = np.arange(1, len(given) + 1) * given.shape[1] if given.ndim == 2 else None
        return EpochOrder(np.array(given, np.int64, order="C").ravel(), ends)
    if not isinstance(given, Iterable) or isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0:
        raise OrderError(f"returned {reprlib.repr(given)}.\n  {_RETURN_INDICES}")
    items, chunks, sizes = iter(given), [np.empty(0, np.int64)], list[int]()
    first = list(itertools.islice(items, 1))
    items, are_batches = itertools.chain(first, items), any(map(_is_batch, first))
    if are_batches:
        items = itertools.chain.from_iterable(_as_batch(item, sizes) for item in items)
    stated = len(given) if isinstance(given, list | tuple) or (isinstance(given, Sized) and not are_batches) else 0
    limit = max(_MAX_INDICES, _MAX_REPEATS * examples)
    while chunk := list(itertools.islice(items, _CHUNK)):
        count = (len(chunks) - 1) * _CHUNK + len(chunk)
        if count > limit and (len(sizes) or count) > stated:
            raise OrderError(
                f"gave more than {limit:,} indices, and may have no end.\n"
                "  Give the indices of one epoch. If there are that many, return them as an array."
            )
        chunks.append(np.fromiter(map(_as_index, chunk), np.int64, len(chunk)))
    return EpochOrder(np.concatenate(chunks), np.cumsum(sizes, dtype=np.int64) if are_batches else None)


def _is_batch(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _as_batch(item: Any, sizes: list[int]) -> Any:
    """Its indices. Their number is added to `sizes`."""
    if not _is_batch(item):
        raise OrderError(f"gave {reprlib.repr(item)} as a batch.\n  {_ONE_KIND}")
    if not len(item):
        raise OrderError(f"gave no indices for batch {len(sizes)}.\n  Leave empty batches out.")
    sizes.append(len(item))
    return item.tolist() if hasattr(item, "tolist") else item


def _as_index(item: Any) -> int:
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, list | tuple):
        fix = _ONE_KIND
    elif isinstance(value, bool):
        fix = "For a mask, return mask.nonzero().flatten()."
    elif hasattr(value, "__index__") and abs(value := operator.index(value)) < 2**63:
        return value
    else:
        fix = "An index is a whole number. For weights, return a torch.utils.data.WeightedRandomSampler."
    raise OrderError(f"gave {reprlib.repr(value)} as an index.\n  {fix}")
