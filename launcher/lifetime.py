"""Stop signals, Ctrl-Z, and ending a process when its parent ends."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
# A wrapper such as `timeout` forwards a signal that its whole process group also gets, so the signal arrives twice.
# Within this time it counts once, and not as a second Ctrl-C.
_DUPLICATE_SECONDS = 0.05


def die_with_parent(enabled: bool = True) -> None:
    """On Linux, makes the kernel kill this process, even if it is frozen, when the thread that started it ends."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL) if enabled else 0)
        if os.getppid() != parent:
            os._exit(1)


def signal_main_thread(pid: int, number: int) -> None:
    """Signals the main thread of `pid`. In a stopped process, `os.kill` would reach whichever thread wakes first."""
    send = getattr(ctypes.CDLL(None), "tgkill", None)
    with suppress(OSError):
        send(pid, pid, int(number)) if send else os.kill(pid, number)


def active_stop_signals() -> list[signal.Signals]:
    """The stop signals that this process should handle. Under `nohup`, SIGHUP stays ignored."""
    return [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def holding_stops() -> Iterator[None]:
    """Blocks the stop signals. A process started inside inherits that, so they cannot kill it before it is ready."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def catching_stops(receive: Callable[[int], None]) -> Iterator[None]:
    """Calls `receive` for each stop signal. Outside the main thread it does nothing, since Python cannot catch them."""
    numbers = active_stop_signals() if threading.current_thread() is threading.main_thread() else ()
    last: dict[int, float] = {}

    def handle(number: int, _: object) -> None:
        if time.monotonic() - last.get(number, -math.inf) > _DUPLICATE_SECONDS:
            receive(number)
        last[number] = time.monotonic()

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def passing_on_ctrl_z(set_paused: Callable[[bool], None]) -> Iterator[None]:
    """Calls `set_paused(True)` before Ctrl-Z suspends this process, and `set_paused(False)` when it goes on."""

    def suspend(*_: object) -> None:
        set_paused(True)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        # This returns after `fg` or `bg`. If no shell could continue this process, the kernel does not suspend it.
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)
        set_paused(False)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
