"""Summing the gradients over the ranks: the interface, and the reducer for a single rank."""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import is_not
from typing import Any, Protocol

import torch

from launcher.torch_private import foreach_mul_

Gradients = list[torch.Tensor | None]


class GradientReducer(Protocol):
    """Runs the backward passes of one optimizer, and sums their gradients over the micro-batches and the ranks.

    A step calls `begin`, then `backward` once per micro-step, then `reduce`. If it applies the sum, it calls `scaled`.
    """

    name: str  # for the run's records

    def begin(self) -> None:
        """Clears the gradients."""

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        """Adds a micro-batch's gradient. An idle rank passes None, so that all ranks run the same collectives.

        So does a rank that has already run the backward pass itself.
        """

    def reduce(self) -> tuple[Gradients, list[bool]]:
        """The sum, which is valid at least in this rank's shard, and which parameters this rank gave a gradient."""

    def scaled(self, factor: float) -> Gradients:
        """The sum times `factor`, valid wherever this rank's optimizer needs it."""

    def own_norms(self) -> list[torch.Tensor]:
        """Scalars that are all finite if this rank's own gradients were finite before the sum. One rank needs none."""


def dtype_of_sum(weight: torch.Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def clear_gradients(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def scale_in_place(gradients: Gradients, factor: float) -> Gradients:
    present: Any = list(filter(partial(is_not, None), gradients))
    if factor != 1.0 and present:
        foreach_mul_(present, factor)
    return gradients


def graph_nodes(loss: torch.Tensor) -> set[Any]:
    """The autograd nodes that the loss's backward pass runs."""
    pending, seen = [loss.grad_fn], {None, loss.grad_fn}
    for node in pending:
        for edge, _ in node.next_functions if node else ():
            if edge not in seen:
                seen.add(edge)
                pending.append(edge)
    return seen - {None}


def has_reentrant_checkpoint(nodes: Iterable[Any]) -> bool:
    """Such a checkpoint runs a backward pass of its own, so a gradient may grow after it seems complete."""
    return any("Checkpoint" in kind.__name__ for kind in set(map(type, nodes)))


class Fp32Sums:
    """Adds the micro-batches' 16-bit gradients in fp32. In bf16, 256 + 1 is 256, so a long sum would stop growing."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.element_size() <= 2]
        self.sums: dict[int, torch.Tensor] = {}

    def add(self, last: bool) -> None:
        """Moves each `.grad` into its sum. After the last micro-batch, `.grad` gets the sum, rounded once."""
        if last and not self.sums:
            return
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                gradient, parameter.grad = parameter.grad.to_dense(), None
                self.sums[index] = self.sums[index].add_(gradient) if index in self.sums else gradient.float()
            if last and index in self.sums:
                parameter.grad = self.sums.pop(index).to(parameter.dtype)


class LocalReducer:
    """The reducer for a single rank. The gradients stay in `.grad`, where autograd puts them."""

    name = "none"

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._gradients: Gradients = []
        self._fp32 = Fp32Sums(parameters)

    def begin(self) -> None:
        self._fp32.sums.clear()
        self._gradients = []
        clear_gradients(self._parameters)

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            loss.backward()
        self._fp32.add(last)

    def reduce(self) -> tuple[Gradients, list[bool]]:
        grads = (parameter.grad for parameter in self._parameters)
        self._gradients = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]
        return self._gradients, [gradient is not None for gradient in self._gradients]

    def scaled(self, factor: float) -> Gradients:
        return scale_in_place(self._gradients, factor)

    def own_norms(self) -> list[torch.Tensor]:
        return []
