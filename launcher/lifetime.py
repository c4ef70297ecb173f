"""Stop signals, and tying a process's life to its parent's."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
# A wrapper such as `timeout` passes on a signal that the whole process group gets too. That is no second Ctrl-C.
_ECHO_SECONDS = 0.05


def die_with_parent(enabled: bool = True) -> None:
    """On Linux, has the kernel kill this process, even a frozen one, when the thread that started it ends."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL) if enabled else 0)
        if os.getppid() != parent:
            os._exit(1)


def signal_main_thread(pid: int, number: int) -> None:
    """A signal to a stopped process would go to whichever thread wakes first, while the main thread runs on."""
    send = getattr(ctypes.CDLL(None), "tgkill", None)
    with suppress(OSError):
        send(pid, pid, int(number)) if send else os.kill(pid, number)


@contextmanager
def holding_stops() -> Iterator[None]:
    """A process started in here begins with the stop signals blocked, so none can kill it before it is ready."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def catching_stops(receive: Callable[[int], None]) -> Iterator[None]:
    """Hands stop signals to `receive`. Only the main thread can, so elsewhere they stay the program's own affair."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    last: dict[int, float] = {}

    def handle(number: int, _: object) -> None:
        if time.monotonic() - last.get(number, -math.inf) > _ECHO_SECONDS:
            receive(number)
        last[number] = time.monotonic()

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
