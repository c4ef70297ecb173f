"""The process group of a job, and collectives for small values."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.distributed import accelerator
from launcher.distributed.device_wait import DeviceWait
from launcher.distributed.heartbeat import Heartbeat, HostWait
from launcher.distributed.shared_memory import SharedMemoryGroup
from launcher.distributed.slots import ALL_SLOTS
from launcher.errors import Refusal, TrainingError, refusal
from launcher.torch_private import collectives_so_far

# A longer sum goes through gloo instead of shared memory.
_MAX_SHARED_VALUES = 4096

# torch 2.13 has renamed it.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Context:
    """This process's place among the ranks, and collectives for Python values."""

    def __init__(
        self, device: torch.device, heartbeat: Heartbeat | None = None, one_node: bool = False, timeout: float = 3600.0
    ) -> None:
        self.device, self.timeout = device, timeout
        # With a sharded model, a rank that still runs a pass needs the others. They help it before they wait for it.
        self.before_waiting: Callable[[], None] | None = None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # With too few GPUs, a job has more slots than ranks. Each rank then runs the micro-batches of several slots.
        self.slots = int(os.environ.get(ALL_SLOTS, self.size)) if dist.is_initialized() else 1
        self.is_one_node = one_node or self.size == 1
        self.heartbeat = heartbeat or Heartbeat()
        self.on_close = ExitStack()  # for what holds the process group, and would keep its threads alive
        self._notes: set[str] = set()
        self._own_group: Any = None
        # `with context.collective:` goes around each collective on tensors of `device`.
        self.collective: HostWait | DeviceWait = self.heartbeat.waiting
        if accelerator.is_gpu(device) and self.size > 1:
            self.collective = DeviceWait(self.heartbeat.status, device)
        # Python values go through gloo, since NCCL would make each of them a device synchronisation.
        needs_gloo = self.size > 1 and "gloo" not in dist.get_backend()
        self._group: Any = dist.new_group(backend="gloo") if needs_gloo else None
        self.shared_memory = SharedMemoryGroup.connect(self.rank, self.gather) if one_node and self.size > 1 else None
        memory = self.shared_memory.allocate(2 * self.size * _MAX_SHARED_VALUES * 8) if self.shared_memory else None
        if memory is None:
            self.close_shared_memory()
        else:
            # Two tables, used in turn, so that a fast rank's next values do not overwrite those being read.
            self._sum_tables = list(np.frombuffer(memory).reshape(2, self.size, _MAX_SHARED_VALUES))

    def sum(self, values: Sequence[float]) -> list[float]:
        """The element-wise sum over all ranks, in float64. Every rank gets the same bits."""
        self._arrive()
        return self.sum_at_once(values, self._group)

    def sum_at_once(self, values: Sequence[float], group: Any) -> list[float]:
        """`sum` without `before_waiting`. Outside shared memory it uses `group`, a gloo group of all ranks."""
        if self.size == 1:
            return list(values)
        if self.shared_memory is not None and len(values) <= _MAX_SHARED_VALUES:
            self._sum_tables.reverse()
            table = self._sum_tables[0][:, : len(values)]
            table[self.rank] = values
            self.shared_memory_barrier()
            with np.errstate(all="ignore"):
                return table.sum(axis=0).tolist()
        summed = torch.tensor(values, dtype=torch.float64)
        with self.heartbeat.waiting:
            dist.all_reduce(summed, group=group)
        return summed.tolist()

    def _arrive(self) -> None:
        if self.before_waiting:
            self.before_waiting()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._arrive()
            with self.heartbeat.waiting:
                dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_rank_0(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            self._arrive()
            with self.heartbeat.waiting:
                dist.gather_object(value, values if self.rank == 0 else None, group=self._group)
        return values if self.rank == 0 else []

    def run_on_rank_0(self, function: Callable[[], Any]) -> Any:
        """Calls `function` on rank 0 only. All ranks get its result, or raise its refusal."""
        box: list[Any] = [None]
        if self.rank == 0:
            try:
                box = [function()]
            except (Refusal, TrainingError) as error:
                box = [error]
        if self.size > 1:
            self._arrive()
            with self.heartbeat.waiting:
                dist.broadcast_object_list(box, src=0, group=self._group)
        if isinstance(box[0], Refusal | TrainingError):
            raise box[0]
        return box[0]

    def run_alone(self, name: str, function: Callable[[], Any]) -> Any:
        """`run_on_rank_0` for the user's code, which is called `name`.

        During the call, torch's default process group has only rank 0. So a collective returns at once, as on one slot.
        """
        if self.size == 1:
            return function()
        self._make_own_group()

        def call() -> Any:
            with self.alone():
                before = collectives_so_far()
                result = function()
                ran_collective = collectives_so_far() != before
            if ran_collective:
                self.note(
                    f"{name} ran a collective. It runs on rank 0 alone, so the collective had only that rank. That is "
                    "right for values made from its arguments. Sums that each rank keeps itself lack the other ranks."
                )
            return result

        return self.run_on_rank_0(call)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, torch's default process group has only this rank. The first time, all ranks must enter it."""
        if self.size == 1:
            yield
            return
        self._make_own_group()
        world, dist.group.WORLD = dist.group.WORLD, self._own_group
        try:
            yield
        finally:
            dist.group.WORLD = world

    @contextmanager
    def as_only_rank(self) -> Iterator[None]:
        """After a fault, when the others may be gone. Inside, the launcher's code takes this for a job of one rank."""
        before, (self.rank, self.size) = (self.rank, self.size), (0, 1)
        try:
            yield
        finally:
            self.rank, self.size = before

    def _make_own_group(self) -> None:
        if self._own_group is None:
            # Every rank makes a group of itself, so that later groups get the same names on all ranks.
            self._own_group = dist.new_group([self.rank], backend="gloo", use_local_synchronization=True)

    def note(self, text: str) -> None:
        """Tells the user once, on rank 0."""
        if self.rank == 0 and text not in self._notes:
            self._notes.add(text)
            print(text, file=sys.stderr)

    def shared_memory_barrier(self) -> None:
        assert self.shared_memory is not None
        with self.heartbeat.waiting:
            self.shared_memory.barrier()

    def close(self) -> None:
        self.on_close.close()
        self.close_shared_memory()
        if isinstance(self.collective, DeviceWait):
            self.collective.close()

    def close_shared_memory(self) -> None:
        if self.shared_memory is not None:
            self.shared_memory.close()
            self.shared_memory = None


def connect_store(timeout: float) -> dist.Store | None:
    """The store that the launcher's own agent has made for this round. None if the user has started a process group."""
    if dist.is_initialized():
        return None
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]


