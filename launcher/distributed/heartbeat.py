"""What a rank is doing, kept in memory that its launcher can read."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

# The value of `waiting_on_device` while the driver has not answered the question.
NO_ANSWER = -1
# The values of `last_save`, which is the save after a fault.
BEGUN, SYNCING, ENDED = 1, 2, 3


def not_saved(why: str) -> str:
    return f"The last whole step is not saved, because {why}. The run goes back to its last checkpoint."


class RankStatus(ctypes.Structure):
    """The fields that a worker and its agent share. The agent writes the last two, and the worker the rest."""

    beats: int  # grows whenever the rank makes progress
    waiting_on_host: int  # the main thread is blocked until other ranks arrive
    waiting_on_device: int  # the GPU has done its own work, and is in a collective; or NO_ANSWER
    long_timeout: int  # above 0 during work that `startup_timeout` limits, and `timeout` does not
    compiling: int
    training: int  # there is trained state that a stop should save
    stepped: int  # this process has finished a step with a full batch, or two steps
    debugging: int  # above 0 while the rank is at a breakpoint
    has_joined: int  # a script has joined a process group with other ranks
    last_save: int
    saved_step: int  # its result, if there was a step to save
    why_not_saved: bytes
    stop_signal: int
    stop_sent: int  # the agent has sent that signal to a script

    _fields_: ClassVar[Any] = [
        (name, ctypes.c_int64 if kind is int else ctypes.c_char * 512)
        for name, kind in __annotations__.items()
        if name != "_fields_"
    ]

    @property
    def is_waiting(self) -> bool:
        """Whether the rank waits for other ranks, or may. A hang is blamed on a rank that does not."""
        return bool(self.waiting_on_host or self.waiting_on_device)

    @property
    def may_be_behind(self) -> bool:
        """Whether it is not known that the rank waits. This decides if all ranks seem to wait."""
        return not self.waiting_on_host and self.waiting_on_device != 1

    @property
    def has_long_timeout(self) -> bool:
        return bool(self.long_timeout or self.compiling)

    @property
    def last_save_note(self) -> str:
        """For the user. It is empty if the last checkpoint has the last whole step."""
        if self.saved_step:
            return f"Step {self.saved_step} is saved."
        return not_saved(self.why_not_saved.decode(errors="replace")) if self.why_not_saved else ""

    def request_stop(self, number: int) -> None:
        """Asks the rank to save and stop. The first signal is the one that counts."""
        self.stop_signal = self.stop_signal or number


class HostWait:
    """A context for code that blocks until other ranks arrive. `seconds` is the total time spent in it."""

    def __init__(self, status: RankStatus) -> None:
        self._status = status
        self._since = 0.0
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._status.waiting_on_host = 1
        self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._since
        self._status.waiting_on_host = 0
        self._status.beats += 1


class Heartbeat:
    """A worker's side of its `RankStatus`."""

    def __init__(self, status: RankStatus | None = None) -> None:
        self.status = RankStatus() if status is None else status
        self.waiting = HostWait(self.status)
        self.waits_for_files = False  # The main thread waits for a checkpoint's writer, which may wait for other ranks.
        self._last_save = threading.Lock()

    def begin_last_save(self) -> bool:
        """True for the first thread that calls it."""
        if is_first := self._last_save.acquire(blocking=False):
            self.status.last_save = BEGUN
        return is_first

    def end_last_save(self) -> None:
        self.status.last_save = ENDED

    def beat(self) -> None:
        self.status.beats += 1

    @property
    def stop_signal(self) -> int:
        return self.status.stop_signal

    @contextmanager
    def long_timeout(self) -> Iterator[None]:
        """Marks work that `startup_timeout` limits, and `timeout` does not."""
        self.status.long_timeout += 1
        try:
            yield
        finally:
            self.beat()
            self.status.long_timeout -= 1
