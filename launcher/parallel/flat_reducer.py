"""The exchange through flat buffers of the step's own: in shared memory on one CPU host, else by collectives."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.parallel.layout import FlatLayout, Span
from launcher.parallel.reducer import Gradients, broadcast_shares, norms


class _Flat:
    """The buffers of one dtype. `mine` has this rank's gradients, and `total` their sum over the ranks."""

    def __init__(
        self, tensors: dict[int, torch.Tensor], share: Sequence[Span], context: Context, ordered: bool
    ) -> None:
        self.layout = FlatLayout(tensors)
        self.stretch = self.layout.stretch(share)
        size, dtype = self.layout.size, next(iter(tensors.values())).dtype
        host = context.shared_memory if context.device.type == "cpu" else None
        memory = host.allocate((context.size + 1) * size * dtype.itemsize) if host else None
        self.rows: list[torch.Tensor] | None = None
        if memory is None:
            self.mine = torch.zeros(size, dtype=dtype, device=context.device)
            self.total = torch.zeros_like(self.mine) if ordered else self.mine
        else:
            *rows, self.total = torch.frombuffer(memory, dtype=dtype).view(context.size + 1, size)
            self.mine, self.rows = rows[context.rank], [row[self.stretch] for row in rows]


class FlatReducer:
    """Gradients are added up in the dtype of `weights`, which at O2 are the fp32 masters.

    If `ordered`, the micro-batches are added one by one in the order of the data, turn by turn and rank by rank.
    That order, and so the sum's bits, do not depend on the number of ranks.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        share: Sequence[Span],
        context: Context,
        ordered: bool,
        sharded: bool,
    ) -> None:
        self._parameters, self._context, self._ordered, self._sharded = parameters, context, ordered, sharded
        by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        for index, weight in enumerate(weights):
            by_dtype.setdefault(weight.dtype, {})[index] = weight
        self._flats = [_Flat(tensors, share, context, ordered) for tensors in by_dtype.values()]
        mine = {i: view for flat in self._flats for i, view in flat.layout.views(flat.mine).items()}
        total = {i: view for flat in self._flats for i, view in flat.layout.views(flat.total).items()}
        self._mine, self._total = [mine[i] for i in range(len(weights))], [total[i] for i in range(len(weights))]
        self._in_shared_memory = all(flat.rows is not None for flat in self._flats)
        self.name = "shared memory" if self._in_shared_memory else "buffers"
        self._used = [False] * len(parameters)
        self._filled = [False] * len(parameters)
        self._local_norms: list[list[torch.Tensor]] = []
        self._sums = 0

    def begin(self) -> None:
        self._used, self._filled = [False] * len(self._used), [False] * len(self._used)
        self._local_norms, self._sums = [], 0
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            loss.backward()
            for index, parameter in enumerate(self._parameters):
                gradient, parameter.grad = parameter.grad, None
                if gradient is not None:
                    gradient = gradient.to_dense() if gradient.is_sparse else gradient
                    (self._mine[index].add_ if self._filled[index] else self._mine[index].copy_)(gradient)
                    self._used[index] = self._filled[index] = True
        if self._ordered or last:
            self._sum(last)

    def _sum(self, last: bool) -> None:
        for view, filled in zip(self._mine, self._filled, strict=True):
            if not filled:
                view.zero_()
        self._filled = [False] * len(self._filled)
        # Where this rank's own gradients are about to be overwritten, their norms remain to place an overflow.
        if not last or (not self._in_shared_memory and self._context.size > 1):
            self._local_norms.append(norms(self._mine))
        for flat in self._flats:
            if flat.rows is not None:
                self._context.shared_memory_barrier()
                self._fold(flat.total[flat.stretch], flat.rows)
                if not last:
                    self._context.shared_memory_barrier()
            elif self._ordered:
                self._fold(flat.total, self._gather(flat.mine))
            elif self._context.size > 1:
                with self._context.collective:
                    dist.all_reduce(flat.mine)
        self._sums += 1

    def _gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        if self._context.size == 1:
            return [mine]
        rows = [torch.empty_like(mine) for _ in range(self._context.size)]
        with self._context.collective:
            dist.all_gather(rows, mine)
        return rows

    def _fold(self, total: torch.Tensor, rows: list[torch.Tensor]) -> None:
        if not self._ordered:
            torch.add(rows[0], rows[1], out=total)
            rows = rows[2:]
        elif self._sums == 0:
            # Starting from +0 makes an idle rank's zeros vanish even beside a gradient of -0.
            total.zero_()
        for row in rows:
            total.add_(row)

    def reduce(self) -> tuple[Gradients, list[bool]]:
        if self._ordered and self._in_shared_memory:
            self._context.shared_memory_barrier()
        return list(self._total), self._used

    def scaled(self, factor: float) -> Gradients:
        # The ranks have agreed since the sum, so all of `total` is there and nobody reads `mine` any more.
        for flat in self._flats:
            part = flat.stretch if self._sharded else slice(None)
            if factor != 1.0 or flat.total is not flat.mine:
                torch.mul(flat.total[part], factor, out=flat.mine[part])
        return list(self._mine)

    def local_overflows(self) -> list[bool]:
        intact = self._in_shared_memory or self._context.size == 1
        rounds = [*self._local_norms, *([norms(self._mine)] if intact else [])]
        return [not all(norm.isfinite() for norm in column) for column in zip(*rounds, strict=True)]

    def publish(self, weights: Sequence[torch.Tensor], shares: Sequence[Sequence[Span]]) -> None:
        if not self._in_shared_memory:
            broadcast_shares(weights, shares, self._context)
            return
        for span in shares[self._context.rank]:
            span.of(self._total[span.index]).copy_(span.of(weights[span.index]))
        self._context.shared_memory_barrier()
        for weight, view in zip(weights, self._total, strict=True):
            weight.copy_(view)
