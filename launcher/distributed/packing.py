"""Tensors of any dtypes, side by side in one block of bytes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

# Each tensor starts at a multiple of this many bytes, so that it can be viewed in its own dtype.
_ALIGNMENT = 64


class Layout(NamedTuple):
    """What a rank must know about a tensor in order to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def packed_size(tensors: Iterable[torch.Tensor | Layout]) -> int:
    return sum(aligned(each.nbytes) for each in tensors)


def packed_views(block: torch.Tensor, tensors: Iterable[torch.Tensor | Layout]) -> list[torch.Tensor]:
    """The place of each tensor in a `block` of uint8, in the tensor's shape and dtype. Nothing is copied."""
    views, start = [], 0
    for each in tensors:
        views.append(block[start : start + each.nbytes].view(each.dtype).view(each.shape))
        start += aligned(each.nbytes)
    return views
