"""How long a GPU's compute stream stands still for FSDP2's collectives, which run beside it on other streams."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from launcher.distributed import accelerator, fetch
from launcher.distributed.context import Context
from launcher.distributed.device_wait import Collective, DeviceWait


class Stalls:
    """Counts a collective as waiting only from where the compute stream needs it. On the CPU, it blocks the host."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._wait = context.collective if isinstance(context.collective, DeviceWait) else None
        # By unit. A gather is queued before its unit needs it only if FSDP2 prefetches it.
        self._needed: dict[int, torch.Event] = {}
        self._prefetched: dict[int, Collective] = {}
        self._reduction: Collective | None = None

    @contextmanager
    def collective(self, gathered_unit: int | None = None) -> Iterator[None]:
        """Goes around the gather of a unit, or around a reduce-scatter."""
        if self._wait is None:
            with self._context.collective:
                yield
            return
        with self._wait.overlapped() as collective:
            yield
        if gathered_unit is None:
            self._reduction = collective
        elif (needed := self._needed.pop(gathered_unit, None)) is not None:
            self._wait.count(collective, needed)
        else:
            self._prefetched[gathered_unit] = collective

    @contextmanager
    def host_sum(self) -> Iterator[None]:
        """Goes around a sum on the host. It has cost nothing if the GPU still has work afterwards."""
        heartbeat, before = self._context.heartbeat, self._context.heartbeat.waiting.seconds
        queued = accelerator.record_event(self._context.device) if self._wait else None
        yield
        if queued is not None and not queued.query():
            fetch.seconds_waited += heartbeat.waiting.seconds - before
            heartbeat.waiting.seconds = before

    def needs_weights(self, unit: int) -> None:
        if self._wait:
            needed = accelerator.record_event(self._context.device)
            if unit in self._prefetched:
                self._wait.count(self._prefetched.pop(unit), needed)
            else:
                self._needed[unit] = needed

    def has_gradients(self) -> None:
        """Before it reduces a unit's gradients, FSDP2 waits for the reduction before."""
        if self._wait and self._reduction:
            self._wait.count(self._reduction, accelerator.record_event(self._context.device))
            self._reduction = None

    def end_pass(self) -> None:
        """No work is left to overlap with the last reduction."""
        if self._wait and self._reduction:
            self._wait.count(self._reduction, self._reduction.reached)
        self._needed, self._prefetched, self._reduction = {}, {}, None
