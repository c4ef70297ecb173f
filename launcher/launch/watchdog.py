"""A thread that does an agent's duties for a worker that has none, because torchrun or srun started it."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import torch.distributed as dist

from launcher.distributed.heartbeat import RankStatus
from launcher.launch.exit_status import ExitStatus
from launcher.launch.monitor import RunMonitor

_POLL_SECONDS = 0.25
# A rank asks the store whether the job has ended only once it has made no progress for this long.
_STALLED_SECONDS = 1.0
# The time that a rank has to print its error, and that the others have to notice the end by themselves.
_PRINT_SECONDS = 3.0
# A waiting rank outlasts the rank that it waits for by this much, so that the one at fault is named first.
_WAITING_SECONDS = 5.0


def _end_key(restarts: int) -> str:
    return f"launcher/{restarts}/ended"


def announce_end(store: dist.Store | None, restarts: int, status: ExitStatus) -> None:
    """Tells the other ranks' watchdogs that this rank has failed and has written the summary."""
    if store is not None:
        with suppress(dist.DistError):
            store.set(_end_key(restarts), "2" if status.status == "refused" else "1")


@contextmanager
def watching(
    monitor: RunMonitor, status: RankStatus, rank: int, store: dist.Store | None, errors: TextIO
) -> Iterator[None]:
    """Shows progress on rank 0. Ends this process if it hangs, does not stop in time, or waits for a failed rank."""
    done, config = threading.Event(), monitor.config
    # The main thread may block in a call to the store, so this thread has a connection of its own.
    own_store = store and store.clone()  # type: ignore[attr-defined]

    def exit_if_job_has_ended() -> None:
        """NCCL does not notice that another rank has left, and srun does not end the other tasks."""
        assert own_store is not None
        try:
            if not own_store.check([_end_key(monitor.restarts)]):
                return
            code, message = int(own_store.get(_end_key(monitor.restarts))), "another rank has failed"
        except dist.DistError:
            code, message = 1, "the process that held the job's store is gone"
        if not done.wait(_PRINT_SECONDS):
            print(f"Rank {rank} ends, because {message}.", file=errors, flush=True)
            os._exit(code)

    def exit_if_hung(quiet: float) -> None:
        limit = config.startup_timeout if status.has_long_timeout else config.timeout
        if quiet > limit + _WAITING_SECONDS * status.is_waiting:
            state = "has waited for another rank" if status.is_waiting else "is behind: no progress"
            print(f"Rank {rank} {state} for {limit:g} seconds.", file=errors, flush=True)
            if not status.is_waiting:
                faulthandler.dump_traceback(errors)
            os._exit(1)

    def watch() -> None:
        # Count the polls instead of reading the clock, so that a suspended job does not look hung.
        beats, quiet, stopping = 0, 0.0, 0.0
        while not done.wait(_POLL_SECONDS):
            if rank == 0:
                sys.stdout.flush()
                monitor.update()
            beats, quiet = status.beats, quiet + _POLL_SECONDS if beats == status.beats else 0.0
            stopping += _POLL_SECONDS if status.stop_signal else 0.0
            if stopping > config.grace_seconds:
                os._exit(128 + status.stop_signal)
            if own_store is not None and quiet >= _STALLED_SECONDS:
                exit_if_job_has_ended()
            exit_if_hung(quiet)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_PRINT_SECONDS)
