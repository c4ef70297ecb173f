"""Reading this rank's part of an optimizer's state, whichever way it was divided when it was saved.

A weight's state may have been saved whole, as shards of a DTensor (`shard_model`), or as slices of its elements in
memory order (`shard_optimizer`). It is read in any of the three.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.checkpoint.serialization import read_nested
from launcher.checkpoint.shards import SavedTensor, read_like, read_onto_mesh
from launcher.parallel.local_optimizer import Piece, has_weight_shape
from launcher.parallel.slices import ParameterSlice, Shard
from launcher.structure import is_dtensor


@dataclass(frozen=True, eq=False, kw_only=True)
class _SavedSlices(SavedTensor):
    """A tensor with these `strides` whose shards are ranges of its memory."""

    strides: tuple[int, ...]

    @property
    def memory(self) -> SavedTensor:
        return SavedTensor(torch.Size([self.shape.numel()]), self.dtype, self.shards)

    def read_into(self, target: torch.Tensor, offsets: Sequence[int]) -> None:
        if not target.numel():
            return
        start = sum(offset * stride for offset, stride in zip(offsets, self.strides, strict=True))
        length = 1 + sum((size - 1) * stride for size, stride in zip(target.shape, self.strides, strict=True))
        memory = torch.empty(length, dtype=self.dtype, device="cpu")
        self.memory.read_into(memory, [start])
        target.copy_(memory.as_strided(target.shape, self.strides))


def read_pieces(saved: list[Piece], weights: Sequence[torch.Tensor], shard: Shard | None) -> list[Piece]:
    """One piece for each weight that this rank updates, from the unread pieces of all the ranks that saved.

    `shard` has this rank's slices of the weights, or is None if it updates each weight as it holds it.
    """
    parts = {part.index: part for part in shard or ()}
    by_index: dict[int, list[Piece]] = {}
    for piece in saved:
        if shard is None or piece["index"] in parts:
            by_index.setdefault(piece["index"], []).append(piece)
    pieces = []
    for index, found in by_index.items():
        weight, part = weights[index], parts.get(index)
        state = {key: _read(key, _joined(key, found, weight), weight, part) for key in found[0]["state"]}
        pieces.append({"index": index, "span": part and [part.start, part.stop], "state": state})
    return pieces


def follow_sharding(optimizer: torch.optim.Optimizer) -> None:
    """After an optimizer's own `load_state_dict`: shards the state that was saved whole, as its weights now are."""
    for weight, state in optimizer.state.items():
        for key, value in state.items() if is_dtensor(weight) else ():
            if isinstance(value, torch.Tensor) and not is_dtensor(value):
                state[key] = _read(key, value, weight, None)


def _joined(key: str, pieces: list[Piece], weight: torch.Tensor) -> Any:
    """One entry of a weight's state, with the slices of all ranks as one tensor."""
    value = pieces[0]["state"][key]
    if not (pieces[0]["span"] and isinstance(value, SavedTensor) and len(value.shape) == 1):
        return value
    shards = [replace(piece["state"][key].shards[0], offsets=(piece["span"][0],)) for piece in pieces]
    return _SavedSlices(weight.shape, value.dtype, shards, strides=tuple(pieces[0]["strides"] or weight.stride()))


def _read(key: str, value: Any, weight: torch.Tensor, part: ParameterSlice | None) -> Any:
    if not isinstance(value, SavedTensor | torch.Tensor):
        return read_nested(value)
    if has_weight_shape(key, value.shape, weight):
        return _read_slice(value, weight, part) if part else read_like(weight, value)
    if is_dtensor(weight) and value.shape:
        return read_onto_mesh(weight, value, replicated=True)
    return read_nested(value)


def _read_slice(value: SavedTensor | torch.Tensor, weight: torch.Tensor, part: ParameterSlice) -> torch.Tensor:
    if isinstance(value, _SavedSlices) and value.strides == weight.stride():
        elements = torch.empty(part.stop - part.start, dtype=value.dtype, device=weight.device)
        value.memory.read_into(elements, [part.start])
        return elements
    if isinstance(value, torch.Tensor) or weight.numel() == 1:
        return part.of(read_like(weight, value)).clone()
    # Read the rows in which the slice lies. A row is one index of the dimension that is outermost in memory.
    row_size, outermost = max((weight.stride(dim), dim) for dim in range(weight.dim()) if weight.shape[dim] > 1)
    first, stop = part.start // row_size, -(-part.stop // row_size)
    shape = [stop - first if dim == outermost else size for dim, size in enumerate(weight.shape)]
    rows = torch.empty_strided(shape, weight.stride(), dtype=value.dtype, device=weight.device)
    value.read_into(rows, [first if dim == outermost else 0 for dim in range(weight.dim())])
    return rows.as_strided([part.stop - part.start], [1], part.start - first * row_size).clone()
