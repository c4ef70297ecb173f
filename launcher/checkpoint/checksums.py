"""Checksums of weights that are the same on any device and for any sharding."""

import hashlib

import torch

from launcher.checkpoint.shards import is_first_replica, local_part
from launcher.checkpoint.tensor_file import Tensors
from launcher.distributed.context import Context
from launcher.model.hashing import weighted_sum
from launcher.structure import is_dtensor


def checksums(weights: Tensors, context: Context, rounded_to: torch.dtype | None = None) -> dict[str, str]:
    """All ranks must call it. They share the work, so a weight that is not a DTensor must be the same on all.

    A 16-bit weight has the checksum of its fp32 copy. `rounded_to` rounds the floats to that dtype first.
    """
    own = {
        name: weighted_sum(*local_part(weight), rounded_to)
        for place, (name, weight) in enumerate(weights.items())
        if (is_first_replica(weight) if is_dtensor(weight) else place % context.size == context.rank)
    }
    sums = context.gather({name: int(value) for name, value in own.items()})
    totals = {name: sum(each.get(name, 0) for each in sums) % 2**64 for name in weights}
    texts = {name: f"{list(weights[name].shape)} {total}" for name, total in totals.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
