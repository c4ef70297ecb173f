"""Connecting to the store of ranks that torchrun or srun started, and waiting until all of them are there."""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist

from launcher.distributed.heartbeat import RankStatus
from launcher.errors import TrainingError, first_names

_NOTE_SECONDS = 10.0
_NAMED_RANKS = 8


class StoreConnection:
    """This rank's way to the other ranks. It waits in Python, so that it can say whom it waits for, and can stop."""

    def __init__(self, timeout: float = 3600.0, status: RankStatus | None = None) -> None:
        self._timeout, self._status = timeout, RankStatus() if status is None else status
        self.job_store: dist.Store | None = None  # torchrun may keep it across restarts

    def connect(self) -> dist.Store | None:
        """Returns an empty store for this start of the ranks, once all are there. None if this process is alone."""
        if dist.is_initialized() or "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
            return None
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        for _ in self._attempts(lambda: f"the store of rank 0 at {host}:{port}"):
            if is_server or _is_listening(host, port):
                break
        limit = timedelta(seconds=self._timeout)
        self.job_store = store = dist.TCPStore(
            host, port, is_master=is_server, timeout=limit, wait_for_workers=False, multi_tenant=True
        )
        try:
            return self._follow(store, rank) if rank else self._lead(store, size)
        except dist.DistNetworkError:
            raise TrainingError(f"Rank {rank} ends, because the store at {host}:{port} is gone.") from None

    # A store that torchrun has kept holds the addresses of dead workers, so each start needs its own key prefix.
    # torchrun's restart count cannot be that prefix, since each node has its own count. So each rank posts a random
    # request, and rank 0 answers with the prefix. A dead worker's request gets an answer too, but never confirms it.

    def _lead(self, store: dist.Store, size: int) -> dist.Store:
        prefix = f"launcher/{uuid.uuid4().hex}"
        own, missing = dist.PrefixStore(prefix, store), list(range(1, size))
        for _ in self._attempts(lambda: f"{_list_ranks(missing)} to start. The job has {size} ranks"):
            missing[:] = [rank for rank in missing if not own.check([f"confirmed/{rank}"])]
            if not missing:
                break
            for request in (f"launcher/request/{rank}" for rank in missing):
                if store.check([request]):
                    store.set(f"launcher/answer/{store.get(request).decode()}", prefix)
        own.set("complete", "")
        return own

    def _follow(self, store: dist.Store, rank: int) -> dist.Store:
        request = uuid.uuid4().hex
        store.set(f"launcher/request/{rank}", request)
        self._wait_for_key(store, f"launcher/answer/{request}", "rank 0 to start")
        own = dist.PrefixStore(store.get(f"launcher/answer/{request}").decode(), store)
        own.set(f"confirmed/{rank}", "")
        self._wait_for_key(own, "complete", "other ranks to start. Rank 0 names them")
        return own

    def _wait_for_key(self, store: dist.Store, key: str, awaited: str) -> None:
        for _ in self._attempts(lambda: awaited):
            if store.check([key]):
                return

    def _attempts(self, awaited: Callable[[], str]) -> Iterator[None]:
        """Yields once per attempt. After a few seconds it says what this rank waits for. At the timeout it fails."""
        started, has_noted, rank = time.monotonic(), False, os.environ["RANK"]
        while True:
            yield
            waited = time.monotonic() - started
            if self._status.stop_signal:
                raise SystemExit(128 + self._status.stop_signal)
            if waited > self._timeout:
                raise TrainingError(f"Rank {rank} has waited {self._timeout:g} seconds for {awaited()}.")
            if waited > _NOTE_SECONDS and not has_noted:
                print(f"Rank {rank} is waiting for {awaited()}.", file=sys.stderr, flush=True)
                has_noted = True
            time.sleep(min(0.2, 0.002 + waited / 10))


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def _list_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {first_names(ranks, _NAMED_RANKS)}"
