"""A thread that does an agent's duties for a worker that has none, because torchrun or srun started it."""

import faulthandler
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import torch.distributed as dist

from launcher.distributed.heartbeat import RankStatus
from launcher.launch.exit_status import ExitStatus
from launcher.launch.monitor import RunMonitor
from launcher.lifetime import STOP_SIGNALS, catching_stops

_POLL_SECONDS = 0.25
# A rank asks the store whether the job has ended only once it has made no progress for this long.
_STALLED_SECONDS = 1.0
# The time that a rank has to print its error, and that the others have to notice the end by themselves.
_PRINT_SECONDS = 3.0
# A waiting rank outlasts the rank that it waits for by this much, so that the one at fault is named first.
# A rank that cannot tell whether it waits comes between the two.
_WAITING_SECONDS = 5.0
_END_KEY = "ended"

# A forked process, such as one of a `multiprocessing.Pool`, must not report its own signals as this rank's.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def stopping_in_time(status: RankStatus, grace_seconds: float) -> Iterator[None]:
    """Passes stop signals to `status`, and ends this process if it still runs `grace_seconds` after one.

    Python calls no signal handler while the main thread waits in a collective. So a thread reads the wakeup fd.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done, (reader, writer) = threading.Event(), socket.socketpair()

    def watch(handlers: dict[int, object]) -> None:
        with reader:
            while received := reader.recv(1):
                # The user's code may have taken a signal for its own use.
                if received[0] in handlers and signal.getsignal(received[0]) is handlers[received[0]]:
                    status.request_stop(received[0])
                    if not done.wait(grace_seconds):
                        os._exit(128 + status.stop_signal)

    with writer, catching_stops(status.request_stop):
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=watch, args=[{n: signal.getsignal(n) for n in STOP_SIGNALS}], daemon=True).start()
        try:
            yield
        finally:
            done.set()
            signal.set_wakeup_fd(earlier)


def announce_end(store: dist.Store | None, status: ExitStatus) -> None:
    """Tells the other ranks' watchdogs that this rank has failed and has written the summary."""
    if store is not None:
        with suppress(dist.DistError):
            store.set(_END_KEY, "2" if status.status == "refused" else "1")


@contextmanager
def watching(
    monitor: RunMonitor, status: RankStatus, rank: int, store: dist.Store | None, errors: TextIO
) -> Iterator[None]:
    """Shows progress on rank 0. Ends this process if it hangs, or waits for a failed rank."""
    done, config = threading.Event(), monitor.config
    # The main thread may block in a call to the store, so this thread has a connection of its own.
    own_store = store and store.clone()  # type: ignore[attr-defined]

    def exit_if_job_has_ended() -> None:
        """NCCL does not notice that another rank has left, and srun does not end the other tasks."""
        assert own_store is not None
        try:
            if not own_store.check([_END_KEY]):
                return
            code, message = int(own_store.get(_END_KEY)), "another rank has failed"
        except dist.DistError:
            code, message = 1, "the process that held the job's store is gone"
        if not done.wait(_PRINT_SECONDS):
            print(f"Rank {rank} ends, because {message}.", file=errors, flush=True)
            os._exit(code)

    def count_debugging() -> int:
        """A number that grows while any rank is at a breakpoint."""
        with suppress(dist.DistError):
            return own_store.add("debugging", status.debugging) if own_store else 0
        return 0

    def exit_if_hung(quiet: float) -> None:
        limit = config.startup_timeout if status.has_long_timeout else config.timeout
        if quiet > limit + _WAITING_SECONDS * (status.is_waiting + (not status.may_be_behind)) / 2:
            state = "is behind: no progress" if status.may_be_behind else "has waited for another rank"
            print(f"Rank {rank} {state} for {limit:g} seconds.", file=errors, flush=True)
            if status.may_be_behind:
                faulthandler.dump_traceback(errors)
            os._exit(1)

    def watch() -> None:
        # Count the polls instead of reading the clock, so that a suspended job does not look hung.
        beats, quiet, debugging = 0, 0.0, 0
        while not done.wait(_POLL_SECONDS):
            if rank == 0:
                sys.stdout.flush()
                monitor.update()
            beats, quiet = status.beats, quiet + _POLL_SECONDS if beats == status.beats else 0.0
            if own_store is not None and quiet >= _STALLED_SECONDS:
                exit_if_job_has_ended()
            if quiet >= min(_STALLED_SECONDS, config.timeout):
                debugging, before = count_debugging(), debugging
                quiet = 0.0 if status.debugging or debugging != before else quiet
            exit_if_hung(quiet)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_PRINT_SECONDS)
