"""Whether a loss depends on the cut: its value on a few examples is compared with that on their two halves."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from launcher.data.batches import MicroBatch

# In-batch negatives differ by a third, and a router's small extra loss by far less than this.
_MAX_SHARE = 0.05
# A difference is then measured with these seeds too, and must be so many standard errors from 0.
MORE_SEEDS, _STANDARD_ERRORS = range(1, 17), 6

# The loss of each phase on a micro-batch, with a seed. Each call starts from the same state.
Losses = Callable[[MicroBatch, int], Sequence[float]]


class FixedBatchNorm(TorchFunctionMode):
    """BatchNorm uses the statistics of the first pass in all later ones. Each pass begins with `restart`."""

    def __init__(self) -> None:
        super().__init__()
        self._statistics: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._calls = 0

    def restart(self) -> None:
        self._calls = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.batch_norm or not kwargs.get("training"):
            return func(*args, **kwargs)
        values = args[0]
        if self._calls == len(self._statistics):
            others = [dimension for dimension in range(values.dim()) if dimension != 1]
            like = next(each for each in (args[1], kwargs.get("weight"), values) if each is not None)
            variance, mean = torch.var_mean(values.detach().float(), others, correction=0)
            self._statistics.append((mean.to(like.dtype), variance.to(like.dtype)))
        self._calls += 1
        return func(values, *self._statistics[self._calls - 1], **kwargs | {"training": False})


def difference(
    losses: Losses, whole: MicroBatch, halves: Sequence[MicroBatch], seeds: Sequence[int]
) -> tuple[int, float, float] | None:
    """The number of a phase whose loss clearly depends on the cut, with its value on the whole and on the halves."""
    halves = [half for half in halves if half.count]
    total = sum(half.count for half in halves)

    def compared(one: float, two: Sequence[float]) -> tuple[float, float, float]:
        """The loss on the whole and on the halves, and the size of the numbers that those are made of."""
        joined = sum(value * half.count for value, half in zip(two, halves, strict=True)) / total
        return one, joined, max(map(abs, (one, *two)))

    rows = []
    for seed in seeds:
        of_whole = losses(whole, 3 * seed)
        of_halves = zip(*(losses(half, 3 * seed + number) for number, half in enumerate(halves, 1)), strict=True)
        rows.append([compared(one, two) for one, two in zip(of_whole, of_halves, strict=True)])
    for phase, results in enumerate(zip(*rows, strict=True)):
        if not all(math.isfinite(value) for result in results for value in result):
            continue
        one, two, size = map(statistics.fmean, zip(*results, strict=True))
        noise = statistics.pstdev(a - b for a, b, _ in results) / math.sqrt(len(results))
        if abs(one - two) > max(_MAX_SHARE * size, _STANDARD_ERRORS * noise):
            return phase, one, two
    return None
