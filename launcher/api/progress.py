"""What a recipe or a callback can read about its run, and ask of it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api.run_state import RunState
from launcher.errors import TrainingError

if TYPE_CHECKING:
    import torch

    from launcher.api.step_result import StepResult

# A process runs one job at a time. This is not kept in the recipe, whose attributes are the user's to save or pickle.
_current: RunState | None = None


def start_run() -> RunState:
    """A new state, which is what `self.progress` shows from now on."""
    global _current
    _current = RunState()
    return _current


def current_run() -> RunState:
    return _current or start_run()


def current_progress() -> Progress:
    if _current is None:
        raise AttributeError("self.progress is not there yet in __init__, or outside a job. Use it in on_start.")
    return Progress(_current)


class Progress:
    """Where the run stands. Apart from `rank`, it is the same on all ranks. It is `self.progress` in a callback."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    @property
    def _view(self) -> RunState:
        self._run.was_used = True
        return self._run

    def __deepcopy__(self, memo: dict[int, Any]) -> Progress:
        return self

    def __repr__(self) -> str:
        return f"Progress(step={self.step}, epoch={self.epoch}, total_steps={self.total_steps}, rank={self.rank})"

    @property
    def step(self) -> int:
        """The running step, from 1. Between steps it is the last one that ended, and 0 before the first."""
        return self._view.step

    @property
    def epoch(self) -> int:
        """The epoch of that step, from 0."""
        return self._view.epoch

    @property
    def total_steps(self) -> int | None:
        """None if the run's length is not known, as for epochs of a stream."""
        return self._view.total_steps

    @property
    def run_dir(self) -> Path:
        return self._view.run_dir

    @property
    def rank(self) -> int:
        return self._view.rank

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers by the names of their phases. A recipe without `phases` has the one phase "main".

        Those of a list are `NAME.0`, `NAME.1` and so on.
        """
        engine = self._view.engine()
        return engine.optimizers if engine else {}

    @property
    def results(self) -> dict[str, StepResult]:
        """The result of each phase that ran in the last step that ended."""
        return dict(self._view.results)

    def stop(self) -> None:
        """Ends the run after this step, as completed. One rank's call is enough."""
        self._view.stop_called = True

    def log(self, name: str, value: Any) -> None:
        """Records a number, a text, an image or a histogram's values at this step. The value of rank 0 counts."""
        self._view.log(name, value)

    def full_weights(self) -> dict[str, torch.Tensor]:
        """A copy of the model's `state_dict` as whole tensors, with floats in fp32."""
        if (engine := self._view.engine()) is None:
            raise TrainingError("progress.full_weights() was called before the model was ready. Call it in a hook.")
        weights = engine.whole_weights()
        return {name: weights.pop(name).clone() for name in list(weights)}
