"""`profile=true`."""

from contextlib import ExitStack

import torch

from launcher.api.step_result import StepResult
from launcher.training.duties.duty import Duty

_TRACED_STEPS = 5


class Profiler(Duty):
    """Writes a Chrome trace of a few steps for each rank. `stack` ends the profiler, also after an error."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def on_start(self, model: torch.nn.Module) -> None:
        run = self.run
        name = f"profile/rank-{run.rank}.json"
        (run.run_dir / name).parent.mkdir(exist_ok=True)
        # The first two steps are not typical. They are left out, unless the run has no others.
        skip = int(run.total_steps is None or run.total_steps - run.step > 2)
        profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=skip, warmup=skip, active=_TRACED_STEPS, repeat=1),
            on_trace_ready=lambda finished: finished.export_chrome_trace(str(run.run_dir / name)),
            acc_events=True,
        )
        self._profiler = self._stack.enter_context(profiler)

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._profiler.step()
