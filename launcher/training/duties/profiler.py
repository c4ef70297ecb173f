"""`profile=true`."""

from contextlib import ExitStack

import torch

from launcher.api.step_result import StepResult
from launcher.training.state import Callback

_TRACED_STEPS = 5


class Profiler(Callback):
    """Writes a Chrome trace of a few steps for each rank. `stack` ends the profiler, also after an error."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def on_start(self, model: torch.nn.Module) -> None:
        progress = self.progress
        name = f"profile/rank-{progress.rank}.json"
        (progress.run_dir / name).parent.mkdir(exist_ok=True)
        # The first two steps are not typical. They are left out, unless the run has no others.
        skip = int(progress.total_steps is None or progress.total_steps - progress.step > 2)
        profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=skip, warmup=skip, active=_TRACED_STEPS, repeat=1),
            on_trace_ready=lambda finished: finished.export_chrome_trace(str(progress.run_dir / name)),
            acc_events=True,
        )
        self._profiler = self._stack.enter_context(profiler)

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._profiler.step()
