"""The one small all-reduce of a step. Every decision comes from its result, so all ranks decide alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from launcher.distributed.context import Context
from launcher.lifetime import STOP_SIGNALS
from launcher.training.metrics import MetricSums


@dataclass(slots=True)
class ControlFlags:
    """What a rank asks the loop to do after this step. Once agreed, a flag is set on all ranks if any rank set it."""

    stop_signal: int = 0  # the signal's number
    timing_due: bool = False
    validation_due: bool = False
    checkpoint_due: bool = False
    stop_requested: bool = False  # by `progress.stop()`
    out_of_time: bool = False  # `max_time`

    def to_numbers(self) -> list[float]:
        signals = [self.stop_signal == number for number in STOP_SIGNALS]
        return [
            self.timing_due,
            self.validation_due,
            self.checkpoint_due,
            self.stop_requested,
            self.out_of_time,
            *signals,
        ]

    @staticmethod
    def from_sums(sums: Sequence[float]) -> "ControlFlags":
        switches, signals = sums[: -len(STOP_SIGNALS)], sums[-len(STOP_SIGNALS) :]
        received = [int(number) for number, ranks in zip(STOP_SIGNALS, signals, strict=True) if ranks]
        return ControlFlags(received[0] if received else 0, *(ranks > 0 for ranks in switches))

    def agree(self, context: Context) -> "ControlFlags":
        """An all-reduce of the flags alone, for when there is no step to carry them."""
        return self.from_sums(context.sum(self.to_numbers()))


# It is called as late as possible, so that a signal that arrives during a step stops the run after that step.
FlagSource = Callable[[], ControlFlags]


@dataclass(slots=True)
class Accumulated:
    """What one rank's micro-batches gave, apart from the gradients."""

    sums: MetricSums
    out_of_memory: bool
    found_state: bool = False  # see `ForwardState.has_news`


@dataclass(slots=True)
class Agreement:
    """The result of the all-reduce, which is the same on all ranks."""

    out_of_memory: bool
    found_state: bool
    loss: float
    metrics: dict[str, float]
    scaled_norm: float  # of the gradient before it is unscaled; not finite if any rank overflowed
    used: list[bool]  # for each parameter, whether any rank gave it a gradient
    flags: ControlFlags


def agree(
    context: Context,
    metric_names: list[str],
    local: Accumulated,
    local_norms: list[torch.Tensor],
    used: list[bool],
    flags: FlagSource,
) -> Agreement:
    """`metric_names` has the names that all ranks know. A name that appears for the first time is added to it."""
    square = math.fsum(norm * norm if math.isfinite(norm) else math.nan for norm in local.sums.fetch(local_norms))
    totals = local.sums.totals
    while True:
        sums = [value for name in metric_names for value in totals.get(name, (0.0, 0))]
        has_new_names = not totals.keys() <= set(metric_names)
        message = [square, local.out_of_memory, local.found_state, has_new_names, *sums, *used, *flags().to_numbers()]
        total_square, out_of_memory, found_state, any_new_names, *rest = context.sum(message)
        if out_of_memory or not any_new_names:
            break
        # An idle rank has not seen the metrics, so the ranks exchange the names and then sum again.
        gathered = (name for names in context.gather(list(totals)) for name in names)
        metric_names[:] = dict.fromkeys([*metric_names, *gathered])
    end_of_sums, end_of_used = len(sums), len(sums) + len(used)
    pairs = zip(metric_names, rest[0:end_of_sums:2], rest[1:end_of_sums:2], strict=True)
    means = {name: total / items for name, total, items in pairs if items}
    return Agreement(
        out_of_memory=out_of_memory > 0,
        found_state=found_state > 0,
        loss=means.pop("loss", math.nan),
        metrics=means,
        scaled_norm=math.sqrt(total_square),
        used=[ranks > 0 for ranks in rest[end_of_sums:end_of_used]],
        flags=ControlFlags.from_sums(rest[end_of_used:]),
    )
