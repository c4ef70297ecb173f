"""FSDP2's two collectives for CPU slots on one machine. gloo would send the data through sockets, and copy it twice."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from launcher.distributed.context import Context
from launcher.memory import huge_page_memory

_HUGE_PAGE = 2 << 20
_KEPT_BUFFERS = 3  # for a block, the block that is gathered early, and the gradients


class SharedRows:
    """One row of shared memory for each rank. The ranks must meet between two calls, in a sum or a barrier."""

    def __init__(self, rows: torch.Tensor, context: Context) -> None:
        self._rows, self._context = rows, context

    @classmethod
    def open(cls, units: Sequence[Sequence[torch.Tensor]], context: Context) -> "SharedRows | None":
        """With room for the parameters of any one unit. None on all ranks if they have no such memory."""
        ranks = context.size
        sizes = (sum(-(-len(p) // ranks) * (p.numel() // len(p)) * max(4, p.itemsize) for p in unit) for unit in units)
        size = 64 * (max(sizes) // 64 + 1)
        memory = context.shared_memory.allocate(ranks * size) if context.shared_memory else None
        return None if memory is None else cls(torch.frombuffer(memory, dtype=torch.uint8).view(ranks, size), context)

    def all_gather(self, output: torch.Tensor, own: torch.Tensor) -> None:
        rows = self._like(own)
        rows[self._context.rank].copy_(own)
        self._context.shared_memory_barrier()
        output.view(rows.shape).copy_(rows)

    def reduce_scatter(self, output: torch.Tensor, own: torch.Tensor) -> None:
        """In each round, every rank hands one part to another rank."""
        context, rows = self._context, self._like(output)
        parts = own.view(rows.shape)
        output.copy_(parts[context.rank])
        for distance in range(1, context.size):
            if distance > 1:
                context.shared_memory_barrier()
            receiver = (context.rank + distance) % context.size
            rows[receiver].copy_(parts[receiver])
            context.shared_memory_barrier()
            output.add_(rows[context.rank])

    def _like(self, part: torch.Tensor) -> torch.Tensor:
        return self._rows[:, : part.nbytes].view(part.dtype)


class HostBuffers:
    """Memory for the collectives. Page faults would take longer than the copies, so the last few are used again."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=_KEPT_BUFFERS)

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if (length := math.prod(size) * dtype.itemsize) < _HUGE_PAGE:
            return torch.empty(*size, dtype=dtype)
        view = memoryview(memory := self._take(length))
        weakref.finalize(view, self._free.append, memory)  # The tensor's storage holds `view`.
        return torch.frombuffer(view, dtype=dtype).view(*size)

    def _take(self, length: int) -> mmap.mmap:
        for _ in range(len(self._free)):
            if len(memory := self._free.popleft()) == length:
                return memory
            self._free.append(memory)
        return huge_page_memory(length)
