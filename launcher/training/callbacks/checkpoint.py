"""`checkpoint.every`."""

from dataclasses import asdict

import torch

from launcher.checkpoint.manager import Checkpoints, RankState
from launcher.data.step_loader import StepLoader
from launcher.runs.folder import METRICS
from launcher.training.callbacks.base import Callback
from launcher.training.callbacks.interval import Interval
from launcher.training.engine import Engine
from launcher.training.recipe import Recipe
from launcher.training.step import StepResult

# For a model with more bytes than this, the memory for the first save is prepared ahead of time.
_RESERVE_ABOVE_BYTES = 1 << 25


class Checkpointing(Callback):
    """Asks for a save when one is due, and makes it when the loop says so."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        engine: Engine,
        loader: StepLoader,
        recipe: Recipe,
        every: int | str | None,
        config_text: str,
    ) -> None:
        self._checkpoints, self._engine, self._loader, self._recipe = checkpoints, engine, loader, recipe
        self._config_text = config_text
        self.interval = Interval(every)
        is_large = sum(parameter.nbytes for parameter in engine.model.parameters()) > _RESERVE_ABOVE_BYTES
        self._should_reserve = every is not None and is_large

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        progress = self.progress
        self._checkpoints.raise_if_failed()
        # The size of the state is known once the optimizers have made their first update.
        if self._should_reserve and not any(each.skipped for each in progress.results.values()):
            self._checkpoints.reserve(self._engine.checkpoint_state({}))
            self._should_reserve = False
        if self.interval.is_due(progress.previous_position, progress.position, progress.flags.checkpoint_due):
            progress.save_requested = True

    def save(self) -> None:
        """Starts a save, which goes on in the background."""
        progress = self.progress
        self._checkpoints.save(progress.step, self._state, progress.state.best_step, self._config_text, [METRICS])
        self.interval.restart()

    def save_and_wait(self) -> None:
        self.save()
        self._checkpoints.wait()

    def _state(self) -> RankState:
        extra = {
            "loader": self._loader.state_dict(),
            "loop": asdict(self.progress.state),
            "recipe": self._recipe.state_dict(),
        }
        return self._engine.checkpoint_state(extra, self.progress.step)
