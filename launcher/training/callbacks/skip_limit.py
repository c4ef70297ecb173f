"""`amp.max_skips`."""

import torch

from launcher.training.callbacks.base import Callback
from launcher.training.engine import Engine
from launcher.training.step import StepResult


class SkipLimit(Callback):
    """Fails the run, with a diagnosis, once too many steps in a row were skipped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._engine.overflows.check(self.progress.data, self.progress.results)
