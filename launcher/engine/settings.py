"""The settings of an engine."""

from dataclasses import dataclass

from launcher.config.amp import AMPConfig
from launcher.parallel.settings import ParallelSettings


@dataclass(frozen=True)
class Settings:
    """All that the engine, the step and the optimizers know about the config."""

    amp: AMPConfig  # with its dtype and loss scale filled in
    micro_batch_size: int  # at the start
    shrink_on_out_of_memory: bool  # `micro_batch_size=auto`
    aggregation_frequency: int
    average_aggregated_gradients: bool
    clip_norm: float  # infinite for no clipping
    ema_decay: float | None
    compile: bool
    cuda_graphs: bool  # false on the CPU
    seed: int
    parallel: ParallelSettings
