"""A rank's signs of life, in cells that its launcher can read."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

BEATS, WAITING, PATIENT, SIGNAL, TRAINING, COMPILING, CELLS = range(7)


class Heartbeat:
    """`with pulse:` marks a wait for other ranks, so that a hang is blamed on the rank that is not waiting."""

    def __init__(self, cells: Any = None) -> None:
        self.cells = [0] * CELLS if cells is None else cells
        self.waited = 0.0
        self._since = 0.0

    def beat(self) -> None:
        self.cells[BEATS] += 1

    @property
    def stop_signal(self) -> int:
        return self.cells[SIGNAL]

    def __enter__(self) -> None:
        self.cells[WAITING] = 1
        self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.waited += time.perf_counter() - self._since
        self.cells[WAITING] = 0
        self.cells[BEATS] += 1

    @contextmanager
    def long_timeout(self) -> Iterator[None]:
        """Marks work that is under `startup_timeout`, not `timeout`."""
        self.cells[PATIENT] += 1
        try:
            yield
        finally:
            self.beat()
            self.cells[PATIENT] -= 1
