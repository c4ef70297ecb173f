"""The engine's settings from the config, for this device and this number of ranks."""

import math

from launcher.config.rules import rules_out_ddp
from launcher.config.schema import Config
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.engine.settings import Settings
from launcher.parallel.settings import ParallelSettings
from launcher.precision.levels import resolve_amp


def resolve_settings(config: Config, context: Context) -> Settings:
    """Refuses AMP settings that the device cannot run."""
    if config.micro_batch_size == "auto":
        micro_batch_size = math.ceil(config.global_batch_size / context.slots)
    else:
        micro_batch_size = config.fixed_micro_batch_size(context.size)

    return Settings(
        amp=resolve_amp(config.amp, context.device),
        micro_batch_size=micro_batch_size,
        shrink_on_out_of_memory=config.micro_batch_size == "auto",
        aggregation_frequency=config.aggregation_frequency,
        average_aggregated_gradients=config.average_aggregated_gradients,
        clip_norm=math.inf if config.clip_norm is None else config.clip_norm,
        ema_decay=config.ema.decay,
        compile=config.compile,
        cuda_graphs=config.cuda_graphs and accelerator.is_gpu(context.device),
        seed=config.seed,
        parallel=ParallelSettings(
            exchange=config.exchange,
            compression=config.gradient_compression,
            shard_optimizer=config.shard_optimizer,
            restarts=config.max_restarts > 0,
            bucket_mb=config.bucket_mb,
            ordered=config.reproducible,
            allows_ddp=not rules_out_ddp(config),
        ),
    )
