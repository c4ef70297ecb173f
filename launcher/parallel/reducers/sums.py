"""This rank's gradients, added up over the micro-batches in memory that never moves."""

from collections.abc import Iterable, Sequence
from itertools import compress
from operator import not_, or_
from typing import Protocol, runtime_checkable

import torch

from launcher.model.places import Copies
from launcher.parallel.reducers.base import GradientReducer, Gradients, clear_gradients, scale_in_place
from launcher.torch_private import foreach_add_


class GradientSums:
    """`tensors` has the sum of each parameter. They are views of `memory`. `filled` says which have a gradient."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], memory: Sequence[torch.Tensor]
    ) -> None:
        self.parameters, self.tensors, self._memory = parameters, tensors, memory
        self.restart()

    def restart(self) -> None:
        self.filled, self._can_add_to_all = [False] * len(self.tensors), False

    def take(self, indices: Iterable[int], filled: list[bool] | None = None) -> None:
        """Adds these parameters' `.grad` to their sums, or copies it there if they are not `filled`."""
        filled = self.filled if filled is None else filled
        first, sums, gradients = Copies(), [], []
        for index in indices:
            if (gradient := self.parameters[index].grad) is None:
                continue
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            if filled[index]:
                sums.append(self.tensors[index])
                gradients.append(gradient)
            else:
                first.add(self.tensors[index], gradient)
                filled[index] = True
        first.run()
        if sums:
            foreach_add_(sums, gradients)

    def zero_missing(self, indices: Iterable[int]) -> None:
        for index in () if all(self.filled) else indices:
            if not self.filled[index]:
                self.tensors[index].zero_()

    def prepare_for_adding(self) -> None:
        """Sets the empty sums to -0, the only number to which adding a gradient gives the gradient's own bits."""
        if not self._can_add_to_all:
            for tensor in compress(self.tensors, map(not_, self.filled)) if any(self.filled) else self._memory:
                (torch.view_as_real(tensor) if tensor.is_complex() else tensor).fill_(-0.0)
        self._can_add_to_all = True

    def mark_filled(self, used: Sequence[bool]) -> None:
        self.filled = list(map(or_, self.filled, used))


@runtime_checkable
class ReplayableReducer(GradientReducer, Protocol):
    """A reducer whose sums a replayed CUDA graph can fill itself, without `.grad`."""

    sums: GradientSums
    sent_groups: Sequence[Sequence[int]]  # the parameters that can be sent during the backward pass, in that order
    sums_each_pass: bool  # whether `sums` starts again after each micro-step

    def restart(self) -> None:
        """`begin` that leaves `.grad` alone."""

    def after_replay(self, last: bool, ready: Sequence[torch.Event]) -> None:
        """Takes the place of `backward`. `ready` has an event for each of `sent_groups`, done when its sums are."""


class OneRankReducer(ReplayableReducer):
    """The replayable reducer of a single rank. It gives the bits of `LocalReducer`."""

    name, sums_each_pass = "none", False
    sent_groups: Sequence[Sequence[int]] = ()

    def __init__(self, sums: GradientSums) -> None:
        self.sums = sums
        self._used: list[bool] = []

    def begin(self) -> None:
        self.restart()
        clear_gradients(self.sums.parameters)

    def restart(self) -> None:
        self.sums.restart()

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            loss.backward()
        self.sums.take(range(len(self.sums.tensors)))
        clear_gradients(self.sums.parameters)

    def after_replay(self, last: bool, ready: Sequence[torch.Event]) -> None:
        pass

    def reduce(self) -> tuple[Gradients, list[bool]]:
        if self._used != self.sums.filled:
            self._used = list(self.sums.filled)
            self._gradients = [each if used else None for each, used in zip(self.sums.tensors, self._used, strict=True)]
        return self._gradients, self._used

    def scaled(self, factor: float) -> Gradients:
        return scale_in_place(self._gradients, factor)

    def own_norms(self) -> list[torch.Tensor]:
        return []
