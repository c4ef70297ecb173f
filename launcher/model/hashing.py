"""A hash of a tensor's bits that is computed on its device, and is the same on any device.

Each element's bits are multiplied by an odd number that depends on its place, and the products are added modulo 2**64.
So the ranks can add up the sums of their shards, and a change of one element always changes the result.
"""

from collections.abc import Sequence

import torch

from launcher.distributed import accelerator
from launcher.precision.casting import LOW_DTYPES

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The elements that are converted at once. On a CPU they fit the cache, and on a GPU they need few kernel launches.
_CPU_BLOCK, _GPU_BLOCK = 1 << 17, 1 << 22


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, in which NaN equals NaN."""
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.element_size()])


def weighted_sum(
    values: torch.Tensor, offsets: Sequence[int] = (), rounded_to: torch.dtype | None = None
) -> torch.Tensor:
    """The hash of the part of a tensor that starts at `offsets`. A 16-bit float counts as its fp32 copy."""
    values = torch.atleast_1d(torch.view_as_real(values) if values.is_complex() else values)
    offsets = [*offsets, 0, 0]
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    if not values.numel():
        return total
    inner = [_factors(dim, offsets[dim], values.shape[dim], values.device) for dim in range(1, values.dim())]
    rows = max(1, (_GPU_BLOCK if accelerator.is_gpu(values.device) else _CPU_BLOCK) // values[0].numel())
    row_sums = []
    for block in values.split(rows):
        block = block.to(rounded_to) if rounded_to and block.is_floating_point() else block
        block = block.float() if block.dtype in LOW_DTYPES else block
        # A change of only the highest bit would cancel out in two elements.
        terms = bits(block) ^ (bits(block) >> 32) if block.itemsize == 8 else bits(block).long()
        for factors in reversed(inner):
            terms = terms.mul_(factors).sum(-1)
        row_sums.append(terms)
    return torch.cat(row_sums).mul_(_factors(0, offsets[0], len(values), values.device)).sum()


def _factors(dim: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """Odd numbers that look random, one for each index along a dimension. Checkpoints depend on their values."""
    mixed = torch.arange(start, start + count, device=device) + ((dim + 1) << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = (mixed ^ (mixed >> 29)) * multiplier
    return (mixed ^ (mixed >> 32)) | 1
