"""Saving the last whole step from a second thread, when the agent asks for it.

After the loss of a rank, NCCL leaves the main thread stuck. So does a rank that hangs, and a node that is lost.
"""

import _thread
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from launcher.distributed.heartbeat import Heartbeat
from launcher.launch.exit_status import ExitStatus
from launcher.training.last_step import LastStep, Whole

_HOLD_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGIO)
# The main thread may go on this long until it waits for another rank. In an update it has longer.
_SECONDS, MAX_SECONDS = 3.0, 10.0
_POLL_SECONDS, _KERNEL_SECONDS = 0.01, 1.0

_is_held = threading.Event()


def with_save_note(exit_status: ExitStatus, note: str) -> ExitStatus:
    """A traceback stays last."""
    first, _, rest = exit_status.error.partition("\n")
    lines = (first, f"  {note}", rest) if first.endswith(":") and "failed" in first else (exit_status.error, note)
    return replace(exit_status, error="\n".join(lines)) if note else exit_status


def serve_last_save(channel: Connection, heartbeat: Heartbeat) -> None:
    """Call it on the main thread. The request on `channel` says whether the job has stood still for long."""
    signal.signal(_HOLD_SIGNAL, _hold)

    def serve() -> None:
        with suppress(EOFError, OSError):
            _save(heartbeat, has_stood_still=channel.recv())

    threading.Thread(target=serve, name="last save", daemon=True).start()


def _hold(*_: object) -> None:
    _is_held.set()
    while True:
        signal.pause()


def _waits_on_host(heartbeat: Heartbeat) -> bool:
    return bool(heartbeat.status.waiting_on_host) or heartbeat.waits_for_files


def _save(heartbeat: Heartbeat, has_stood_still: bool) -> None:
    status, started, stuck_at = heartbeat.status, time.monotonic(), None
    has_peers = os.environ["WORLD_SIZE"] != "1"
    while (last := LastStep.current) and not status.last_save and not has_stood_still:
        beats = status.beats if _waits_on_host(heartbeat) or status.waiting_on_device == 1 else None
        seconds = _SECONDS * has_peers if last.whole is Whole.ALWAYS else MAX_SECONDS
        if (beats is not None and beats == stuck_at) or time.monotonic() >= started + seconds:
            break
        stuck_at = beats
        time.sleep(_POLL_SECONDS)
    if not heartbeat.begin_last_save():
        return
    if last is None:
        return heartbeat.end_last_save()
    # Python runs the handler before the main thread's next line, and it never returns. So `whole` stays as it is.
    _thread.interrupt_main(_HOLD_SIGNAL)
    _is_held.wait(_POLL_SECONDS if status.is_waiting else _KERNEL_SECONDS)  # It may be inside a kernel.
    last.save(last.whole is Whole.ALWAYS or (last.whole is Whole.WHILE_WAITING and _waits_on_host(heartbeat)))
