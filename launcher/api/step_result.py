"""What a step did, as hooks and hand-written loops get it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepResult:
    """What a step did. It is the same on all ranks. `loss` and `grad_norm` are None for a step without items."""

    loss: float | None
    count: float  # an int, unless `count()` gives fractions
    lr: float | None
    grad_norm: float | None
    loss_scale: float
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    overflow: dict[str, Any] | None = None
