"""Hydra's launcher for amp-launcher's slot pool. Every Hydra app imports this, so it must stay small."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SlotLauncher(Launcher):
    """The Hydra launcher that passes a sweep's jobs to the slot pool."""

    def __init__(self, max_jobs: int | None = None, fail_fast: bool = False) -> None:
        self.max_jobs, self.fail_fast = max_jobs, fail_fast

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep: Any = task_function
        if not hasattr(task_function, "launch"):
            raise TypeError("The slots launcher runs only the jobs of `python -m launcher -m`.")

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides, self.max_jobs, self.fail_fast)
