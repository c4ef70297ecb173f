"""Where each parameter lies in a flat buffer, and which rank owns which stretch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# Cuts fall on multiples of this many elements, so that vector instructions meet the same elements in a piece as in
# the whole tensor, and a sharded update gives the same bits.
ALIGNMENT = 64


@dataclass(frozen=True)
class Span:
    """Elements `start` to `stop` of parameter `index`, in memory order."""

    index: int
    start: int
    stop: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided((self.stop - self.start,), (1,), int(tensor.storage_offset()) + self.start)


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def share_out(sizes: Sequence[int], ranks: int) -> list[list[Span]]:
    """Each rank's spans: an equal, unbroken stretch of all the parameters laid end to end."""
    each = max(ALIGNMENT, padded(-(-sum(map(padded, sizes)) // ranks)))
    shares: list[list[Span]] = [[] for _ in range(ranks)]
    base = 0
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            rank = (base + start) // each
            stop = min(size, (rank + 1) * each - base)
            shares[rank].append(Span(index, start, stop))
            start = stop
        base += padded(size)
    return shares


class FlatLayout:
    """Tensors of one dtype, end to end."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        self._tensors = tensors
        self._offsets: dict[int, int] = {}
        self.size = 0
        for index, tensor in tensors.items():
            self._offsets[index] = self.size
            self.size += padded(max(1, tensor.numel()))

    def views(self, flat: torch.Tensor) -> dict[int, torch.Tensor]:
        """Each tensor's place in `flat`, with its own shape and memory format."""
        base = int(flat.storage_offset())
        return {i: flat.as_strided(t.shape, t.stride(), base + self._offsets[i]) for i, t in self._tensors.items()}

    def stretch(self, share: Sequence[Span]) -> slice:
        spans = [span for span in share if span.index in self._offsets]
        if not spans:
            return slice(0, 0)
        return slice(self._offsets[spans[0].index] + spans[0].start, self._offsets[spans[-1].index] + spans[-1].stop)
