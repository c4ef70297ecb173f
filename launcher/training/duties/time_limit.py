"""`max_time`."""

import time
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.distributed.context import Context
from launcher.training.state import Callback


class TimeLimit(Callback):
    """Ends the run after the step in which its time is up. `used` are the seconds that the checkpoint has counted."""

    def __init__(self, seconds: float, used: float, context: Context) -> None:
        self._seconds, self._used, self._context = seconds, used, context

    def on_start(self, model: torch.nn.Module) -> None:
        self.progress.deadline = time.monotonic() + self._seconds - self._used
        self._end_if(self._context.run_on_rank_0(lambda: self._used >= self._seconds))

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._end_if(self.progress.flags.out_of_time)

    def _end_if(self, out_of_time: bool) -> None:
        if out_of_time and self.progress.step != self.progress.total_steps:
            self.progress.limit = "max_time"

    def on_end(self, model: torch.nn.Module) -> None:
        progress = self.progress
        if progress.limit == "max_time" and progress.rank == 0 and not progress.stop_signal:
            print(f"max_time ended the run at step {progress.step}. To train on, resume with a larger max_time.")

    def state(self) -> dict[str, Any]:
        """The key is stored in checkpoints."""
        return {"seconds": time.monotonic() - self.progress.deadline + self._seconds}
