"""Summing the gradients of sparse embeddings as rows, at a cost that does not grow with the size of the table."""

from collections.abc import Collection, Sequence

import torch

from launcher.distributed.context import Context, all_gather_flat
from launcher.distributed.packing import Layout, aligned, packed_size, packed_views
from launcher.parallel.norms import norms
from launcher.parallel.reducers.base import GradientReducer, Gradients, dtype_of_sum, scale_in_place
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
        self._exchanges = {index: _RowExchange(table, context) for index, table in self._tables.items()}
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
        for index, exchange in self._exchanges.items():
            sizes = [int(next(counts)) - 1 for _ in ranks]
            if max(sizes) >= 0:
                gathered[index] = exchange(own.get(index), [max(0, size) for size in sizes])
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


class _RowExchange:
    """Gives all ranks the rows that each has of one table."""

    def __init__(self, table: torch.Tensor, context: Context) -> None:
        self._context, self._dtype, self._columns = context, dtype_of_sum(table), table.shape[1]
        self._group = context.shared_memory if context.device.type == "cpu" else None
        self._shared = torch.empty(0, dtype=torch.uint8)

    def __call__(self, own: Rows | None, sizes: list[int]) -> list[Rows]:
        """The result is valid until the ranks next wait for each other."""
        context = self._context
        layouts = [(Layout((count,), torch.int64), Layout((count, self._columns), self._dtype)) for count in sizes]
        size = len(sizes) * max(aligned(1), *map(packed_size, layouts))
        if self._group and len(self._shared) < size:
            memory = self._group.allocate(2 * size)
            self._group = None if memory is None else self._group
            self._shared = self._shared if memory is None else torch.frombuffer(memory, dtype=torch.uint8)
        blocks = self._shared[:size] if self._group else torch.empty(size, dtype=torch.uint8, device=context.device)
        blocks = blocks.view(len(sizes), -1)
        rows = [(numbers, values) for numbers, values in map(packed_views, blocks, layouts)]
        for target, source in zip(rows[context.rank], own or (), strict=False):
            target.copy_(source)
        if self._group:
            context.shared_memory_barrier()
        else:
            with context.collective:
                all_gather_flat(blocks.view(-1), blocks[context.rank])
        return rows
