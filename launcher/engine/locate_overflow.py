"""Where a skipped step's values were not finite. Every skipped step records this."""

import math
from typing import Any

from launcher.distributed.context import Context
from launcher.engine.agreement import Accumulated, Agreement
from launcher.optim.managed import ManagedOptimizer


def locate_overflow(
    context: Context, optimizer: ManagedOptimizer, local: Accumulated, agreed: Agreement
) -> dict[str, Any]:
    """The ranks whose own values were not finite, and the parameters whose sum is not, for `StepResult.overflow`."""
    parameters = local.norms.indices
    overflowed = [index for index, norm in zip(parameters, agreed.norms, strict=False) if not math.isfinite(norm)]
    own_norms = agreed.norms[len(parameters) :]
    if context.size == 1:
        own_norms = agreed.norms
    elif local.own_norms is None:
        own_norms = [float(norm) for norm in optimizer.parallel.reducer.own_norms()]
    loss_is_finite = math.isfinite(local.sums.totals.get("loss", (0.0, 0))[0])
    reports = context.gather((loss_is_finite, all(map(math.isfinite, own_norms)), overflowed))
    # The backward pass reaches the last parameters first.
    first = sorted({index for *_, indices in reports for index in indices}, reverse=True)[:5]
    return {
        "ranks": [rank for rank, (loss, gradients, _) in enumerate(reports) if not (loss and gradients)],
        "parameters": [optimizer.names[index] for index in first],
        "loss_nonfinite": not all(finite for finite, *_ in reports),
    }
