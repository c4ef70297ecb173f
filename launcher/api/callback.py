"""The base class of a user's callbacks, and of recipes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from launcher.api.progress import Progress, current_progress
from launcher.errors import refusal

if TYPE_CHECKING:
    from launcher.api.step_result import StepResult

HOOKS = ("on_start", "before_step", "after_step", "after_validation", "on_end")


class Callback:
    """Code that runs on every rank at fixed points of a run. Override the hooks that you need.

    A hook sees the current weights, and a change that it makes to them in place lasts.
    """

    @property
    def progress(self) -> Progress:
        """Where the run stands. It is not there yet in `__init__`."""
        return current_progress()

    @progress.setter
    def progress(self, value: object) -> None:
        why = "That is the launcher's attribute, which tells where the run stands."
        raise refusal(f"{type(self).__name__} sets self.progress", why, "Give your attribute another name.")

    def on_start(self, model: Any) -> None:
        """Called before the first step. After a resume it is called again, after `load_state_dict`."""

    def before_step(self, model: Any) -> None:
        """Called before each step."""

    def after_step(self, model: Any, result: StepResult) -> None:
        """Called after each step, also a skipped one. With several phases, `result` is that of the last."""

    def after_validation(self, model: Any, metrics: dict[str, Any]) -> None:
        """Called after each validation. The model has its training weights again, and not their EMA."""

    def on_end(self, model: Any) -> None:
        """Called when the run completes, after its last checkpoint. It is not called after a signal or an error."""

    def state_dict(self) -> dict[str, Any]:
        """State to keep in checkpoints: tensors, arrays, numbers, strings, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
