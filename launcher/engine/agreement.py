"""The one small all-reduce of a step. Every decision comes from its result, so all ranks decide alike."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.distributed.fetch import fetch
from launcher.engine.metrics import MetricSums, as_vector
from launcher.lifetime import STOP_SIGNALS
from launcher.parallel.norms import Norms

_FOUND_STATE, _FIRST_SUM = 2, 4  # where that flag is in the message, and where the metrics begin


@dataclass(slots=True)
class ControlFlags:
    """What a rank asks the loop to do after this step. Once agreed, a flag is set on all ranks if any rank set it."""

    stop_signal: int = 0  # the signal's number
    timing_due: bool = False
    validation_due: bool = False
    checkpoint_due: bool = False
    stop_requested: bool = False  # by `progress.stop()`
    out_of_time: bool = False  # `max_time`
    signature: float = 0  # of this rank's changes to Python state. Once agreed, it is the sum of all ranks'.

    def to_numbers(self) -> list[float]:
        signals = [self.stop_signal == number for number in STOP_SIGNALS]
        return [
            self.signature,
            self.timing_due,
            self.validation_due,
            self.checkpoint_due,
            self.stop_requested,
            self.out_of_time,
            *signals,
        ]

    @staticmethod
    def from_sums(sums: Sequence[float]) -> "ControlFlags":
        switches, signals = sums[1 : -len(STOP_SIGNALS)], sums[-len(STOP_SIGNALS) :]
        received = [int(number) for number, ranks in zip(STOP_SIGNALS, signals, strict=True) if ranks]
        flags = ControlFlags(received[0] if received else 0, *(ranks > 0 for ranks in switches))
        flags.signature = sums[0]
        return flags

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
    found_on_device: torch.Tensor | None = None  # the same, as a flag that the host has not read
    used: list[bool] = field(default_factory=list)  # for each parameter, whether this rank gave it a gradient
    norms: Norms = field(default_factory=Norms)  # of this rank's part of the summed gradient
    own_norms: list[torch.Tensor] | None = None  # of this rank's own gradients, as scalars on the device


@dataclass(slots=True)
class Agreement:
    """The result of the all-reduce, which is the same on all ranks."""

    out_of_memory: bool
    found_state: bool
    loss: float
    count: float  # the items of the loss
    metrics: dict[str, float]
    scaled_norm: float  # of the gradient before it is unscaled; not finite if any rank overflowed
    used: list[bool]  # for each parameter, whether any rank gave it a gradient
    flags: ControlFlags
    norms: list[float]  # This alone differs between the ranks. It has the values of `norms`, and then of `own_norms`.


def agree(
    context: Context, metric_names: list[str], local: Accumulated, flags: FlagSource, on_device: bool
) -> Agreement:
    """`metric_names` has the names that all ranks know. A name that appears for the first time is added to it.

    With `on_device`, the all-reduce is queued on the GPU. The host then waits only once, for the GPU and for all ranks.
    """
    all_norms, totals = [*local.norms.values, *(local.own_norms or ())], local.sums.totals
    parameters = len(local.norms.indices)
    found = [] if local.found_on_device is None else [local.found_on_device.float()]

    def message(square: float, totals: Mapping[str, Sequence[float]]) -> list[float]:
        has_new_names = not local.sums.names <= set(metric_names)
        sums = [value for name in metric_names for value in totals.get(name, (0.0, 0))]
        return [
            square,
            local.out_of_memory,
            local.found_state,
            has_new_names,
            *sums,
            *local.used,
            *flags().to_numbers(),
        ]

    summed = None
    if on_device:
        known, waiting = local.sums.split()
        # If a name is new, all metrics are summed again, so it does not matter where its value goes now.
        places = {name: _FIRST_SUM + 2 * number for number, name in enumerate(metric_names)}
        terms = [(_FOUND_STATE, 1.0)] * len(found) + [(places.get(name, _FIRST_SUM), n) for name, _, n in waiting]
        values = as_vector([*all_norms, *found, *(value for _, value, _ in waiting)], context.device).double()
        own = message(0.0, known)
        fetched = _sum_on_device(context, own, terms, values, parameters)
        first_metric = len(fetched) - len(waiting)
        summed, norms = fetched[: len(own)], fetched[len(own) : first_metric]
        local.sums.finish(fetched[first_metric:])
    else:
        norms = local.sums.fetch([*all_norms, *found])
    if found:
        local.found_state |= bool(norms.pop())
    square = math.fsum(map(operator.mul, norms[:parameters], norms))
    while True:
        total_square, out_of_memory, found_state, any_new_names, *rest = summed or context.sum(message(square, totals))
        if out_of_memory or not any_new_names:
            break
        # An idle rank has not seen the metrics, so the ranks exchange the names and then sum again.
        gathered = (name for names in context.gather(list(totals)) for name in names)
        metric_names[:], summed = dict.fromkeys([*metric_names, *gathered]), None
    end_of_sums = 2 * len(metric_names)
    end_of_used = end_of_sums + len(local.used)
    pairs = zip(metric_names, rest[0:end_of_sums:2], rest[1:end_of_sums:2], strict=True)
    means = {name: total / items for name, total, items in pairs if items}
    return Agreement(
        out_of_memory=out_of_memory > 0,
        found_state=found_state > 0,
        loss=means.pop("loss", math.nan),
        count=rest[1],
        metrics=means,
        scaled_norm=math.sqrt(total_square) if math.isfinite(total_square) else math.nan,
        used=list(map(bool, rest[end_of_sums:end_of_used])),
        flags=ControlFlags.from_sums(rest[end_of_used:]),
        norms=norms,
    )


def _sum_on_device(
    context: Context, message: list[float], terms: list[tuple[int, float]], values: torch.Tensor, norms: int
) -> list[float]:
    """Completes `message` on the GPU, and all-reduces it. Returns that sum and then `values`, with one host sync.

    The squares of the first `norms` values go into the message's first number. Each of the last values has one of the
    `terms`: the place in the message to which it is added, and its weight.
    """
    size, count = len(message), len(terms)
    numbers = np.array([*message, *(weight for _, weight in terms), *[0] * count], np.float64)
    numbers[size + count :].view(np.int64)[:] = [place for place, _ in terms]
    sent = torch.from_numpy(numbers).pin_memory().to(context.device, non_blocking=True)
    total, weights, places = sent.split([size, count, count])
    if norms:
        total[:1].addmv_(values[None, :norms], values[:norms])
    if count:
        total.index_add_(0, places.view(torch.int64), weights.mul_(values[-count:]))
    with context.collective:
        dist.all_reduce(total)
    return fetch(torch.cat([total, values]))