def open_context(
    kind: str, store: dist.Store | None, heartbeat: Heartbeat | None = None, timeout: float = 3600.0
) -> Context:
    """Takes this rank's device and, given an empty store, starts the process group."""
    device = accelerator.take_device(kind)
    heartbeat = heartbeat or Heartbeat()
    if store is not None:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        uses_nccl = accelerator.is_gpu(device) and size > 1
        with heartbeat.waiting:
            if uses_nccl and accelerator.SHARED_GPU not in os.environ:
                _require_own_gpu(device, store, rank, size)
            dist.init_process_group(
                accelerator.backend_for(device),
                store=store,
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=timeout),
                # This makes NCCL connect now. It needs GPU memory for that, and the model may leave none.
                device_id=device if uses_nccl else None,
            )
    one_node = dist.is_initialized() and os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    return Context(device, heartbeat, one_node, timeout)


def _require_own_gpu(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    """A rank that sees only some of its node's GPUs cannot tell by the index whether another rank has the same one."""
    store.set(f"gpu/{rank}", accelerator.gpu_identity(device) if accelerator.sees_fewer_gpus_than_ranks() else "")
    gpus = [name.decode() for name in store.multi_get([f"gpu/{other}" for other in range(size)])]
    shared = next((gpu for gpu, ranks in Counter(gpus).items() if gpu and ranks > 1), None)
    if shared is None:
        return
    # The store may live in rank 0's process, which must stay until all ranks have read from it.
    store.set(f"refused/{rank}", "")
    if rank == 0:
        store.wait([f"refused/{other}" for other in range(size)])
    first, second = [other for other, gpu in enumerate(gpus) if gpu == shared][:2]
    fix = "Start one worker per GPU (under SLURM, add --gpus-per-task=1), or use slots_per_gpu or device=cpu."
    raise refusal(
        f"ranks {first} and {second} on one GPU", f"Each slot needs a GPU of its own, and both have {shared}.", fix
    )
