"""Running statistics, such as BatchNorm's, that do not depend on the number of ranks.

Each micro-batch starts from the values that the step started with, and the step adds a weighted sum of their changes.
The weights give what one process has after all micro-batches in the order of the data: each later call of a module
keeps `1 - momentum` of an earlier change. The vectors of spectral norm do not depend on the data. They get the last
change, so they move as they do in a batch that is not cut.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from operator import attrgetter, getitem, is_
from typing import Any

import torch

from launcher.distributed.context import Context, all_gather_flat
from launcher.model.places import Copies, Place
from launcher.torch_private import BatchNorm, InstanceNorm, buffer_slots

_COUNTER = "num_batches_tracked"
_OF_NORMS = frozenset({"running_mean", "running_var", _COUNTER})
SPECTRAL = frozenset({"_u", "_v", "weight_u", "weight_v"})
NAMES = _OF_NORMS | SPECTRAL


def has_known_rule(place: Place) -> bool:
    """Another module with a `running_mean` may update it in any way, and may read it in training."""
    return place.name in SPECTRAL or (place.name in _OF_NORMS and isinstance(place.module, BatchNorm | InstanceNorm))


def _count_call(module: Any, *_: Any) -> None:
    if module.training:
        module.num_batches_tracked.add_(1)


class RunningStats:
    """Holds the buffers of `places` as one vector in fp64. Its last element is always 0.

    If `ordered`, the bits are the same on any number of ranks. With `takes_mean`, each micro-batch's change has the
    same weight, as in stored runs that began so.
    """

    def __init__(self, places: Sequence[Place], context: Context, ordered: bool, takes_mean: bool = False) -> None:
        self._places, self._context, self._ordered, self._takes_mean = places, context, ordered, takes_mean
        self._slots: list[Any] = [buffer_slots(place.module) for place in places]
        self._names = [place.name for place in places]
        self._norms = [place.module for place in places if place.name == "running_mean" and not takes_mean]
        self._join([place.get() for place in places])
        self._rows: list[torch.Tensor] = []  # the values after each micro-step
        self._of_whole_step: torch.Tensor | None = None
        self.hooks = ExitStack()
        for module in self._norms:
            if isinstance(module, InstanceNorm):  # It has a counter, and does not use it.
                self.hooks.enter_context(module.register_forward_hook(_count_call))

    def _join(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._addresses = tensors, list(map(torch.Tensor.data_ptr, tensors))
        # Through `.data`, a write does not make autograd refuse a backward pass that is still to come.
        real = [torch.view_as_real(each.data) if each.is_complex() else each.data for each in tensors]
        self._sizes = [*map(torch.numel, real), 1]
        self._start, self._now = torch.zeros(2, sum(self._sizes), dtype=torch.float64, device=self._context.device)
        self._to_start, self._to_now = Copies(), Copies()
        for copies, vector in ((self._to_start, self._start), (self._to_now, self._now)):
            for part, tensor in zip(vector.split(self._sizes), real, strict=False):
                copies.add(part.view(tensor.shape), tensor)
        self._momenta: list[Any] | None = None

    def _follow_buffers(self) -> None:
        """Other code may have replaced a buffer, and not changed it in place."""
        now, before, start = list(map(getitem, self._slots, self._names)), self._tensors, self._start
        if not all(map(is_, now, before)) or self._addresses != list(map(torch.Tensor.data_ptr, now)):
            for slots, name, old, new in zip(self._slots, self._names, before, now, strict=True):
                slots[name] = old if new is old else new.detach().to(old.dtype, copy=True)
            self._join(list(map(getitem, self._slots, self._names)))
            if start.shape == self._start.shape:
                self._start.copy_(start)

    def begin(self) -> None:
        self._follow_buffers()
        self._to_start.run()
        self._rows, self._of_whole_step = [], None

    def after_micro_step(self, ran: bool) -> None:
        self._rows.append(self.undo())
        if self._takes_mean:
            self._rows[-1][-1:].fill_(ran)

    def after_whole_step_pass(self) -> None:
        """That pass is the same on all ranks, and counts once."""
        self._of_whole_step = self.undo()

    def undo(self) -> torch.Tensor:
        """Goes back to the step's start. Returns the values from before."""
        self._follow_buffers()
        self._to_now.run()
        self._to_start.run(backwards=True)
        return self._now.clone()

    def commit(self) -> None:
        self._follow_buffers()
        context, start = self._context, self._start
        rows = torch.stack(self._rows) if len(self._rows) > 1 else self._rows[0][None]
        if context.size > 1:
            own, rows = rows, rows.new_empty(context.size, *rows.shape)
            with context.collective:
                all_gather_flat(rows.view(-1), own.view(-1))
            rows = rows.transpose(0, 1).flatten(0, 1)  # The data go by micro-step, and then by rank.
        if self._of_whole_step is not None:
            rows = torch.cat([rows, self._of_whole_step[None]])
        changes = (rows - start).masked_fill_(rows == start, 0.0)  # inf minus inf would be NaN.
        torch.add(start, self._mean(changes) if self._takes_mean else self._in_turn(changes), out=self._now)
        self._to_now.run(backwards=True)

    def _in_turn(self, changes: torch.Tensor) -> torch.Tensor:
        self._describe_elements()
        # A module that has changed an element and has not counted, such as spectral norm, was called once.
        calls = torch.maximum(changes[:, self._counter].long(), changes != 0)
        so_far = calls.cumsum(0)
        later = so_far[-1] - so_far
        if None in (self._momenta or ()):  # The mean of all calls, which has `before` of them at the start.
            before = self._start[self._counter]
            shares = (before + calls) / (before + so_far[-1]).clamp_(min=1)
            changes = torch.where(self._is_cumulative, changes * shares, changes)
        if self._ordered:  # How a kernel rounds may depend on the number of rows, and idle ranks add rows.
            total = torch.zeros_like(self._start)
            for change, exponent in zip(changes, later, strict=True):
                total.addcmul_(change, self._kept**exponent)
        else:
            total = (changes * self._kept**later).sum(0)
        return total.masked_fill_(self._is_unused, 0.0)

    def _describe_elements(self) -> None:
        """For each element: what a later call keeps of its change, and where its module's counter is."""
        if self._momenta == (momenta := list(map(attrgetter("momentum"), self._norms))):
            return
        self._momenta, offsets = momenta, [0, *accumulate(self._sizes)]
        counters = {id(p.module): at for p, at in zip(self._places, offsets, strict=False) if p.name == _COUNTER}

        def describe(module: Any, name: str) -> tuple[float, int, bool, bool]:
            if name in SPECTRAL:
                return 0.0, -1, False, False
            if name == _COUNTER:
                return 1.0, -1, False, isinstance(module, InstanceNorm)
            return 1.0 - (module.momentum or 0.0), counters.get(id(module), -1), module.momentum is None, False

        table = [*(describe(place.module, place.name) for place in self._places), (1.0, -1, False, False)]
        columns = torch.tensor(table, dtype=torch.float64).repeat_interleave(torch.tensor(self._sizes), 0).T
        self._kept, counter, is_cumulative, is_unused = columns.contiguous().to(self._context.device, non_blocking=True)
        self._counter, self._is_cumulative, self._is_unused = counter.long(), is_cumulative.bool(), is_unused.bool()

    def _mean(self, changes: torch.Tensor) -> torch.Tensor:
        total, count = torch.zeros_like(self._start), len(changes) - (self._of_whole_step is not None)
        for change in changes[:count]:
            total += change
        total = total / total[-1] + changes[count:].sum(0)
        total[-1:].zero_()
        for part, tensor in zip(total.split(self._sizes), self._tensors, strict=False):
            if not (tensor.is_floating_point() or tensor.is_complex()):
                part.round_()
        return total
