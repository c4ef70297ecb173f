"""Running statistics, such as BatchNorm's, that do not depend on the number of ranks."""

from collections.abc import Sequence
from operator import getitem, is_
from typing import Any

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.model.places import Copies, Place
from launcher.torch_private import buffer_slots

# The buffers of batch and instance normalisation, and the vectors of spectral normalisation.
NAMES = frozenset({"running_mean", "running_var", "num_batches_tracked", "_u", "_v", "weight_u", "weight_v"})


class _Joined:
    """Reads and writes many tensors as one vector in fp64, with a few launches for each dtype."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors, self._copies = tensors, Copies()
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for tensor in tensors:
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            by_dtype.setdefault(real.dtype, []).append(real.detach())
        self._blocks = [alike[0].new_empty(sum(map(torch.numel, alike))) for alike in by_dtype.values()]
        for block, alike in zip(self._blocks, by_dtype.values(), strict=True):
            for part, tensor in zip(block.split([*map(torch.numel, alike)]), alike, strict=True):
                self._copies.add(part.view(tensor.shape), tensor)

    def read(self) -> torch.Tensor:
        self._copies.run()
        return torch.cat([block.double() for block in self._blocks])

    def write(self, start: torch.Tensor, change: torch.Tensor | None = None) -> None:
        sizes = [len(block) for block in self._blocks]
        changes = [None] * len(sizes) if change is None else change.split(sizes)
        for block, values, added in zip(self._blocks, start.split(sizes), changes, strict=True):
            block.copy_(values if added is None else values + (added if block.is_floating_point() else added.round()))
        self._copies.run(backwards=True)


class AveragedStats:
    """Each micro-batch starts from the values that the step started with. The step adds the mean of their changes.

    That mean is summed in the order of the data, so its bits are the same on any number of ranks.
    """

    def __init__(self, places: Sequence[Place], context: Context) -> None:
        self._slots: list[Any] = [buffer_slots(place.module) for place in places]
        self._names, self._context = [place.name for place in places], context
        self._join([place.get() for place in places])
        self._changes: list[torch.Tensor] = []
        self._of_whole_step: torch.Tensor | None = None

    def _join(self, tensors: list[torch.Tensor]) -> None:
        self._joined, self._addresses = _Joined(tensors), list(map(torch.Tensor.data_ptr, tensors))

    def begin(self) -> None:
        self._start, self._changes, self._of_whole_step = self._follow_buffers().read(), [], None

    def after_micro_step(self, ran: bool) -> None:
        change = self.undo()
        self._changes.append(torch.cat([change, change.new_full((1,), ran)]))

    def after_whole_step_pass(self) -> None:
        """That pass is the same on all ranks and runs once, so its change counts in full."""
        self._of_whole_step = self.undo()

    def undo(self) -> torch.Tensor:
        """Goes back to the step's start, and returns the change since then."""
        joined = self._follow_buffers()
        now = joined.read()
        joined.write(self._start)
        return torch.where(now == self._start, 0.0, now - self._start)  # inf minus inf would be NaN.

    def _follow_buffers(self) -> _Joined:
        """Other code may have replaced a buffer, and not changed it in place."""
        now, before = list(map(getitem, self._slots, self._names)), self._joined.tensors
        if not all(map(is_, now, before)) or self._addresses != list(map(torch.Tensor.data_ptr, now)):
            for slots, name, old, new in zip(self._slots, self._names, before, now, strict=True):
                slots[name] = old if new is old else new.detach().to(old.dtype, copy=True)
            self._join(list(map(getitem, self._slots, self._names)))
        return self._joined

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
        self._follow_buffers().write(self._start, total)
