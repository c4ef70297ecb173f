"""The tensors that `encode` returns: checking them, sending them to all ranks, and joining them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from launcher.data.batches import MicroBatch
from launcher.distributed.context import Context
from launcher.distributed.packing import Layout, packed_size, packed_views
from launcher.errors import TrainingError

Rows = dict[str, torch.Tensor]
# The rows of all ranks, by their micro-batch's place in the step and then by rank, which is the order of the cut.
StepRows = dict[tuple[int, int], Rows]
PLACES = "\0places"  # Under this key, the rows of a micro-batch that was cut by length have its `places`.
# What a rank must know about another rank's rows in order to receive them: by place and name, the layout and
# `requires_grad`.
_Described = dict[int, dict[str, tuple[Layout, bool]]]


def checked_rows(encoded: Any) -> Rows:
    fix = "Return a dict of tensors with one row per example, such as {'embedding': model(batch)}."
    if not isinstance(encoded, Mapping) or not encoded:
        got = "an empty dict" if isinstance(encoded, Mapping) else f"a {type(encoded).__name__}"
        raise TrainingError(f"encode() returned {got}.\n  {fix}")
    for name, value in encoded.items():
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
            got = "sparse or nested" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
            raise TrainingError(f"The value {name!r} from encode() is {got}.\n  {fix}")
        if value.dim() == 0:
            raise TrainingError(
                f"The value {name!r} from encode() is a scalar, so it has no rows.\n"
                "  Return one row per example. batch_loss() gets the model, and can read a temperature from it."
            )
    return dict(encoded)


def with_places(rows: Rows, micro: MicroBatch, context: Context) -> Rows:
    """Lets `joined` undo the sorting by length."""
    return rows | {PLACES: torch.tensor(micro.places, device=context.device)} if micro.places else rows


def detached(rows: Rows) -> Rows:
    """Copies without a graph. A view, such as the first token's state, would keep its whole base in memory."""
    return {name: value.detach().clone().requires_grad_(value.requires_grad) for name, value in rows.items()}


def gather_rows(own: Mapping[int, Rows] | None, context: Context) -> StepRows | None:
    """`own` has this rank's rows by their place. A rank that has failed passes None, and then all ranks get None.

    The tensors are leaves, and require a gradient where they did on their rank.
    """
    if context.size == 1:
        return None if own is None else {(place, 0): detached(rows) for place, rows in own.items()}
    described = context.gather(None if own is None else {place: _describe(rows) for place, rows in own.items()})
    if own is None or None in described:
        return None
    size = max(packed_size(_layouts(rank)) for rank in described)
    message = torch.zeros(max(size, 1), dtype=torch.uint8, device=context.device)
    for place, views in _views(message, described[context.rank]).items():
        for name, view in views.items():
            view.detach().copy_(own[place][name].detach())
    messages = [torch.empty_like(message) for _ in range(context.size)]
    with context.collective:
        dist.all_gather(messages, message)
    by_rank = enumerate(map(_views, messages, described))
    found = {(place, rank): rows for rank, of_rank in by_rank for place, rows in of_rank.items()}
    return {key: found[key] for key in sorted(found)}


def _describe(rows: Rows) -> dict[str, tuple[Layout, bool]]:
    return {name: (Layout(tuple(value.shape), value.dtype), value.requires_grad) for name, value in rows.items()}


def _layouts(described: _Described) -> list[Layout]:
    return [layout for rows in described.values() for layout, _ in rows.values()]


def _views(message: torch.Tensor, described: _Described) -> dict[int, Rows]:
    views = iter(packed_views(message, _layouts(described)))
    return {
        place: {name: next(views).detach().requires_grad_(requires_grad) for name, (_, requires_grad) in rows.items()}
        for place, rows in described.items()
    }


def joined(parts: Sequence[Rows], context: Context) -> Rows:
    """Concatenates the micro-batches' rows in the data's order. Those of different widths are padded with zeros."""
    if other := next((rows for rows in parts if rows.keys() != parts[0].keys()), None):
        first, second = (sorted(rows.keys() - {PLACES}) for rows in (parts[0], other))
        raise TrainingError(
            f"encode() returned the keys {first} for one micro-batch and {second} for another.\n"
            "  Return the same keys for all."
        )
    whole = {
        name: concatenated([rows[name] for rows in parts], name, "encode()", "batch_loss()", context)
        for name in parts[0]
    }
    if (places := whole.pop(PLACES, None)) is None:
        return whole
    if not has_example_rows([(len(rows[PLACES]), rows) for rows in parts], "encode()", "batch_loss()", context):
        return whole
    order = places.argsort()
    return {name: value[order] for name, value in whole.items()}


def has_example_rows(
    parts: Sequence[tuple[int, Mapping[str, Any]]], source: str, receiver: str, context: Context
) -> bool:
    """Whether rows that were sorted by length can be sorted back. Each part comes with its number of examples."""
    names = dict.fromkeys(name for _, rows in parts for name in rows)
    for examples, rows in parts:
        for name in names:
            if len(rows.get(name, ())) != examples:
                context.note(
                    f"{source} does not return one row of {name!r} per example. So with micro_batch_tokens, "
                    f"{receiver} gets all rows in the order of the micro-batches, which is not that of the data."
                )
                return False
    return True


def concatenated(parts: list[torch.Tensor], name: str, source: str, receiver: str, context: Context) -> torch.Tensor:
    """Joins what the method `source` returned under `name`, for the method `receiver`. It pads with zeros."""
    shapes = {part.shape[1:] for part in parts}
    if len(dimensions := sorted({len(shape) + 1 for shape in shapes})) > 1:
        raise TrainingError(
            f"{source} returned {name!r} with {dimensions[0]} and with {dimensions[1]} dimensions, so the "
            "micro-batches cannot be joined.\n  Look for a squeeze() that drops the dimension of a single example."
        )
    if len(shapes) > 1:
        context.note(
            f"{source} returns {name!r} in different sizes, so {receiver} gets it padded with zeros. If 0 is a "
            "real value there, also return a mask, or return only the real items, as in values[mask]."
        )
        widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        padded = [part.new_zeros((len(part), *widest)) for part in parts]
        for target, part in zip(padded, parts, strict=True):
            target[tuple(map(slice, part.shape))] = part
        parts = padded
    return torch.cat(parts)
