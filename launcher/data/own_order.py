"""The indices that a recipe's `order(dataset, epoch)` gives, checked and compared between the ranks."""

import itertools
import operator
import reprlib
import zlib
from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np
import torch

from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed.context import Context
from launcher.errors import TrainingError

OrderFunction = Callable[[Any, int], Any]

_CHUNK = 1 << 16
# An iterator is taken as endless after this many indices, or this many times the dataset's length if that is more.
_MAX_INDICES, _MAX_REPEATS = 10**7, 10
_RETURN_INDICES = "Return the indices as a list, a tensor, an array, a sampler or a generator."
_DRAW_FROM_SEEDED = (
    "Let it draw only from torch's, NumPy's or Python's global generator, or seed its own from the epoch."
)


class OrderError(TrainingError):
    """`order()` gave something that cannot be used. All ranks raise it together."""


class OwnOrder:
    """Calls `order` once per epoch. All ranks must make the same calls. `length` is that of every epoch."""

    def __init__(self, function: OrderFunction, dataset: Any, seed: int, context: Context) -> None:
        self._function, self._dataset, self._seed, self._context = function, dataset, seed, context
        self._indices: dict[int, np.ndarray] = {}
        self._checksums: dict[int, int] = {}
        self.length = 0
        self.length = len(self.indices(0))

    def indices(self, epoch: int) -> np.ndarray:
        if epoch not in self._indices:
            self._indices[epoch], checksum = self._ask_all_ranks(epoch)
            if self._checksums.get(epoch, checksum) != checksum:
                self._context.note(
                    f"order() gave other indices for epoch {epoch} than before the resume. So the rest of this epoch "
                    f"may repeat some examples and miss others. {_DRAW_FROM_SEEDED} Recipe state that it reads must "
                    "be in state_dict(), and must not change during an epoch."
                )
            self._checksums[epoch] = checksum
        return self._indices[epoch]

    def forget_before(self, epoch: int) -> None:
        self._indices = {each: indices for each, indices in self._indices.items() if each >= epoch}
        self._checksums = {each: checksum for each, checksum in self._checksums.items() if each >= epoch}

    def checksum(self, epoch: int) -> int | None:
        return self._checksums.get(epoch)

    def expect(self, epoch: int, checksum: int | None) -> None:
        """For a resume: this epoch was begun with indices of this checksum."""
        if checksum is None:
            return
        if self._checksums.get(epoch) != checksum:
            self._indices.pop(epoch, None)
        self._checksums[epoch] = checksum

    def _ask_all_ranks(self, epoch: int) -> tuple[np.ndarray, int]:
        context, indices, problem = self._context, np.empty(0, np.int64), None
        seed_generators(derive_seed(self._seed, "order", epoch), context.device)
        with context.heartbeat.long_timeout():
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
        return indices, checksums[0]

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
