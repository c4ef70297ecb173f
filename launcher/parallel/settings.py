"""The settings that say how the ranks work together."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelSettings:
    """The defaults are those of the config."""

    exchange: str = "auto"  # or "ddp" or "buffers"
    compression: str | None = None  # "fp16" or "bf16"
    shard_optimizer: bool | None = None  # None shards a large optimizer in shared memory
    restarts: bool = False  # After a fault, one rank must be able to save all state, so None does not shard.
    bucket_mb: float = 25.0
    ordered: bool = False  # sum in the order of the data, so that the bits do not depend on the number of ranks
    allows_ddp: bool = True  # false if other settings need what DDP cannot do
    replays: bool = False  # whether passes may be replayed as CUDA graphs
