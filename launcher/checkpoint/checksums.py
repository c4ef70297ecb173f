"""Checksums of weights that are the same on any device and for any sharding.

Each element's bits are multiplied by an odd number that depends on its place, and the products are added modulo 2**64.
So the ranks can add up the sums of their shards, and a change of one element always changes the result.
"""

import hashlib
from collections.abc import Sequence

import torch

from launcher.checkpoint.shards import is_dtensor, is_first_replica, local_part
from launcher.checkpoint.tensor_file import Tensors
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.precision.casting import LOW_DTYPES

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The elements that are converted at once. On a CPU they fit the cache, and on a GPU they need few kernel launches.
_CPU_BLOCK, _GPU_BLOCK = 1 << 17, 1 << 22


def checksums(weights: Tensors, context: Context, rounded_to: torch.dtype | None = None) -> dict[str, str]:
    """All ranks must call it. They share the work, so a weight that is not a DTensor must be the same on all.

    A 16-bit weight has the checksum of its fp32 copy. `rounded_to` rounds the floats to that dtype first.
    """
    own = {
        name: _weighted_sum(*local_part(weight), rounded_to)
        for place, (name, weight) in enumerate(weights.items())
        if (is_first_replica(weight) if is_dtensor(weight) else place % context.size == context.rank)
    }
    sums = context.gather({name: int(value) for name, value in own.items()})
    totals = {name: sum(each.get(name, 0) for each in sums) % 2**64 for name in weights}
    texts = {name: f"{list(weights[name].shape)} {total}" for name, total in totals.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def _weighted_sum(values: torch.Tensor, offsets: Sequence[int], rounded_to: torch.dtype | None) -> torch.Tensor:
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
        bits = block.view(_INTEGERS[block.itemsize])
        # A change of only the highest bit would cancel out in two elements.
        bits = bits ^ (bits >> 32) if block.itemsize == 8 else bits.long()
        for factors in reversed(inner):
            bits = bits.mul_(factors).sum(-1)
        row_sums.append(bits)
    return torch.cat(row_sums).mul_(_factors(0, offsets[0], len(values), values.device)).sum()


def _factors(dim: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """Odd numbers that look random, one for each index along a dimension. Checkpoints depend on their values."""
    mixed = torch.arange(start, start + count, device=device) + ((dim + 1) << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = (mixed ^ (mixed >> 29)) * multiplier
    return (mixed ^ (mixed >> 32)) | 1
