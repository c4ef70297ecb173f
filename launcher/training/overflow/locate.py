"""Where a skipped step's values were not finite. Every skipped step records this."""

import math
from typing import Any

from launcher.distributed.context import Context
from launcher.training.agreement import Accumulated
from launcher.training.optimizers.managed import ManagedOptimizer


def locate_overflow(context: Context, optimizer: ManagedOptimizer, local: Accumulated) -> dict[str, Any]:
    """The ranks and the parameters where values were not finite before the sum, for `StepResult.overflow`."""
    overflowed = [index for index, flag in enumerate(optimizer.parallel.reducer.local_overflows()) if flag]
    loss_is_finite = math.isfinite(local.sums.totals.get("loss", (0.0, 0))[0])
    reports = context.gather((loss_is_finite, overflowed))
    # The backward pass reaches the last parameters first.
    first = sorted({index for _, indices in reports for index in indices}, reverse=True)[:5]
    return {
        "ranks": [rank for rank, (finite, indices) in enumerate(reports) if indices or not finite],
        "parameters": [optimizer.names[index] for index in first],
        "loss_nonfinite": not all(finite for finite, _ in reports),
    }
