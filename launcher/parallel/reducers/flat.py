"""Summing gradients in flat tensors after the backward pass: in shared memory, in a fixed order, or both."""

from collections.abc import Sequence
from operator import or_

import torch
import torch.distributed as dist

from launcher.distributed.context import Context, all_gather_flat
from launcher.parallel.norms import norms
from launcher.parallel.reducers.base import Gradients, clear_gradients, dtype_of_sum
from launcher.parallel.reducers.sums import GradientSums
from launcher.parallel.slices import FlatLayout, Shard


class _FlatGradients:
    """The gradients of one dtype. `local` has this rank's gradients, and `total` their sum over the ranks.

    In shared memory, each rank sums one range, `shard_range`. `all_ranks` is then that range of every rank's `local`.
    An ordered sum outside shared memory also goes by ranges. Those are equal in size, and arrive in `received`.
    """

    def __init__(self, tensors: dict[int, torch.Tensor], shard: Shard, context: Context, ordered: bool) -> None:
        self.layout = FlatLayout(tensors)
        self.shard_range = self.layout.range_of(shard)
        size, dtype = self.layout.size, dtype_of_sum(next(iter(tensors.values())))
        group = context.shared_memory if context.device.type == "cpu" else None
        memory = group.allocate((context.size + 1) * size * dtype.itemsize) if group else None
        self.all_ranks: list[torch.Tensor] | None = None
        self.rows: list[torch.Tensor] = []  # in shared memory, every rank's `local`
        if memory is None:
            self.local = torch.zeros(size + -size % context.size, dtype=dtype, device=context.device)
            self.received = torch.empty_like(self.local) if ordered and context.size > 1 else self.local
            self.total = torch.zeros_like(self.local) if ordered else self.local
        else:
            *self.rows, self.total = torch.frombuffer(memory, dtype=dtype).view(context.size + 1, size)
            self.local, self.all_ranks = self.rows[context.rank], [row[self.shard_range] for row in self.rows]


class FlatReducer:
    """The reducer that sums in flat tensors, in fp32 or better. `weights` give their shapes and dtypes.

    If `ordered`, the micro-batches are added one by one in the order of the data: by micro-step, and then by rank.
    That order does not depend on the number of ranks, and so the bits of the sum do not either.
    """

    sent_groups: Sequence[Sequence[int]] = ()

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        shard: Shard,
        context: Context,
        ordered: bool,
        sharded: bool,
    ) -> None:
        self._parameters, self._context, self._ordered, self._sharded = parameters, context, ordered, sharded
        by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        for index, weight in enumerate(weights):
            by_dtype.setdefault(dtype_of_sum(weight), {})[index] = weight
        self._flats = [_FlatGradients(tensors, shard, context, ordered) for tensors in by_dtype.values()]
        local = {i: view for flat in self._flats for i, view in flat.layout.views(flat.local).items()}
        total = {i: view for flat in self._flats for i, view in flat.layout.views(flat.total).items()}
        self._local, self._total = [local[i] for i in range(len(weights))], [total[i] for i in range(len(weights))]
        self.in_shared_memory = all(flat.all_ranks is not None for flat in self._flats)
        self.name = "shared memory" if self.in_shared_memory else "buffers"  # as in `exchange=buffers`
        self.sums = GradientSums(parameters, self._local, [flat.local for flat in self._flats])  # since the last sum
        self.sums_each_pass = ordered
        self.restart()

    def begin(self) -> None:
        self.restart()
        clear_gradients(self._parameters)

    def restart(self) -> None:
        self.sums.restart()
        self._used, self._sums_in_step = [False] * len(self._parameters), 0
        self._own_norms: list[torch.Tensor] = []

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            loss.backward()
        self.sums.take(range(len(self._parameters)))
        clear_gradients(self._parameters)
        self.after_replay(last, ())

    def after_replay(self, last: bool, ready: Sequence[torch.Event]) -> None:
        if self._ordered or last:
            self._sum_over_ranks(last)

    def _sum_over_ranks(self, last: bool) -> None:
        self.sums.zero_missing(range(len(self._parameters)))
        self._used = list(map(or_, self._used, self.sums.filled))
        self.sums.restart()
        # If this rank's gradients are about to be overwritten, keep their norms to report where an overflow began.
        if self._context.size > 1 and not (last and self.in_shared_memory):
            self._own_norms += norms([flat.local for flat in self._flats])
        for flat in self._flats:
            if flat.all_ranks is not None:
                self._context.shared_memory_barrier()
                self._add_rows(flat.total[flat.shard_range], flat.all_ranks)
                if not last:
                    self._context.shared_memory_barrier()
            elif self._ordered:
                self._add_in_order(flat, last)
            elif self._context.size > 1:
                with self._context.collective:
                    dist.all_reduce(flat.local)
        self._sums_in_step += 1

    def _add_in_order(self, flat: _FlatGradients, last: bool) -> None:
        """Each rank adds one range of all ranks' gradients, so its memory does not grow with their number."""
        context = self._context
        if context.size > 1:
            with context.collective:
                dist.all_to_all_single(flat.received, flat.local)
        own = flat.total.view(context.size, -1)[context.rank]
        self._add_rows(own, list(flat.received.view(context.size, -1)))
        if last and context.size > 1:
            with context.collective:
                all_gather_flat(flat.total, own)

    def _add_rows(self, total: torch.Tensor, rows: list[torch.Tensor]) -> None:
        if not self._ordered:
            torch.add(rows[0], rows[1], out=total)
            rows = rows[2:]
        elif self._sums_in_step == 0:
            # An idle rank adds +0, which would turn a sum of -0 into +0. Starting from +0 always gives that result.
            torch.add(rows[0], 0.0, out=total)
            rows = rows[1:]
        for row in rows:
            total.add_(row)

    def reduce(self) -> tuple[Gradients, list[bool]]:
        if self._ordered and self.in_shared_memory:
            self._context.shared_memory_barrier()
        return list(self._total), self._used

    def scaled(self, factor: float) -> Gradients:
        # The step's agreement was a barrier, so `total` is complete, and no other rank still reads `local`.
        for flat in self._flats:
            part = flat.shard_range if self._sharded and self.in_shared_memory else slice(None)
            if factor != 1.0 or flat.total is not flat.local:
                torch.mul(flat.total[part], factor, out=flat.local[part])
        return list(self._local)

    def joined(self, shards: Sequence[Shard]) -> Gradients:
        """In shared memory: a copy of all ranks' shards of `scaled`. No rank may have begun its next step."""
        views: dict[int, torch.Tensor] = {}
        for flat in self._flats:
            whole = torch.empty_like(flat.local)
            for row, part in zip(flat.rows, map(flat.layout.range_of, shards), strict=True):
                whole[part] = row[part]
            views |= flat.layout.views(whole)
        return [views[index] for index in range(len(views))]

    def own_norms(self) -> list[torch.Tensor]:
        return self._own_norms + (norms([flat.local for flat in self._flats]) if self.in_shared_memory else [])

    def gather_weights(self, weights: Sequence[torch.Tensor], shards: Sequence[Shard]) -> None:
        """After a sharded update in shared memory, gives every rank the other ranks' shards of the weights."""
        # The summed gradients are no longer needed, so their memory carries the weights.
        for part in shards[self._context.rank]:
            part.of(self._total[part.index]).copy_(part.of(weights[part.index]))
        self._context.shared_memory_barrier()
        for weight, view in zip(weights, self._total, strict=True):
            weight.copy_(view)
