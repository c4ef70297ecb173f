"""Summing gradients in our own buckets, which are all-reduced during the backward pass.

Unlike DDP, it sums 16-bit gradients in fp32, and it can finish a step whose backward pass ran out of memory. It also
lets a parameter change its dtype between steps, as those of O2 do for a hook, and it works with CUDA graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.parallel.norms import norms
from launcher.parallel.reducers.base import (
    Gradients,
    clear_gradients,
    dtype_of_sum,
    graph_nodes,
    has_reentrant_checkpoint,
    scale_in_place,
)
from launcher.parallel.reducers.sums import GradientSums
from launcher.parallel.slices import ALIGNMENT, FlatLayout

_FIRST_BUCKET_BYTES = 1 << 20  # A small one, as in DDP, so that the sending starts early.


@dataclass(frozen=True)
class BucketPlan:
    """The parameters' indices in each bucket. The plan decides the order of the sum, and so its bits."""

    groups: list[list[int]]
    like_ddp: bool = False  # DDP leaves no gaps between the gradients
    compression: torch.dtype | None = None


def plan_buckets(parameters: Sequence[torch.Tensor], order: Sequence[int], bucket_bytes: float) -> BucketPlan:
    """Buckets of one dtype each, from the end of the model to its start. `order` has the indices from its start."""
    full: list[list[int]] = []
    growing: dict[torch.dtype, tuple[list[int], int]] = {}
    for index in reversed(order):
        dtype = dtype_of_sum(parameters[index])
        indices, size = growing.pop(dtype, ([], 0))
        indices.append(index)
        size += parameters[index].nbytes
        if size >= (bucket_bytes if full else min(bucket_bytes, _FIRST_BUCKET_BYTES)):
            full.append(indices)
        else:
            growing[dtype] = indices, size
    return BucketPlan(full + [indices for indices, _ in growing.values()])


class BucketReducer:
    """`weights` give the gradients' shapes.

    All ranks send the buckets in the same order. While `must_wait()` is true, they do so after the backward pass.
    """

    sums_each_pass = False

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        plan: BucketPlan,
        context: Context,
        must_wait: Callable[[], bool],
    ) -> None:
        self.name = "DDP buckets" if plan.like_ddp else "buffers"  # as in `exchange=buffers`
        self._parameters, self._context, self._must_wait = parameters, context, must_wait
        self.sent_groups, self._compression = plan.groups, plan.compression
        self._buffers, views = list[torch.Tensor](), dict[int, torch.Tensor]()
        for group in plan.groups:
            layout = FlatLayout({index: weights[index] for index in group}, 1 if plan.like_ddp else ALIGNMENT)
            self._buffers.append(torch.zeros(layout.size, dtype=dtype_of_sum(weights[group[0]]), device=context.device))
            views |= layout.views(self._buffers[-1])
        self.sums = GradientSums(parameters, [views[index] for index in range(len(parameters))], self._buffers)
        self._side_stream: torch.Stream | None = None
        self.begin()

    def begin(self) -> None:
        self.restart()
        clear_gradients(self._parameters)

    def restart(self) -> None:
        self.sums.restart()
        self._sending: list[tuple[Any, torch.Tensor]] = []  # one all-reduce per bucket, and its tensor
        self._own_norms: list[torch.Tensor] = []

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            overlaps = last and not self._must_wait()
            with when_complete(loss, self._parameters, self.sent_groups if overlaps else (), self._take_and_send):
                loss.backward()
        for number in range(len(self._sending), len(self._buffers)):
            if last:
                self._take_and_send(number)
            else:
                self.sums.take(self.sent_groups[number])
        clear_gradients(self._parameters)
        if last:
            self._wait()

    def after_replay(self, last: bool, ready: Sequence[torch.Event]) -> None:
        if last:
            # The current stream has the whole pass queued, so a collective on it would start only after that.
            self._side_stream = self._side_stream or torch.Stream(self._context.device)
            with self._side_stream:
                for number, event in enumerate(ready):
                    event.wait()
                    self._send(number)
            self._wait()

    def _take_and_send(self, number: int) -> None:
        self.sums.take(self.sent_groups[number])
        self._send(number)

    def _send(self, number: int) -> None:
        self.sums.zero_missing(self.sent_groups[number])
        sent = self._buffers[number]
        self._own_norms += norms([sent])
        if self._compression:  # as DDP's hooks do
            sent = sent.to(self._compression).div_(self._context.size)
        self._sending.append((dist.all_reduce(sent, async_op=True), sent))

    def _wait(self) -> None:
        with self._context.collective:
            for work, _ in self._sending:
                work.wait()
        for buffer, (_, sent) in zip(self._buffers, self._sending, strict=True) if self._compression else ():
            buffer.copy_(sent).mul_(self._context.size)

    def reduce(self) -> tuple[Gradients, list[bool]]:
        return list(self.sums.tensors), self.sums.filled

    def scaled(self, factor: float) -> Gradients:
        scale_in_place([*self._buffers], factor)
        return list(self.sums.tensors)

    def own_norms(self) -> list[torch.Tensor]:
        return self._own_norms


@contextmanager
def when_complete(
    loss: torch.Tensor,
    parameters: Sequence[torch.Tensor],
    groups: Sequence[Sequence[int]],
    on_complete: Callable[[int], None],
) -> Iterator[None]:
    """Goes around the loss's backward pass. Calls `on_complete(number)` when a group's gradients are all in `.grad`.

    The calls come in the order of `groups`. The caller does the groups that are left at the end.
    """
    nodes = graph_nodes(loss) if groups else set()
    number_of = {id(parameters[index]): number for number, group in enumerate(groups) for index in group}
    missing, done = [0] * len(groups), 0

    def on_gradient(number: int, *_: object) -> None:
        nonlocal done
        missing[number] -= 1
        while done < len(groups) and not missing[done]:
            on_complete(done)
            done += 1

    with ExitStack() as hooks:
        for node in () if has_reentrant_checkpoint(nodes) else nodes:
            if type(node).__name__ == "AccumulateGrad" and (number := number_of.get(id(node.variable))) is not None:
                missing[number] += 1
                hooks.enter_context(node.register_hook(partial(on_gradient, number)))
        yield
