"""`objective` and `early_stop.patience`."""

import math
from dataclasses import asdict
from typing import Any

import torch

from launcher.config.schema import Objective
from launcher.training.callbacks.base import Callback


class EarlyStopping(Callback):
    """Tracks the best value of the objective, and ends the run after `patience` validations without a better one."""

    def __init__(self, objective: Objective, patience: int | None) -> None:
        self._objective, self._patience = objective, patience or math.inf

    def on_start(self, model: torch.nn.Module) -> None:
        state = self.progress.state
        if state.objective != asdict(self._objective):
            # The best value of another objective says nothing about this one.
            state.objective = asdict(self._objective)
            state.best, state.best_step, state.validations_since_best = None, None, 0
        self.progress.out_of_patience = state.validations_since_best >= self._patience

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        progress, state, value = self.progress, self.progress.state, metrics.get(self._objective.metric)
        if value is not None and math.isfinite(value) and self._objective.prefers(value, state.best):
            state.best, state.best_step, state.validations_since_best = value, progress.step, 0
            progress.save_requested = True
        elif progress.validation_is_scheduled:
            state.validations_since_best += 1
        progress.out_of_patience = state.validations_since_best >= self._patience

    def on_end(self, model: torch.nn.Module) -> None:
        if self.progress.out_of_patience and self.progress.rank == 0:
            print(f"Stopping early: {self._objective.metric} was best at step {self.progress.state.best_step}.")
