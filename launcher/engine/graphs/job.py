"""What the graphs of all phases share: their memory pool, their counts, and the decision to stay eager."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.engine.graphs import cuda
from launcher.engine.graphs.reasons import Reason
from launcher.engine.graphs.uploads import Uploads
from launcher.engine.graphs.watch import IN_A_TENSOR, ProgressUse

_MAX_GRAPHS = 64
_MAX_DROPS = 4  # in a row
_REPLAYS_TO_PAY_OFF = 10  # after which a drop does not count as one in a row
# The job stays eager if fewer than this share of so many passes are replayed. Each of the others is watched.
_MIN_SHARE, _PASSES = 0.25, 1000
_VARYING = Reason(
    "too few of its micro-batches have the same shapes and Python values",
    "Pad them to a few sizes, and leave texts and other Python values out of the batch.",
)


class JobGraphs:
    """`roots` are the objects, by name, from which a pass can reach its Python values."""

    def __init__(self, roots: Mapping[str, Any], progress: ProgressUse, context: Context) -> None:
        self.roots, self.progress, self._context = roots, progress, context
        self.on_drop: list[Callable[[], None]] = []  # Each phase frees its graphs.
        self.uploads = Uploads(context.device)
        self.pool: cuda.Pool | None = None  # None while there is no graph
        self._graphs = self._pool_bytes = self.replayed = 0
        self.reason: Reason | None = None  # why the job stays eager
        self.last_miss = _VARYING  # why the last eager pass was not replayed
        self._drops = self._replayed_at_drop = 0
        self._passes = self._replayed_before = 0

    @property
    def has_room(self) -> bool:
        return self._graphs < _MAX_GRAPHS

    @contextmanager
    def adding_graph(self) -> Iterator[cuda.Pool]:
        device = self._context.device
        gc.collect()  # An autograd graph that is still alive would tie the parameters to the default stream.
        accelerator.empty_cache(device)  # In a capture, the allocator cannot give cached memory back.
        self.pool, before = cuda.new_pool() if self.pool is None else self.pool, cuda.reserved_bytes(device)
        yield self.pool
        self._graphs += 1
        self._pool_bytes += max(0, cuda.reserved_bytes(device) - before)

    def require_room_for_eager_pass(self) -> None:
        """A validation or a hook cannot use the pool's memory, and may need as much. Raises if that is not free."""
        torch.empty(self._pool_bytes, dtype=torch.uint8, device=self._context.device)
        accelerator.empty_cache(self._context.device)

    def count_pass(self, replayed: bool) -> None:
        self.replayed += replayed
        self._passes += 1
        if self._passes == _PASSES:
            if self.replayed - self._replayed_before < _MIN_SHARE * _PASSES:
                self.stay_eager(self.last_miss)
            self._passes, self._replayed_before, self.last_miss = 0, self.replayed, _VARYING

    def drop(self) -> None:
        """Frees all graphs. They are captured again if their micro-batches come again."""
        for free in self.on_drop:
            free()
        self.uploads.send_ahead(None)
        if self.pool is not None:
            self.pool, self._graphs, self._pool_bytes = None, 0, 0
            accelerator.empty_cache(self._context.device)

    def drop_for_change(self, name: str) -> None:
        """After the user's code has changed this value between two steps."""
        has_paid_off = self.replayed - self._replayed_at_drop >= _REPLAYS_TO_PAY_OFF
        self._drops, self._replayed_at_drop = 1 if has_paid_off else self._drops + 1, self.replayed
        self.last_miss = Reason(f"{name} keeps changing between steps", IN_A_TENSOR)
        if self._drops >= _MAX_DROPS:
            self.stay_eager(self.last_miss)
        self.drop()

    def stay_eager(self, reason: Reason) -> None:
        if self.reason is None:
            self.reason = reason
            print(reason.note(), flush=True)  # The terminal shows rank 0, and the others have their logs.
        self.drop()

    def close(self) -> None:
        """Lets go of the recipe, which must be freed at the end so that its files are closed."""
        self.roots, self.on_drop = {}, []
