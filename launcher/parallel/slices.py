"""Where each parameter lies in a flat tensor, and which slices of the parameters each rank owns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# Slices start at multiples of this many elements. Vector instructions then group the elements of a slice as they group
# those of the whole tensor, so a sharded update gives the same bits.
ALIGNMENT = 64


@dataclass(frozen=True)
class ParameterSlice:
    """Elements `start` to `stop` of the optimizer's parameter number `index`, in memory order."""

    index: int
    start: int
    stop: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of these elements in `tensor`, which has the parameter's shape and strides."""
        return tensor.as_strided((self.stop - self.start,), (1,), int(tensor.storage_offset()) + self.start)


Shard = Sequence[ParameterSlice]  # all the slices of one rank


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def split_into_shards(sizes: Sequence[int], ranks: int) -> list[list[ParameterSlice]]:
    """Lays parameters of these sizes end to end, and cuts them into one equal, contiguous shard per rank."""
    shard_size = max(ALIGNMENT, padded(-(-sum(map(padded, sizes)) // ranks)))
    shards: list[list[ParameterSlice]] = [[] for _ in range(ranks)]
    base = 0
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            rank = (base + start) // shard_size
            stop = min(size, (rank + 1) * shard_size - base)
            shards[rank].append(ParameterSlice(index, start, stop))
            start = stop
        base += padded(size)
    return shards


class FlatLayout:
    """The offsets of some tensors of one dtype, by parameter index, when they lie end to end in a flat tensor."""

    def __init__(self, tensors: dict[int, torch.Tensor], alignment: int = ALIGNMENT) -> None:
        self._tensors = tensors
        self._offsets: dict[int, int] = {}
        self.size = 0
        for index, tensor in tensors.items():
            self._offsets[index] = self.size
            self.size += padded(max(alignment > 1, tensor.numel()), alignment)

    def views(self, flat: torch.Tensor) -> dict[int, torch.Tensor]:
        """Each tensor's view of `flat`, with its own shape and memory format."""
        base = int(flat.storage_offset())
        return {i: flat.as_strided(t.shape, t.stride(), base + self._offsets[i]) for i, t in self._tensors.items()}

    def range_of(self, shard: Shard) -> slice:
        """The part of the flat tensor that a shard covers."""
        parts = [part for part in shard if part.index in self._offsets]
        if not parts:
            return slice(0, 0)
        return slice(self._offsets[parts[0].index] + parts[0].start, self._offsets[parts[-1].index] + parts[-1].stop)
