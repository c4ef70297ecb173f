"""Summing the gradients of sparse embeddings as rows, at a cost that does not grow with the size of the table."""

from collections.abc import Collection, Sequence

import torch

from launcher.distributed.context import Context, all_gather_flat
from launcher.parallel.reducers.base import GradientReducer, Gradients, dtype_of_sum, norms, scale_in_place
from launcher.torch_private import sparse_rows

Rows = tuple[torch.Tensor, torch.Tensor]  # row numbers, which may repeat, and the gradient of each


def sparse_weights(model: torch.nn.Module) -> set[int]:
    """The `id` of each weight of a module with `sparse=True`, unless another kind of module has it too."""
    sparse, dense = set[int](), set[int]()
    for module in model.modules():
        is_sparse = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(map(id, module.parameters(recurse=False)))
    return sparse - dense


class SparseReducer:
    """Sums the gradients of the parameters with the given indices. `dense` sums those of all others.

    All ranks get all rows, and add them in the same order. If `ordered`, that is the order of the data.
    """

    def __init__(
        self,
        dense: GradientReducer,
        parameters: Sequence[torch.Tensor],
        indices: Collection[int],
        context: Context,
        ordered: bool,
    ) -> None:
        self.name, self._dense, self._context, self._ordered = dense.name, dense, context, ordered
        self._tables = {index: parameters[index] for index in indices}
        self.begin()

    def begin(self) -> None:
        self._dense.begin()
        self._own: dict[int, Rows] = {}  # what this rank has not sent yet
        self._sums: dict[int, torch.Tensor] = {}
        self._own_norms: list[torch.Tensor] = []
        for table in self._tables.values():
            table.grad = None

    def backward(self, loss: torch.Tensor | None, last: bool) -> None:
        if loss is not None:
            loss.backward()
        for index, table in self._tables.items():
            if table.grad is not None:
                self._own[index] = self._with_gradient(self._own.get(index), table)
                table.grad = None
        if last or self._ordered:
            self._sum_over_ranks()
        self._dense.backward(None, last)

    def _with_gradient(self, earlier: Rows | None, table: torch.Tensor) -> Rows:
        assert table.grad is not None
        rows = sparse_rows(table.grad.to_sparse(1).to(dtype_of_sum(table)))
        return rows if earlier is None else sparse_rows(_added([earlier, rows], table))

    def _sum_over_ranks(self) -> None:
        context, own, self._own = self._context, self._own, {}
        parts = {index: [rows] for index, rows in own.items()}
        if context.size > 1:
            self._own_norms += norms([values for _, values in own.values()])
            parts = self._gathered(own)
        for index, rows in parts.items():
            earlier = [sparse_rows(self._sums[index])] if index in self._sums else []
            self._sums[index] = _added([*earlier, *rows], self._tables[index])

    def _gathered(self, own: dict[int, Rows]) -> dict[int, list[Rows]]:
        """The rows of each table that has a gradient, by rank."""
        context, ranks = self._context, range(self._context.size)
        # Each rank fills only its own column. It adds 1, since a gradient with no rows is still a gradient.
        counts = iter(
            context.sum([i in own and r == context.rank and len(own[i][0]) + 1 for i in self._tables for r in ranks])
        )
        gathered = {}
        for index, table in self._tables.items():
            sizes = [int(next(counts)) - 1 for _ in ranks]
            if max(sizes) >= 0:
                gathered[index] = _all_gather_rows(own.get(index), [max(0, size) for size in sizes], table, context)
        return gathered

    def reduce(self) -> tuple[Gradients, list[bool]]:
        gradients, used = self._dense.reduce()
        return self._with_sums(gradients), [is_used or index in self._sums for index, is_used in enumerate(used)]

    def scaled(self, factor: float) -> Gradients:
        scale_in_place([total.values() for total in self._sums.values()], factor)
        return self._with_sums(self._dense.scaled(factor))

    def _with_sums(self, dense: Gradients) -> Gradients:
        return [self._sums.get(index) if index in self._tables else each for index, each in enumerate(dense)]

    def own_norms(self) -> list[torch.Tensor]:
        return [*self._own_norms, *self._dense.own_norms()]


def _added(parts: Sequence[Rows], table: torch.Tensor) -> torch.Tensor:
    """A sparse tensor like `table`, in which each row occurs once."""
    numbers, values = (torch.cat(each) for each in zip(*parts, strict=True))
    return torch.sparse_coo_tensor(numbers[None], values, table.shape, check_invariants=False).coalesce()


def _all_gather_rows(own: Rows | None, sizes: list[int], table: torch.Tensor, context: Context) -> list[Rows]:
    """One collective. Each rank sends as many rows as the one with the most, and a row's bytes end with its number."""
    dtype = dtype_of_sum(table)
    width = table.shape[1] * dtype.itemsize
    width += -width % 8
    sent = torch.zeros(max(1, *sizes), width + 8, dtype=torch.uint8, device=context.device)
    received = sent.new_empty(context.size, *sent.shape)

    def as_rows(block: torch.Tensor, size: int) -> Rows:
        return block.view(torch.int64)[:size, -1], block.view(dtype)[:size, : table.shape[1]]

    for target, source in zip(as_rows(sent, sizes[context.rank]), own or (), strict=False):
        target.copy_(source)
    with context.collective:
        all_gather_flat(received.view(-1), sent.view(-1))
    return [as_rows(block, size) for block, size in zip(received, sizes, strict=True)]
