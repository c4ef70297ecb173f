"""What a recipe or a callback can read about its run, and ask of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from launcher.errors import TrainingError

if TYPE_CHECKING:
    import torch

    from launcher.api.step_result import StepResult
    from launcher.runs.ownership import FolderToken


class RunningEngine(Protocol):
    """What a `Progress` asks of the engine."""

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]: ...

    def whole_weights(self) -> dict[str, torch.Tensor]: ...


@dataclass
class RunView:
    """The launcher's side of a `Progress`. The defaults describe a job that has not started to train."""

    rank: int = 0
    step: int = 0
    epoch: int = 0
    total_steps: int | None = None
    results: dict[str, StepResult] = field(default_factory=dict)
    stop_requested: bool = False  # on this rank
    was_used: bool = False  # A CUDA graph cannot replay a pass that uses its progress.
    folder: FolderToken | str = "."
    log: Callable[[str, Any], None] = lambda name, value: None
    # A weak reference. The engine holds the recipe, which must be freed at the end so that its files are closed.
    engine: Callable[[], RunningEngine | None] = lambda: None
    model: Callable[[], torch.nn.Module | None] = lambda: None  # weak too, and set before there is an engine


class Progress:
    """Where the run stands. Apart from `rank`, it is the same on all ranks. It is `self.progress` in a callback."""

    def __init__(self, view: RunView) -> None:
        self._run = view

    @property
    def _view(self) -> RunView:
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
        folder = self._view.folder
        return Path(folder) if isinstance(folder, str) else folder.locate()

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
        self._view.stop_requested = True

    def log(self, name: str, value: Any) -> None:
        """Records a number, a text, an image or a histogram's values at this step. The value of rank 0 counts."""
        self._view.log(name, value)

    def full_weights(self) -> dict[str, torch.Tensor]:
        """A copy of the model's `state_dict` as whole tensors, with floats in fp32."""
        if (engine := self._view.engine()) is None:
            raise TrainingError("progress.full_weights() was called before the model was ready. Call it in a hook.")
        weights = engine.whole_weights()
        return {name: weights.pop(name).clone() for name in list(weights)}
