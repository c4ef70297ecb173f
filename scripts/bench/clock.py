"""Timing steady steps from inside a tool's process, while the benchmark keeps all other processes still."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from launcher.engine.engine import Engine

# The files by which a process and the benchmark talk, in that order.
READY, GO, RESULT = "ready", "go", "result.json"

WARM_UP_STEPS = 14  # They compile, capture graphs and find a loss scale.
_SETTLING_STEPS = 10  # They use up the batches that loader workers have read during the wait.
_LAST_STEPS = 8  # They keep the loader workers busy until the timed steps end.
_LOSSES = 10


class Clock:
    """Times `repeats` stretches of `steps` steps, with a sync at both ends of each."""

    def __init__(self, steps: int, repeats: int) -> None:
        self._steps, self._step = steps, 0
        start = WARM_UP_STEPS + _SETTLING_STEPS
        self._marks = range(start, start + steps * repeats + 1, steps)
        self._times, self._losses = list[float](), list[Any]()
        self.total_steps = self._marks[-1] + _LAST_STEPS

    def end_step(self, loss: torch.Tensor | float) -> None:
        self._step += 1
        if self._step == 1 or 0 <= self._marks[-1] - self._step < _LOSSES:
            # The next replay of a graph overwrites its outputs.
            self._losses.append(loss.detach().clone() if isinstance(loss, torch.Tensor) else loss)
        if self._step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            self._file(READY).touch()
            while not self._file(GO).exists():
                time.sleep(0.05)
        if self._step in self._marks:
            torch.cuda.synchronize()
            self._times.append(time.perf_counter())
        if self._step == self._marks[-1]:
            self._write()

    def _write(self) -> None:
        first, *last = map(float, self._losses)
        stretches = zip(self._times, self._times[1:], strict=False)
        milliseconds = [1000 * (end - start) / self._steps for start, end in stretches]
        result = {"milliseconds": milliseconds, "first_loss": first, "last_loss": sum(last) / len(last)}
        self._file("partial").write_text(json.dumps(result))
        self._file("partial").rename(self._file(RESULT))

    def _file(self, name: str) -> Path:
        return Path(os.environ["BENCHMARK_FOLDER"], name)


def after_launcher_steps(function: Callable[[float], None]) -> None:
    """Calls `function(loss)` after each of the launcher's steps in this process.

    A recipe's own methods would change what is measured. With an `after_step` hook the launcher does not read ahead,
    and a `loss` that counts its calls cannot be replayed.
    """
    train_step = Engine.train_step

    def observed(*arguments: Any, **options: Any) -> Any:
        outcome = train_step(*arguments, **options)
        (result,) = outcome[1].values()
        assert result.loss is not None
        function(result.loss)
        return outcome

    Engine.train_step = observed  # type: ignore[method-assign]
