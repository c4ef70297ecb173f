"""`scheduler=plateau`, and any other scheduler that follows the objective."""

from typing import Any

import torch

from launcher.engine.engine import Engine
from launcher.training.duties.duty import Duty


class Plateau(Duty):
    """Gives each validation's metrics to the schedules."""

    def __init__(self, engine: Engine) -> None:
        self._schedules = engine.schedules

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        # The extra validation at the end of a run does not count, or a run would differ if it is extended later.
        for schedule in self._schedules if self.run.validation_is_scheduled else ():
            schedule.after_validation(metrics)
