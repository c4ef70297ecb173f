"""The exchange through DistributedDataParallel, whose buckets are summed while the backward pass goes on."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from launcher.distributed.context import Context
from launcher.parallel.layout import Span
from launcher.parallel.reducer import Gradients, broadcast_shares, norms, scale_in_place


class _Touch(torch.autograd.Function):
    """The identity on the loss, which puts every parameter into its graph without giving it a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.parameters = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], *[None] * ctx.parameters


class _Anchor(torch.nn.Module):
    """What DDP wraps in place of the model.

    The recipe so keeps its own model, and micro-batches that do not pass through here are not reduced. Since every
    parameter is touched, unused layers and idle ranks need neither a search nor a setting.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.held = torch.nn.ParameterList(parameters)
        self._parameters_in_order = tuple(parameters)

    def forward(self, loss: torch.Tensor, one_by_one: bool = False) -> torch.Tensor:
        if not one_by_one:
            return _Touch.apply(loss, *self._parameters_in_order)
        for parameter in self._parameters_in_order:
            loss = _Touch.apply(loss, parameter)
        return loss


class DdpReducer:
    name = "DDP"

    def __init__(
        self, parameters: Sequence[torch.Tensor], context: Context, bucket_mb: float, compression: str | None
    ) -> None:
        self._parameters, self._context = parameters, context
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._used = [False] * len(parameters)
        self._local_norms: dict[int, torch.Tensor] = {}
        self._nothing = torch.zeros((), device=context.device)
        self._compress = getattr(default_hooks, f"{compression}_compress_hook") if compression else None
        with context.collective:
            self._ddp = DistributedDataParallel(
                _Anchor(parameters), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
            )
            self._ddp.register_comm_hook(None, self._sum_bucket)
            # DDP regroups its buckets after its first backward pass, which changes the order of the sum. An empty
            # pass settles them now, last parameter first, so that a resumed run adds as the unbroken one did.
            self._ddp(self._nothing, one_by_one=True).backward()
        self.begin()

    def _sum_bucket(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        # The norms, kept to tell where an overflow began, take the place of the division that DDP's own hook makes.
        for parameter, norm in zip(bucket.parameters(), norms(bucket.gradients()), strict=True):
            index = self._index[id(parameter)]
            self._used[index], self._local_norms[index] = parameter.grad is not None, norm
        if bucket.is_last():
            self._context.collective.__enter__()
        if self._compress is not None:
            return self._compress(None, bucket).then(lambda done: done.value().mul_(self._context.size))
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    def begin(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None and (not last or _runs_inner_backward(loss)):
            loss.backward()
            loss = None
        if last:
            self._ddp(self._nothing if loss is None else loss).backward()
            self._context.collective.__exit__()

    def reduce(self) -> tuple[Gradients, list[bool]]:
        self._gradients: Gradients = [parameter.grad for parameter in self._parameters]
        return self._gradients, self._used

    def scaled(self, factor: float) -> Gradients:
        return scale_in_place(self._gradients, factor)

    def local_overflows(self) -> list[bool]:
        return [not self._local_norms[index].isfinite() for index in range(len(self._parameters))]

    def publish(self, weights: Sequence[torch.Tensor], shares: Sequence[Sequence[Span]]) -> None:
        broadcast_shares(weights, shares, self._context)


def _runs_inner_backward(loss: torch.Tensor) -> bool:
    """Whether the graph holds a reentrant checkpoint, under which DDP would see a parameter become ready twice."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in type(node).__name__:
                return True
            seen.add(node)
            pending += [edge for edge, _ in node.next_functions]
    return False
