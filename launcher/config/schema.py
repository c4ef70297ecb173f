"""Every config key, with its type and default. docs/config.md gives their meaning."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.config.amp import AMPConfig


@dataclass(frozen=True)
class Length:
    """How long to train, in one of four units."""

    batches: int | None = None
    steps: int | None = None
    epochs: int | None = None
    records: int | None = None


@dataclass(frozen=True)
class Scheduler:
    name: str = "constant"
    warmup_steps: int = 0
    min_lr: float = 0.0
    total_steps: int | None = None
    step_size: int = 1000
    gamma: float = 0.1


@dataclass(frozen=True)
class Loading:
    workers: int = 0
    streams: str = "auto"


@dataclass(frozen=True)
class Objective:
    metric: str = "loss"
    mode: str = "min"

    def prefers(self, value: float, best: float | None) -> bool:
        return best is None or (value < best if self.mode == "min" else value > best)


@dataclass(frozen=True)
class EarlyStop:
    patience: int | None = None


@dataclass(frozen=True)
class Ema:
    decay: float | None = None


@dataclass(frozen=True)
class Validate:
    every: int | str | None = None


@dataclass(frozen=True)
class Checkpoint:
    every: int | str | None = "10m"
    keep: int = 2


@dataclass(frozen=True)
class Config:
    slots: int | str | None = None
    device: str = "auto"
    nodes: int | str | None = None
    rendezvous: str | None = None

    recipe: dict[str, Any] = field(default_factory=dict)
    script: str | None = None
    script_args: list[str] = field(default_factory=list)

    global_batch_size: int = 64
    aggregation_frequency: int = 1
    micro_batch_size: int | str | None = None
    average_aggregated_gradients: bool = True
    max_length: Length = field(default_factory=Length)
    optimizer: dict[str, Any] = field(default_factory=dict)
    scheduler: Scheduler = field(default_factory=Scheduler)
    clip_norm: float | None = None
    amp: AMPConfig = field(default_factory=AMPConfig)

    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    loader: Loading = field(default_factory=Loading)
    reproducible: bool = False

    objective: Objective = field(default_factory=Objective)
    early_stop: EarlyStop = field(default_factory=EarlyStop)
    ema: Ema = field(default_factory=Ema)
    sync_batchnorm: bool = False
    init_from: str | None = None
    validate: Validate = field(default_factory=Validate)

    run_dir: str | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    resume: str | None = None
    max_restarts: int = 0
    timeout: float = 600.0
    startup_timeout: float = 3600.0
    grace_seconds: float = 60.0

    exchange: str = "auto"
    shard_optimizer: bool | None = None
    gradient_compression: str | None = None
    bucket_mb: float = 25.0
    compile: bool = False
    tf32: bool | None = None
    profile: bool = False

    logger: dict[str, Any] = field(default_factory=dict)
    report: bool = True
    rules: str = "native"
    determined: str | None = None
    simulated_memory_gb: float = 80.0

    @property
    def node_range(self) -> tuple[int, int]:
        """The fewest and the most nodes."""
        low, _, high = str(self.nodes or 1).partition("..")
        return int(low), int(high or low)

    @property
    def effective_batch(self) -> int:
        return self.global_batch_size * self.aggregation_frequency


def flatten(tree: Config | dict[str, Any]) -> dict[str, Any]:
    """The values by their dotted keys."""

    def leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(leaves(asdict(tree) if isinstance(tree, Config) else tree, ""))


def show(value: Any) -> str:
    """A value as it is typed on the command line."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return str(value)
