"""The public view of the ranks, for a hand-written loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from launcher.distributed.accelerator import choose_device
from launcher.distributed.context import Context, open_context
from launcher.distributed.store import StoreConnection


class Team:
    """This process's place among the ranks: `rank`, `size` and `device`. Get one from `launcher.join()`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.rank, self.size, self.device = context.rank, context.size, context.device

    def sum(self, values: Sequence[float]) -> list[float]:
        """The element-wise sum over all ranks, in float64. Every rank gets the same bits."""
        return self._context.sum(values)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return self._context.gather(value)


def context_of(team: Team | Context) -> Context:
    """The launcher's own object behind a `Team`."""
    return team._context if isinstance(team, Team) else team  # noqa: SLF001


@contextmanager
def join(device: str = "auto") -> Iterator[Team]:
    """The team of a hand-written loop, under this launcher, torchrun or plain `python`.

    It starts the process group unless there is one already, and ends only one that it started.
    """
    borrowed = dist.is_initialized()
    context = open_context(choose_device(device), StoreConnection().connect())
    # After an error the connections stay open: closing them would raise errors on the other ranks that hide it.
    yield Team(context)
    context.sum([0.0])
    context.close()
    if dist.is_initialized() and not borrowed:
        dist.destroy_process_group()
