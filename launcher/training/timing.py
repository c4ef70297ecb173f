"""Where each rank's time goes, and the profiler's trace."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from launcher.distributed.context import Context
from launcher.runs.folder import Record

_TRACED_STEPS = 5


class Stopwatch:
    """Adds up data, compute and waiting between two lines of timing.jsonl. Validation and saving are left out."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._spent = [0.0, 0.0, 0.0]
        self._steps = self._examples = 0
        self.restart()

    def restart(self) -> None:
        self._last, self._waited = time.perf_counter(), self._context.heartbeat.waiting.seconds

    def loaded(self) -> None:
        self._book(0)

    def computed(self, examples: int) -> None:
        self._book(1)
        self._steps += 1
        self._examples += examples

    def _book(self, part: int) -> None:
        last, waited = self._last, self._waited
        self.restart()
        self._spent[part] += self._last - last - (self._waited - waited)
        self._spent[2] += self._waited - waited

    @property
    def seconds(self) -> float:
        return sum(self._spent)

    def collect(self, step: int) -> Record | None:
        """All ranks' times since the last call, which they must all make."""
        if not self._steps:
            return None
        rank, size = self._context.rank, self._context.size
        mine = [spent if place == rank else 0.0 for spent in self._spent for place in range(size)]
        times = [round(value, 6) for value in self._context.sum(mine)]
        record = {"step": step, "steps": self._steps, "examples": self._examples, "seconds": round(self.seconds, 6)}
        self._spent, self._steps, self._examples = [0.0, 0.0, 0.0], 0, 0
        return record | {"data": times[:size], "compute": times[size : 2 * size], "wait": times[2 * size :]}


@contextmanager
def tracing(folder: Path, rank: int, steps_left: int | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. The first two are not typical, and are passed over if others follow."""
    folder.mkdir(exist_ok=True)
    settle = int(steps_left is None or steps_left > 2)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=settle, warmup=settle, active=_TRACED_STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(folder / f"rank-{rank}.json")),
        acc_events=True,
    ) as profiler:
        yield profiler.step
