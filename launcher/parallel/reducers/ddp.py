"""Summing gradients with DistributedDataParallel, which all-reduces its buckets during the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from launcher.distributed.context import Context
from launcher.model.gradient_hooks import only_with_gradients
from launcher.parallel.norms import norms
from launcher.parallel.reducers.base import (
    Fp32Sums,
    Gradients,
    clear_gradients,
    graph_nodes,
    has_reentrant_checkpoint,
    scale_in_place,
)


class _DependOnParameters(torch.autograd.Function):
    """Returns the loss unchanged. It adds the parameters to the loss's graph, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.parameters = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], *[None] * ctx.parameters


class _ParameterHolder(torch.nn.Module):
    """The module that DDP wraps, so that the recipe's own model stays unwrapped.

    Only the last micro-batch's loss passes through it, so the earlier ones accumulate without an all-reduce. Its output
    depends on every parameter, so unused layers and idle ranks work without `find_unused_parameters`.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.held = torch.nn.ParameterList(parameters)
        self._parameters_in_order = tuple(parameters)

    def forward(self, loss: torch.Tensor, one_by_one: bool = False) -> torch.Tensor:
        if not one_by_one:
            return _DependOnParameters.apply(loss, *self._parameters_in_order)
        for parameter in self._parameters_in_order:
            loss = _DependOnParameters.apply(loss, parameter)
        return loss


class DdpReducer:
    """The reducer that overlaps the all-reduce with the last backward pass of a step.

    `order` has the parameters' indices in the order of the model. The buckets are sent from its end to its start.
    """

    name = "DDP"

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        order: Sequence[int],
        context: Context,
        bucket_mb: float,
        compression: str | None,
    ) -> None:
        self._parameters, self._context = parameters, context
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._used = [False] * len(parameters)
        self._in_bucket: dict[int, list[int]] = {}  # the parameters' indices, by the bucket's index
        self._buffers: list[torch.Tensor] = []  # of the buckets; the gradients are views of them
        self._own_norms: list[torch.Tensor] = []
        self._fp32 = Fp32Sums(parameters)
        self._zero_loss = torch.zeros((), device=context.device)
        self._compress = getattr(default_hooks, f"{compression}_compress_hook") if compression else None
        holder = _ParameterHolder([parameters[index] for index in order])
        with context.collective:
            self._ddp = DistributedDataParallel(
                holder, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
            )
            self._ddp.register_comm_hook(None, self._sum_bucket)
            # DDP regroups its buckets after its first backward pass, which changes the order of the sum. An empty
            # pass fixes the buckets now, last parameter first, so that a resumed run adds in the same order.
            with only_with_gradients(parameters):
                self._ddp(self._zero_loss, one_by_one=True).backward()
        self._in_bucket.clear()
        context.on_close.callback(self.close)
        self.begin()

    def _sum_bucket(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        number, buffer = bucket.index(), bucket.buffer()
        if number not in self._in_bucket:
            self._in_bucket[number] = [self._index[id(parameter)] for parameter in bucket.parameters()]
        for index in self._in_bucket[number]:
            self._used[index] = self._parameters[index].grad is not None
        # The norm shows on which rank an overflow began. It takes the place of the division by the number of ranks in
        # DDP's default hook, which a sum does not need.
        self._own_norms += norms([buffer])
        self._buffers.append(buffer)
        if bucket.is_last():
            # From here the rank only waits for the others. `backward` ends the context.
            self._context.collective.__enter__()
        if self._compress is not None:
            return self._compress(None, bucket).then(lambda done: done.value().mul_(self._context.size))
        return dist.all_reduce(buffer, async_op=True).get_future().then(lambda done: done.value()[0])

    def begin(self) -> None:
        self._fp32.sums.clear()
        self._buffers, self._own_norms = [], []
        clear_gradients(self._parameters)

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None and (not last or self._fp32.sums or has_reentrant_checkpoint(graph_nodes(loss))):
            loss.backward()
            loss = None
        self._fp32.add(last)
        if last:
            # DDP waits for every parameter, also for one that has been frozen since it was made.
            frozen = [parameter.requires_grad_(True) for parameter in self._parameters if not parameter.requires_grad]
            with only_with_gradients(self._parameters):
                self._ddp(self._zero_loss if loss is None else loss).backward()
            for parameter in frozen:
                parameter.requires_grad_(False)
            self._context.collective.__exit__()

    def reduce(self) -> tuple[Gradients, list[bool]]:
        self._gradients: Gradients = [parameter.grad for parameter in self._parameters]
        return self._gradients, self._used

    def scaled(self, factor: float) -> Gradients:
        scale_in_place([*self._buffers], factor)
        return self._gradients

    def own_norms(self) -> list[torch.Tensor]:
        return self._own_norms

    def bucket_indices(self) -> list[list[int]]:
        """The parameters in each of DDP's buckets, in the order of their memory. All ranks must call it."""
        self.backward(None, last=True)
        self.begin()
        return list(self._in_bucket.values())

    def close(self) -> None:
        """Frees DDP, which holds this object through its hook, in a cycle that Python cannot collect."""
        vars(self).pop("_ddp", None)
