"""Summing the gradients over the ranks: the interface, and the reducer for a single rank."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.parallel.slices import Shard
from launcher.torch_private import foreach_mul_, foreach_norm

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

    def local_overflows(self) -> list[bool]:
        """Which of this rank's own gradients were not finite before the sum."""

    def gather_weights(self, weights: Sequence[torch.Tensor], shards: Sequence[Shard]) -> None:
        """After a sharded update, gives every rank the other ranks' shards of the weights."""


def norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's norm, in fp32 or better. It is finite only if the tensor is."""
    if not tensors:
        return []
    if all(tensor.element_size() > 2 for tensor in tensors):
        return list(foreach_norm(list(tensors)))
    return [torch.linalg.vector_norm(t, dtype=torch.float32 if t.element_size() <= 2 else None) for t in tensors]


def scale_in_place(gradients: Gradients, factor: float) -> Gradients:
    present = [gradient for gradient in gradients if gradient is not None]
    if factor != 1.0 and present:
        foreach_mul_(present, factor)
    return gradients


def broadcast_shards(weights: Sequence[torch.Tensor], shards: Sequence[Shard], context: Context) -> None:
    parts = [(rank, part) for rank, shard in enumerate(shards) for part in shard]
    with context.collective:
        for work in [dist.broadcast(part.of(weights[part.index]), rank, async_op=True) for rank, part in parts]:
            work.wait()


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
        for parameter in self._parameters:
            parameter.grad = None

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

    def local_overflows(self) -> list[bool]:
        return [gradient is not None and not norms([gradient])[0].isfinite() for gradient in self._gradients]

    def gather_weights(self, weights: Sequence[torch.Tensor], shards: Sequence[Shard]) -> None:
        """A single rank already has all the weights."""
