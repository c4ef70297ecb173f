"""How much of a forward pass's matrix work runs in a low dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from launcher.calibrate.trials import Pass, Trials
from launcher.config.amp import AMPConfig
from launcher.precision.casting import LOW_DTYPES
from launcher.torch_private import TorchDispatchMode


class _Counter(TorchDispatchMode):
    """Counts with torch's formulas. Its own counter does not tell the dtypes apart."""

    def __init__(self) -> None:
        super().__init__()
        self.low = self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            operations = formula(*args, **(kwargs or {}), out_val=result)
            self.total += operations
            self.low += operations * any(isinstance(a, torch.Tensor) and a.dtype in LOW_DTYPES for a in args)
        return result


def low_share(trials: Trials, amp: AMPConfig, passes: Sequence[Pass]) -> float | None:
    """The share of the operations in matrix products, convolutions and attention. None if there are none."""
    with trials.at(amp) as precision, _Counter() as counter, precision.forward():
        for each in passes:
            trials.loss(each)
    return counter.low / counter.total if counter.total else None
