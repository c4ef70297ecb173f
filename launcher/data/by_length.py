"""`micro_batch_tokens`: cutting batches by the lengths of their examples, and dealing the parts to the ranks."""

import heapq
import reprlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from launcher.data.plan import PlannedBatch
from launcher.distributed.context import Context
from launcher.errors import refusal

# A pass costs as much as this share of `micro_batch_tokens` in padding. Without that, each example would go alone.
_COST_OF_A_PASS = 1 / 8
# Most micro-batches have 1, 2, 4, 8, ... rows, or as many as fit. Each shape needs its own kernels and CUDA graph.
_ROWS = 1 << np.arange(40)
# So many batches are cut together, which NumPy does much faster than one by one.
_MAX_BATCHES, _MAX_EXAMPLES = 256, 1 << 20


@dataclass(frozen=True)
class ByLength:
    """`lengths` is the recipe's method. With `in_rounds`, the ranks wait for each other after each pass."""

    tokens: int
    lengths: Callable[[Any], Any]
    in_rounds: bool = False


def cut_by_length(batches: Iterable[PlannedBatch], lengths: np.ndarray, tokens: int) -> Iterator[PlannedBatch]:
    """The same batches, each sorted and cut where that costs least. The cut depends on nothing but the arguments."""
    block: list[PlannedBatch] = []
    largest = 0
    for batch in batches:
        largest = max(largest, len(batch.indices))
        if len(block) == _MAX_BATCHES or (block and len(block) * largest >= _MAX_EXAMPLES):
            yield from _cut_block(block, lengths, tokens)
            block, largest = [], len(batch.indices)
        block.append(batch)
    if block:
        yield from _cut_block(block, lengths, tokens)


def _cut_block(batches: list[PlannedBatch], lengths: np.ndarray, tokens: int) -> Iterator[PlannedBatch]:
    sizes = np.array([len(batch.indices) for batch in batches])
    table = np.full((len(batches), sizes.max()), np.inf)
    table[np.arange(sizes.max()) < sizes[:, None]] = lengths[np.concatenate([batch.indices for batch in batches])]
    orders = table.argsort(axis=1, kind="stable")
    table = np.take_along_axis(table, orders, axis=1)
    last_rows = _rows_of_last_parts(table.T.copy(), sizes, tokens).T.tolist()
    for batch, order, widths, rows, stop in zip(batches, orders, table, last_rows, sizes.tolist(), strict=True):
        order, parts = order[:stop], []
        while stop:
            parts.append((rows[stop] * widths.item(stop - 1) + _COST_OF_A_PASS * tokens, stop - rows[stop], stop))
            stop -= rows[stop]
        parts.sort()
        ranges, work = [part[1:] for part in parts], [part[0] for part in parts]
        yield PlannedBatch(batch.epoch, batch.offset, batch.indices[order], ranges, order, work)


def _rows_of_last_parts(widths: np.ndarray, sizes: np.ndarray, tokens: int) -> np.ndarray:
    """A column has a batch's sorted lengths. Row n gets the size of the last part in the best cut of the first n."""
    columns, of_pass = np.arange(len(sizes)), _COST_OF_A_PASS * tokens
    best = np.zeros((len(widths) + 1, len(sizes)))
    last = np.zeros(best.shape, np.int64)
    with np.errstate(divide="ignore", over="ignore"):
        fitting = (tokens / widths).clip(1, len(widths)).astype(np.int64)
    usual = _ROWS[: _ROWS.searchsorted(fitting.max()) + 1, None][::-1]
    for count, (width, most) in enumerate(zip(widths, fitting, strict=True), 1):
        rows = np.minimum(usual, np.minimum(most, count))
        costs = best[count - rows, columns] + rows * width + of_pass
        if count not in usual:  # One part of just these examples has a rare shape, unless it is full or the batch.
            costs += of_pass * ((rows == count) & (most > count) & (sizes > count))
        chosen = costs.argmin(axis=0)
        best[count], last[count] = costs[chosen, columns], rows[chosen, columns]
    return last


def deal(
    batches: Iterable[PlannedBatch], ranks: int, in_rounds: bool, starts: Iterable[bool]
) -> Iterator[PlannedBatch]:
    """Gives each part, from the largest down, to the rank with the least work since a batch that `starts` a step.

    The parts keep their order, so no result depends on this. `in_rounds` gives each round parts of a like size.
    """
    loads: list[tuple[float, int]] = []  # of equal ones, the highest rank comes first, which needs the fewest rounds
    for batch, is_start in zip(batches, starts, strict=False):
        if is_start or in_rounds or not loads:
            loads = [(0.0, number) for number in range(ranks)]
        owners = []
        for work in reversed(batch.work):
            load, number = loads[0]
            heapq.heapreplace(loads, (load + (1 if in_rounds else work), number))
            owners.append(ranks - 1 - number)
        yield replace(batch, owners=owners[::-1])


def note_idle_slots(batch: PlannedBatch, lengths: np.ndarray, batches_per_step: int, context: Context) -> None:
    """The cut must not know the ranks, so the user has to choose a limit that gives each of them a part."""
    if (passes := len(batch.parts) * batches_per_step) < context.size:
        share = int(lengths[batch.indices].sum()) * batches_per_step // context.size
        can_cut = share and len(batch.indices) * batches_per_step >= context.size
        cut = f", or set micro_batch_tokens={1 << share.bit_length() - 1}" if can_cut else ""
        context.note(
            f"A step has work for only about {passes} of the {context.size} slots. "
            f"To use all, raise global_batch_size{cut}."
        )


def checked_lengths(given: Any, examples: int, name: str, context: Context) -> np.ndarray | None:
    """What `lengths` has returned for a dataset. None for `NotImplemented`. All ranks must call it."""
    lengths = None if given is NotImplemented else _as_array(given)
    problem = None if lengths is None else _problem_of(lengths, given, examples)
    checksum = None if lengths is None or problem else zlib.crc32(lengths.data)
    problems, checksums = zip(*context.gather((problem, checksum)), strict=True)
    what = f"lengths() of {name} cannot be used"
    if any(problems):
        fix = "Return one length for each example, 0 or more, as a list, an array or a tensor."
        raise refusal(what, next(filter(None, problems)), fix)
    if len(set(checksums)) > 1:
        raise refusal(what, "It gave other lengths on some ranks.", "Return those of the whole dataset on all ranks.")
    return lengths


def _as_array(given: Any) -> np.ndarray:
    """A new array. It has no dimension if `given` is no row of values."""
    with suppress(TypeError, ValueError):
        if isinstance(given, torch.Tensor):
            given = (given.double() if given.is_floating_point() else given).numpy(force=True)
        elif type(given).__name__ == "Column":  # That of `datasets` would be read row by row.
            given = given[:]
        elif not hasattr(given, "__array__") and not isinstance(given, list | Mapping | Set | str | bytes):
            given = list(given)
        return np.array(given)
    return np.array(None)


def _problem_of(lengths: np.ndarray, given: Any, examples: int) -> str | None:
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        return f"It returned {reprlib.repr(given)}, which is not one row of numbers."
    if len(lengths) != examples:
        return f"It returned {len(lengths):,} lengths, and the dataset has {examples:,} examples."
    if len(wrong := np.flatnonzero(~np.isfinite(lengths) | (lengths < 0))):
        return f"Example {wrong[0]} has the length {lengths[wrong[0]]}."
    return None
