"""Which reducer sums the dense gradients of a replicated model."""

from dataclasses import dataclass
from typing import Literal

from launcher.errors import refusal
from launcher.parallel.settings import ParallelSettings

# `LocalReducer`, `FlatReducer`, `DdpReducer`, and `BucketReducer` with its own buckets or with those of DDP.
ReducerKind = Literal["local", "flat", "ddp", "buckets", "ddp_buckets"]


@dataclass(frozen=True)
class Facts:
    """What the choice depends on, beside the settings."""

    ranks: int
    has_shared_memory: bool = False  # CPU ranks on one machine
    has_master_weights: bool = False
    sums_16_bits: bool = False  # a trained weight has 16 bits and no master weight
    has_sparse_or_frozen: bool = False  # DDP takes neither


def choose_reducer(settings: ParallelSettings, facts: Facts) -> ReducerKind:
    if facts.ranks == 1:
        return "flat" if facts.has_master_weights or settings.ordered else "local"
    # DDP cannot send what a CUDA graph has computed. With its buckets, our sums have the bits of its own.
    ddp: ReducerKind = "ddp_buckets" if settings.replays and not facts.sums_16_bits else "ddp"
    if settings.exchange == "ddp" or settings.compression:
        if facts.has_sparse_or_frozen:
            what = "exchange=ddp" if settings.exchange == "ddp" else f"gradient_compression={settings.compression}"
            why = "That needs DDP, and this optimizer has sparse gradients or frozen parameters."
            raise refusal(what, why, "Use exchange=auto and gradient_compression=null.")
        return ddp
    if facts.has_shared_memory or settings.ordered:
        return "flat"
    return ddp if settings.exchange == "auto" and settings.allows_ddp and not facts.has_sparse_or_frozen else "buckets"
