"""Giving every rank the other ranks' shards of the weights after a sharded update, in a few large collectives."""

from collections.abc import Sequence

import torch

from launcher.distributed.context import Context, all_gather_flat
from launcher.distributed.packing import aligned, packed_size
from launcher.model.places import Copies
from launcher.parallel.slices import ParameterSlice, Shard

_BUFFER_BYTES = 64 << 20


class ShardGather:
    """Sends the shards through one buffer with a row per rank. A model that is larger than that takes several rounds.

    It keeps views of `weights`, so it is valid only while those stay in their memory.
    """

    def __init__(self, weights: Sequence[torch.Tensor], shards: Sequence[Shard], context: Context) -> None:
        self._context = context
        largest = max(packed_size(part.of(weights[part.index]) for part in shard) for shard in shards)
        row_bytes = min(largest, aligned(_BUFFER_BYTES // context.size))
        self._buffer = torch.empty(context.size * row_bytes, dtype=torch.uint8, device=context.device)
        rows = self._buffer.view(context.size, row_bytes)
        self._own_row = rows[context.rank]
        self._rounds: list[tuple[Copies, Copies]] = []  # the copies before and after each collective
        for rank, shard in enumerate(shards):
            for number, piece, in_row in _cut_into_rounds(weights, shard, rows[rank]):
                if number == len(self._rounds):
                    self._rounds.append((Copies(), Copies()))
                before, after = self._rounds[number]
                if rank == context.rank:
                    before.add(in_row, piece)
                else:
                    after.add(piece, in_row)

    def __call__(self) -> None:
        for before, after in self._rounds:
            before.run()
            with self._context.collective:
                all_gather_flat(self._buffer, self._own_row)
            after.run()


def _cut_into_rounds(
    weights: Sequence[torch.Tensor], shard: Shard, row: torch.Tensor
) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    """For each piece of the shard: the number of its round, its view of the weight, and its view of the row."""
    pieces, sent = [], 0
    for part in shard:
        weight, start = weights[part.index], part.start
        while start < part.stop:
            number, offset = divmod(sent, len(row))
            stop = min(part.stop, start + (len(row) - offset) // weight.itemsize)
            piece = ParameterSlice(part.index, start, stop).of(weight)
            pieces.append((number, piece, row[offset : offset + piece.nbytes].view(piece.dtype)))
            start, sent = stop, sent + aligned(piece.nbytes)
    return pieces
