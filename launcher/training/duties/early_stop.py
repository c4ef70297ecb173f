"""`objective` and `early_stop.patience`."""

import math
from dataclasses import asdict
from typing import Any

import torch

from launcher.config.schema import Objective
from launcher.errors import nearest
from launcher.reporting.terminal import printable
from launcher.training.duties.duty import Duty


class EarlyStopping(Duty):
    """Tracks the best value of the objective, and ends the run after `patience` validations without a better one."""

    def __init__(self, objective: Objective, patience: int | None) -> None:
        self._objective, self._patience = objective, patience or math.inf

    def on_start(self, model: torch.nn.Module) -> None:
        state = self.run.loop
        if state.objective != asdict(self._objective):
            self._change_objective()
        self.run.out_of_patience = state.validations_since_best >= self._patience

    def _change_objective(self) -> None:
        """The other objective's best step is remembered: its checkpoint stays, and a resume can go back to it."""
        run, state, objective = self.run, self.run.loop, asdict(self._objective)
        known = next((each for each in state.earlier_bests if each["objective"] == objective), {})
        state.earlier_bests = [each for each in state.earlier_bests if each is not known]
        if state.best_step is not None:
            state.earlier_bests.append({"objective": state.objective, "best": state.best, "best_step": state.best_step})
        state.objective, state.validations_since_best = objective, 0
        state.best, state.best_step = known.get("best"), known.get("best_step")
        metric, last = self._objective.metric, state.validation
        if last and run.is_validated:
            self._take_if_best(last)
        if last and self._objective.name_in(last) not in last and run.rank == 0:
            guess = nearest(metric, last)
            print(
                f"objective.metric={printable(metric)}, but the run's last validation had no such metric."
                + (f" Did you mean {printable(guess)}?" if guess else "")
            )

    def _take_if_best(self, metrics: dict[str, Any]) -> bool:
        # If the weights of `validate.at_start` could be the best, that key would change when the run stops.
        if self.run.step == 0 and not self.run.should_stop:
            return False
        state, value = self.run.loop, metrics.get(self._objective.name_in(metrics))
        is_best = isinstance(value, int | float) and math.isfinite(value) and self._objective.prefers(value, state.best)
        if is_best:
            state.best, state.best_step, state.validations_since_best = value, self.run.step, 0
        return is_best

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        run, state = self.run, self.run.loop
        if self._take_if_best(metrics):
            run.save_requested = True
        elif run.validation_is_scheduled:
            state.validations_since_best += 1
        run.out_of_patience = state.validations_since_best >= self._patience

    def after_loop(self) -> None:
        if self.run.out_of_patience and self.run.rank == 0:
            state = self.run.loop
            metric = self._objective.name_in(state.validation or {})
            print(f"Stopping early: {printable(metric)} was best at step {state.best_step}.")
