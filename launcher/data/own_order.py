"""The indices that a recipe's `order(dataset, epoch)` gives, checked and compared between the ranks."""

import itertools
import operator
import reprlib
import zlib
from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np
import torch

from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import OR_ALLOW_CHANGES, Position
from launcher.data.seeding import derive_seed
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal

OrderFunction = Callable[[Any, int], Any]

_CHUNK = 1 << 16
# An iterator is taken as endless after this many indices, or this many times the dataset's length if that is more.
_MAX_INDICES, _MAX_REPEATS = 10**7, 10
_MAX_SAVED_INDICES = 1 << 20  # Of a longer order, a checkpoint has only the checksum.
_RETURN_INDICES = "Return the indices as a list, a tensor, an array, a sampler or a generator."
_DRAW_FROM_SEEDED = (
    "Let it draw only from torch's, NumPy's or Python's global generator, or seed its own from the epoch."
)


class OrderError(TrainingError):
    """`order()` gave something that cannot be used. All ranks raise it together."""


class OwnOrder:
    """Calls `order` once per epoch. All ranks must make the same calls. `length` is that of every epoch."""

    def __init__(self, function: OrderFunction, dataset: Any, batcher: MicroBatcher, context: Context) -> None:
        self._function, self._dataset, self._batcher, self._context = function, dataset, batcher, context
        self._indices: dict[int, np.ndarray] = {}
        self._begun: dict[int, dict[str, Any]] = {}  # the state of the epoch that a resume goes on with
        self.length = 0
        self.length = len(self.indices(0))

    def indices(self, epoch: int) -> np.ndarray:
        """A resumed epoch keeps its indices, since `order` may read state that has changed since."""
        if epoch not in self._indices:
            self._indices[epoch] = self._ask_all_ranks(epoch)
        begun = self._begun.pop(epoch, {})
        if begun.get("order_indices") is not None:
            self._indices[epoch] = begun["order_indices"].astype(np.int64)
        elif begun and begun["order_checksum"] != zlib.crc32(self._indices[epoch].data):
            why = "The rest of this epoch would repeat some examples and miss others."
            fix = f"{_DRAW_FROM_SEEDED} State that it reads must not change during an epoch. {OR_ALLOW_CHANGES}"
            if not self._batcher.allow_changed_data:
                raise refusal(f"order() gave other indices for epoch {epoch} than before the resume", why, fix)
        return self._indices[epoch]

    def forget_before(self, epoch: int) -> None:
        self._indices = {each: indices for each, indices in self._indices.items() if each >= epoch}

    def state_dict(self, position: Position) -> dict[str, Any]:
        state = {"order_length": self.length, "order_checksum": None, "order_indices": None}
        if position.epoch in self._begun or not position.offset:
            return state | self._begun.get(position.epoch, {})
        indices = self._indices[position.epoch]
        saved = indices.astype(np.min_scalar_type(-len(self._dataset))) if self.length <= _MAX_SAVED_INDICES else None
        return state | {"order_checksum": zlib.crc32(indices.data), "order_indices": saved}

    def load_state_dict(self, position: Position, state: dict[str, Any]) -> None:
        if state.get("order_checksum") is not None:
            self._begun = {position.epoch: {key: state.get(key) for key in ("order_checksum", "order_indices")}}
            if (
                position.epoch in self._indices
                and zlib.crc32(self._indices[position.epoch].data) != state["order_checksum"]
            ):
                del self._indices[position.epoch]  # The first call came before the recipe had its saved state.

    def _ask_all_ranks(self, epoch: int) -> np.ndarray:
        context, indices, problem = self._context, np.empty(0, np.int64), None
        seed = derive_seed(self._batcher.seed, "order", epoch)
        with self._batcher.seeded(seed, context.device), context.heartbeat.long_timeout():
            try:
                indices = self._checked(_as_array(self._function(self._dataset, epoch), len(self._dataset)))
            except OrderError as error:
                problem = f"order(dataset, {epoch}) {error}"
            problems, checksums = zip(*context.gather((problem, zlib.crc32(indices.data))), strict=True)
        if any(problems):
            raise OrderError(next(filter(None, problems)))
        if other := next((rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]), None):
            raise OrderError(
                f"order(dataset, {epoch}) gave other indices on rank {other} than on rank 0.\n  It must give the "
                f"indices of all slots, so do not use a DistributedSampler. {_DRAW_FROM_SEEDED}"
            )
        return indices

    def _checked(self, indices: np.ndarray) -> np.ndarray:
        examples = len(self._dataset)
        if not len(indices):
            raise OrderError(f"gave no indices.\n  {_RETURN_INDICES} An iterator must be a new one in each call.")
        if self.length and len(indices) != self.length:
            raise OrderError(
                f"gave {len(indices)} indices, and epoch 0 had {self.length}.\n"
                "  The number of steps is worked out from epoch 0, so give as many indices in each epoch."
            )
        for index in (indices.min(), indices.max()):
            if not 0 <= index < examples:
                raise OrderError(
                    f"gave the index {index}, and the dataset has {examples} examples.\n"
                    f"  Give indices from 0 to {examples - 1}."
                )
        return indices


def _as_array(given: Any, examples: int) -> np.ndarray:
    """A new array, since the recipe may change its own later."""
    if isinstance(given, torch.Tensor) and not given.is_floating_point():
        given = given.cpu().numpy()
    if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "iu":
        return np.array(given, np.int64, order="C")
    if not isinstance(given, Iterable) or isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0:
        raise OrderError(f"returned {reprlib.repr(given)}.\n  {_RETURN_INDICES}")
    limit = max(_MAX_INDICES, _MAX_REPEATS * examples, len(given) if isinstance(given, Sized) else 0)
    items, chunks = iter(given), [np.empty(0, np.int64)]
    while chunk := list(itertools.islice(items, _CHUNK)):
        if (len(chunks) - 1) * _CHUNK + len(chunk) > limit:
            raise OrderError(
                f"gave more than {limit:,} indices, and may have no end.\n"
                "  Give the indices of one epoch. If there are that many, return them as an array."
            )
        chunks.append(np.fromiter(map(_as_index, chunk), np.int64, len(chunk)))
    return np.concatenate(chunks)


def _as_index(item: Any) -> int:
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, list | tuple):
        fix = "Give one index after another: the launcher makes the batches. Use itertools.chain(*batches)."
    elif isinstance(value, bool):
        fix = "For a mask, return mask.nonzero().flatten()."
    elif hasattr(value, "__index__") and abs(value := operator.index(value)) < 2**63:
        return value
    else:
        fix = "An index is a whole number. For weights, return a torch.utils.data.WeightedRandomSampler."
    raise OrderError(f"gave {reprlib.repr(value)} as an index.\n  {fix}")
