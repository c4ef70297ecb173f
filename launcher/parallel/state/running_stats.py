"""Running statistics, such as BatchNorm's, that do not depend on the number of ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.parallel.places import Place

# The buffers of batch and instance normalisation, and the vectors of spectral normalisation.
NAMES = frozenset({"running_mean", "running_var", "num_batches_tracked", "_u", "_v", "weight_u", "weight_v"})


class AveragedStats:
    """Each micro-batch starts from the values that the step started with. The step adds the mean of their changes.

    That mean is summed in the order of the data, so its bits are the same on any number of ranks.
    """

    def __init__(self, places: Sequence[Place], context: Context) -> None:
        self._places, self._context = places, context
        self._start: list[torch.Tensor] = []
        self._changes: list[torch.Tensor] = []
        self._of_whole_step: torch.Tensor | None = None

    def begin(self, start: list[torch.Tensor]) -> None:
        self._start, self._changes, self._of_whole_step = start, [], None

    def after_micro_step(self, ran: bool) -> None:
        change = self.undo()
        self._changes.append(torch.cat([change, change.new_tensor([ran])]))

    def after_whole_step_pass(self) -> None:
        """That pass is the same on all ranks and runs once, so its change counts in full."""
        self._of_whole_step = self.undo()

    def undo(self) -> torch.Tensor:
        """Goes back to the step's start, and returns the change since then."""
        now, start = _flatten([place.get() for place in self._places]), _flatten(self._start)
        for place, value in zip(self._places, self._start, strict=True):
            place.put(value)
        return torch.where(now == start, 0.0, now - start)  # inf minus inf would be NaN.

    def commit(self) -> None:
        rows = [torch.stack(self._changes)]
        if self._context.size > 1:
            mine, rows = rows[0], [torch.empty_like(rows[0]) for _ in range(self._context.size)]
            with self._context.collective:
                dist.all_gather(rows, mine)
        total = torch.zeros_like(self._changes[0])
        for change in torch.stack(rows, dim=1).flatten(0, 1):
            total += change
        total = total[:-1] / total[-1]
        if self._of_whole_step is not None:
            total += self._of_whole_step
        means = total.split([_flatten([start]).numel() for start in self._start])
        for place, start, mean in zip(self._places, self._start, means, strict=True):
            change = torch.view_as_complex(mean.view(-1, 2).clone()) if start.is_complex() else mean
            change = change if start.is_floating_point() or start.is_complex() else change.round().long()
            place.put((start + change.view(start.shape)).to(start.dtype))


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in real])
