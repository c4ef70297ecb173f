"""The base class of the built-in callbacks."""

from launcher.api.callback import Callback
from launcher.api.run_state import RunState


class Duty(Callback):
    """A built-in callback. It has the whole state of the run, where a user's callback has `progress`."""

    run: RunState  # The loop sets it.

    def after_all_hooks(self) -> None:
        """The place for a collective after a step. If a rank is lost here, the others can still save the step."""

    def after_loop(self) -> None:
        """Called when the run completes or stops, before its last save. It is not called after an error."""
