"""`smoke=true`, in the workers. They run the job twice: a few steps with a save, and then a resume of it."""

from dataclasses import replace

import torch

from launcher.api.step_result import StepResult
from launcher.config.schema import Config
from launcher.training.duties.duty import Duty

UPDATES = 2  # in each of the two parts
VALIDATION_BATCHES = 2


def with_short_validation(config: Config) -> Config:
    batches = min(config.validate.batches or VALIDATION_BATCHES, VALIDATION_BATCHES)
    return replace(config, validate=replace(config.validate, batches=batches))


class SmokeLimit(Duty):
    """Ends the loop after a few updates. The run's length stays, so its schedule is that of the real run."""

    def __init__(self, phases: int) -> None:
        self._phases, self._updates = phases, 0
        self._seen: set[str] = set()

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        results = self.run.results
        # With fp16, the first steps are often skipped. They would leave the optimizer untried.
        self._updates += not all(each.skipped for each in results.values())
        self._seen.update(results)
        # A phase with `every=5` first runs in step 5.
        if self._updates >= UPDATES and (len(self._seen) == self._phases or self._updates >= 10 * UPDATES):
            self.run.limit = "smoke"
