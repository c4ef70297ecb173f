"""Summing the gradients of a sharded model. FSDP2 reduce-scatters those of each block in every backward pass."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from launcher.distributed.context import Context
from launcher.parallel.fsdp.model import ShardedModel
from launcher.parallel.norms import Norms, norms_by_parameter
from launcher.parallel.reducers.base import Gradients, scale_in_place
from launcher.parallel.reducers.flat import FlatReducer
from launcher.parallel.slices import split_into_shards
from launcher.torch_private import finish_fsdp_backward


class ShardedReducer:
    """The reducer for a sharded model. Its gradients are plain tensors: this rank's part, or a whole one.

    A flat reducer sums the gradients of the parameters that stay whole.
    """

    name = "FSDP2"

    def __init__(self, parameters: Sequence[torch.Tensor], model: ShardedModel, context: Context) -> None:
        self._parameters, self._model, self._context = parameters, model, context
        self._sharded = {i: parameter for i, parameter in enumerate(parameters) if isinstance(parameter, DTensor)}
        self._whole = [index for index in range(len(parameters)) if index not in self._sharded]
        whole = [parameters[index] for index in self._whole]
        self._flat_shard = split_into_shards([parameter.numel() for parameter in whole], context.size)[context.rank]
        self._flat = FlatReducer(whole, whole, self._flat_shard, context, False, False) if whole else None
        self._has_replicas = model.shards < context.size
        self._used: set[int] = set()
        self._gradients: Gradients = []

    def begin(self) -> None:
        self.free_gradients()
        self._used.clear()
        self._model.on_gradient = lambda parameter, _: self._used.add(id(parameter))
        self._model.requests.local_sums.clear()
        self._model.requests.purpose = id(self)
        # The links between nodes are slower, so the replicas sum only once, after the last micro-batch.
        if self._has_replicas:
            self._sum_replicas(False)
        if self._flat:
            self._flat.begin()

    def _sum_replicas(self, now: bool) -> None:
        self._model.root.set_requires_all_reduce(now)
        self._model.requests.sums_replicas = now

    def free_gradients(self) -> None:
        self._gradients = []
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        model, requests = self._model, self._model.requests
        if last and self._has_replicas:
            self._sum_replicas(True)
        before = requests.reductions
        if loss is not None:
            loss.backward()
        requests.serve()
        if last and self._has_replicas and requests.reductions == before:
            finish_fsdp_backward(model.root)  # No rank had a backward pass, so all reduce zeros.
        model.end_pass()
        if self._flat:
            self._flat.backward(None, last)

    def reduce(self) -> tuple[Gradients, list[bool]]:
        gradients: Gradients = [None] * len(self._parameters)
        used = [id(parameter) in self._used for parameter in self._parameters]
        with torch.no_grad():
            for index, parameter in self._sharded.items():
                gradients[index] = parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else None
        if self._flat:
            for index, gradient, is_used in zip(self._whole, *self._flat.reduce(), strict=True):
                gradients[index], used[index] = gradient, is_used
        self._gradients = gradients
        return gradients, used

    def local_norms(self) -> Norms:
        """This rank's part of the gradient's norm. Of the replicas, only the first counts."""
        gradients, slices = self._gradients, {self._whole[part.index]: part for part in self._flat_shard}
        parts = {index: part.of(g) for index, part in slices.items() if (g := gradients[index]) is not None}
        if self._context.rank < self._model.shards:
            parts |= {index: g for index in self._sharded if (g := gradients[index]) is not None and g.numel()}
        return norms_by_parameter(parts, self._context.device)

    def scaled(self, factor: float) -> Gradients:
        scale_in_place([self._gradients[index] for index in self._sharded], factor)
        gradients = list(self._gradients)
        for index, gradient in zip(self._whole, self._flat.scaled(factor) if self._flat else (), strict=True):
            gradients[index] = gradient
        return gradients

    def own_norms(self) -> list[torch.Tensor]:
        return [*self._model.requests.local_sums, *(self._flat.own_norms() if self._flat else ())]
