"""The ranks of a job, and the small things that they tell each other."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from launcher.errors import Refusal, TrainingError, refusal
from launcher.training.host import Host
from launcher.training.pulse import Pulse

_BOARD_WIDTH = 4096


class Team:
    """This process's place among the ranks: `rank`, `size` and `device`. Get one from `launcher.join()`."""

    def __init__(self, device: torch.device, pulse: Pulse | None = None, one_host: bool = False) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._pulse = pulse or Pulse()
        # Host values go through gloo, since NCCL would make each of them a device synchronisation.
        needs_gloo = self.size > 1 and "gloo" not in dist.get_backend()
        self._group: Any = dist.new_group(backend="gloo") if needs_gloo else None
        self._host = Host.connect(self.rank, self.gather) if one_host and self.size > 1 else None
        board = self._host.allocate(2 * self.size * _BOARD_WIDTH * 8) if self._host else None
        if board is None:
            self._leave_host()
        else:
            # Two boards in turn, so that a fast rank's next values do not overwrite those being read.
            self._boards = list(np.frombuffer(board).reshape(2, self.size, _BOARD_WIDTH))

    def sum(self, values: Sequence[float]) -> list[float]:
        """The element-wise sum over all ranks, in float64. Every rank gets the same bits."""
        if self.size == 1:
            return list(values)
        if self._host is not None and len(values) <= _BOARD_WIDTH:
            self._boards.reverse()
            board = self._boards[0][:, : len(values)]
            board[self.rank] = values
            self._barrier()
            with np.errstate(all="ignore"):
                return board.sum(axis=0).tolist()
        summed = torch.tensor(values, dtype=torch.float64)
        with self._pulse:
            dist.all_reduce(summed, group=self._group)
        return summed.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._pulse:
                dist.all_gather_object(values, value, group=self._group)
        return values

    def _gather_on_first(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with self._pulse:
                dist.gather_object(value, values if self.rank == 0 else None, group=self._group)
        return values if self.rank == 0 else []

    def _on_first(self, function: Callable[[], Any]) -> Any:
        """Calls `function` on rank 0 only. All ranks get its result, or raise its refusal."""
        box: list[Any] = [None]
        if self.rank == 0:
            try:
                box = [function()]
            except (Refusal, TrainingError) as error:
                box = [error]
        if self.size > 1:
            with self._pulse:
                dist.broadcast_object_list(box, src=0, group=self._group)
        if isinstance(box[0], Refusal | TrainingError):
            raise box[0]
        return box[0]

    def _barrier(self) -> None:
        assert self._host is not None
        with self._pulse:
            self._host.barrier()

    def _leave_host(self) -> None:
        if self._host is not None:
            self._host.close()
            self._host = None


def choose_device(kind: str, slots: int | str) -> tuple[str, int]:
    """The device type and the slot count that `device` and `slots` come to on this machine."""
    if kind not in ("auto", "cpu", "cuda"):
        raise refusal(f"device={kind}", "device is one of auto, cpu, cuda.", "Use one of them.")
    gpus = torch.cuda.device_count() if kind != "cpu" else 0
    if gpus == 0 and (kind == "cuda" or slots == "auto"):
        what = "device=cuda" if kind == "cuda" else "slots=auto"
        why = "No GPU is visible." if kind != "cpu" else "auto counts GPUs, and this job runs on the CPU."
        raise refusal(what, why, "Use device=cpu with a number of slots, or check CUDA_VISIBLE_DEVICES.")
    count = gpus if slots == "auto" else int(slots)
    if 0 < gpus < count:
        why = f"Each slot needs a GPU of its own, and {gpus} can be seen."
        raise refusal(f"slots={count}", why, f"Use slots={gpus}, or device=cpu.")
    return ("cuda" if gpus else "cpu"), count


def connect_store(timeout: float = 3600.0) -> dist.Store | None:
    """The store of the ranks that the environment describes, as torchrun sets it. None if this process is alone."""
    if dist.is_initialized() or "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return None
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]


def open_team(kind: str, store: dist.Store | None, pulse: Pulse | None = None, timeout: float = 3600.0) -> Team:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    pulse = pulse or Pulse()
    if store is not None:
        with pulse:
            # torchrun keeps one store across restarts, with the addresses of the dead workers in it.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo",
                store=dist.PrefixStore(f"launcher/{attempt}", store),
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                timeout=timedelta(seconds=timeout),
            )
    one_host = dist.is_initialized() and os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    return Team(device, pulse, one_host)


@contextmanager
def join(device: str = "auto") -> Iterator[Team]:
    """The team of a hand-written loop, under this launcher, torchrun or plain `python`.

    It starts the process group unless there is one already, and ends only one that it started.
    """
    borrowed = dist.is_initialized()
    team = open_team(choose_device(device, int(os.environ.get("LOCAL_RANK", 0)) + 1)[0], connect_store())
    # After an error the connections stay open: closing them would raise errors on the other ranks that hide it.
    yield team
    team.sum([0.0])
    team._leave_host()
    if dist.is_initialized() and not borrowed:
        dist.destroy_process_group()
