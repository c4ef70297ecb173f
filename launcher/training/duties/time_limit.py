"""`max_time`."""

import time
from typing import Any

import torch

from launcher.api.step_result import StepResult
from launcher.distributed.context import Context
from launcher.training.duties.duty import Duty


class TimeLimit(Duty):
    """Ends the run after the step in which its time is up. `used` are the seconds that the checkpoint has counted."""

    def __init__(self, seconds: float, used: float, context: Context) -> None:
        self._seconds, self._used, self._context = seconds, used, context

    def on_start(self, model: torch.nn.Module) -> None:
        self.run.deadline = time.monotonic() + self._seconds - self._used
        self._end_if(self._context.run_on_rank_0(lambda: self._used >= self._seconds))

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._end_if(self.run.flags.out_of_time)

    def _end_if(self, out_of_time: bool) -> None:
        if out_of_time and self.run.step != self.run.total_steps:
            self.run.limit = "max_time"

    def after_loop(self) -> None:
        run = self.run
        if run.limit == "max_time" and run.rank == 0 and not run.stop_signal:
            print(f"max_time ended the run at step {run.step}. To train on, resume with a larger max_time.")

    def state(self) -> dict[str, Any]:
        """The key is stored in checkpoints."""
        return {"seconds": time.monotonic() - self.run.deadline + self._seconds}
