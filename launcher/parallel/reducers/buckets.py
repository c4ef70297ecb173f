"""Summing gradients in our own buckets, which are all-reduced during the backward pass.

Unlike DDP, it sums 16-bit gradients in fp32, and it can finish a step whose backward pass ran out of memory. It also
lets a parameter change its dtype between steps, as those of O2 do for a hook.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.parallel.norms import norms
from launcher.parallel.places import Copies
from launcher.parallel.reducers.base import (
    Gradients,
    dtype_of_sum,
    graph_nodes,
    has_reentrant_checkpoint,
    scale_in_place,
)
from launcher.parallel.slices import FlatLayout

_FIRST_BUCKET_BYTES = 1 << 20  # A small one, as in DDP, so that the sending starts early.


class _Bucket:
    """Some parameters' gradients, by their index, as views of one buffer."""

    def __init__(self, weights: dict[int, torch.Tensor], device: torch.device) -> None:
        layout = FlatLayout(weights)
        self.buffer = torch.zeros(layout.size, dtype=dtype_of_sum(next(iter(weights.values()))), device=device)
        self.gradients = layout.views(self.buffer)
        self.missing = 0  # how many gradients the running backward pass has yet to give


def _group(parameters: Sequence[torch.Tensor], order: Sequence[int], bucket_bytes: float) -> list[list[int]]:
    """The indices of each bucket, from the end of the model to its start. A bucket has one dtype."""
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
    return full + [indices for indices, _ in growing.values()]


class BucketReducer:
    """`weights` give the gradients' shapes. `order` has the parameters' indices in the order of the model.

    All ranks send the buckets in the same order. While `must_wait()` is true, they do so after the backward pass.
    """

    name = "buffers"  # as in `exchange=buffers`

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        order: Sequence[int],
        context: Context,
        bucket_mb: float,
        must_wait: Callable[[], bool],
    ) -> None:
        self._parameters, self._context, self._must_wait = parameters, context, must_wait
        groups = _group(parameters, order, bucket_mb * 2**20)
        self._buckets = [_Bucket({index: weights[index] for index in group}, context.device) for group in groups]
        self._bucket_of = {id(parameters[index]): bucket for bucket in self._buckets for index in bucket.gradients}
        by_index = {index: view for bucket in self._buckets for index, view in bucket.gradients.items()}
        self._gradients: Gradients = [by_index[index] for index in range(len(parameters))]
        self.begin()

    def begin(self) -> None:
        self._used = [False] * len(self._parameters)
        self._sending: list[Any] = []  # one all-reduce per bucket
        self._own_norms: list[torch.Tensor] = []
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            with ExitStack() as hooks:
                if last and not self._must_wait():
                    self._send_when_complete(loss, hooks)
                loss.backward()
        for bucket in self._buckets[len(self._sending) :]:
            (self._send if last else self._take_gradients)(bucket)
        for parameter in self._parameters:
            parameter.grad = None
        if last:
            with self._context.collective:
                for work in self._sending:
                    work.wait()

    def _send_when_complete(self, loss: torch.Tensor, hooks: ExitStack) -> None:
        nodes = graph_nodes(loss)
        if has_reentrant_checkpoint(nodes):
            return
        for bucket in self._buckets:
            bucket.missing = 0
        for node in nodes:
            if type(node).__name__ == "AccumulateGrad" and id(node.variable) in self._bucket_of:
                bucket = self._bucket_of[id(node.variable)]
                bucket.missing += 1
                hooks.enter_context(node.register_hook(partial(self._on_gradient, bucket)))

    def _on_gradient(self, bucket: _Bucket, *_: object) -> None:
        bucket.missing -= 1
        while len(self._sending) < len(self._buckets) and not self._buckets[len(self._sending)].missing:
            self._send(self._buckets[len(self._sending)])

    def _take_gradients(self, bucket: _Bucket) -> None:
        first = Copies()
        for index, total in bucket.gradients.items():
            gradient = self._parameters[index].grad
            if gradient is not None and self._used[index]:
                total.add_(gradient)
            elif gradient is not None:
                first.add(total, gradient.to_dense() if gradient.is_sparse else gradient)
                self._used[index] = True
        first.run()

    def _send(self, bucket: _Bucket) -> None:
        self._take_gradients(bucket)
        for index, total in bucket.gradients.items():
            if not self._used[index]:
                total.zero_()
        self._own_norms += norms([bucket.buffer])
        self._sending.append(dist.all_reduce(bucket.buffer, async_op=True))

    def reduce(self) -> tuple[Gradients, list[bool]]:
        return list(self._gradients), self._used

    def scaled(self, factor: float) -> Gradients:
        scale_in_place([bucket.buffer for bucket in self._buckets], factor)
        return list(self._gradients)

    def own_norms(self) -> list[torch.Tensor]:
        return self._own_norms
