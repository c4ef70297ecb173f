"""The place of the user's hooks in the built-in loop."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from launcher.api.recipe import Recipe
from launcher.api.step_result import StepResult
from launcher.build.kept_values import VALUES, KeptValues
from launcher.config.schema import Config
from launcher.data.recipe_data import RecipeData
from launcher.engine.engine import Engine
from launcher.errors import TrainingError
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty
from launcher.training.duties.timing import Timing
from launcher.training.hooks.caller import HookCaller
from launcher.training.hooks.first_start import CHANGED_AT_START
from launcher.training.hooks.log_writer import LogWriter
from launcher.training.hooks.saved_state import hook_state

_GOING_ON = "A resume trains on only with another max_length, or other callbacks."


class UserHooks(Duty):
    """The last of the loop's callbacks, so that the built-in ones see the weights that the step or validation had."""

    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        data: RecipeData,
        saved_values: Mapping[str, Any] | None,
        config: Config,
        timing: Timing,
        checkpointing: Checkpointing,
        stack: ExitStack,
    ) -> None:
        self._caller, self._context = HookCaller(recipe, engine), engine.context
        self._timing, self._checkpointing, self._stack = timing, checkpointing, stack
        self._data, self._saved_values = data, saved_values
        self._allow_lost_state = config.allow_lost_state
        checkpointing.more_state.append(lambda: self._state(recipe, config))
        self._log = LogWriter(self._context.note, stack)
        run = self._caller.run
        stack.callback(setattr, run, "log", run.log)  # The state outlives the run, and must not hold the recipe.
        stack.enter_context(self._explaining_errors())
        if self._context.rank == 0:
            run.log = torch.compiler.disable(self._add_to_log) if config.compile else self._add_to_log

    @property
    def runs_between_steps(self) -> bool:
        return any(map(self._caller.has, ("before_step", "after_step", "after_validation")))

    @property
    def kept(self) -> KeptValues:
        return self._kept

    def has(self, hook: str) -> bool:
        return self._caller.has(hook)

    def on_start(self, model: torch.nn.Module) -> None:
        self._kept, self._saved_values = self._caller.start(self._data, self._saved_values), None
        self._stack.callback(self._kept.close)
        self._kept.require_whole(self._allow_lost_state)
        if self._caller.has("on_start"):
            self._agree_on_stop()
            self.write_logged("start")
        self._timing.restart()

    def before_step(self, model: torch.nn.Module) -> None:
        self._caller.call("before_step")

    def after_step(self, model: torch.nn.Module, result: StepResult) -> None:
        self._kept.after_step()
        self._caller.call("after_step", result)
        self.write_logged("step")

    def after_validation(self, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
        with self._context.heartbeat.long_timeout():
            self._caller.call("after_validation", dict(metrics))
            self._agree_on_stop()  # Also without hooks, since summarize() may have called stop().
        self.write_logged("validation")
        if self._caller.has("after_validation"):
            self._checkpointing.forget_final_weights()
            self._timing.restart()

    def on_end(self, model: torch.nn.Module) -> None:
        """The last checkpoint comes first. So an error loses nothing, and a longer resume is not affected."""
        if self.run.stop_requested and self.run.rank == 0:
            print(f"progress.stop() ended the run at step {self.run.step}. {_GOING_ON}")
        if self._caller.has("on_end"):
            self._checkpointing.save_final()
            with self._context.heartbeat.long_timeout():
                self._caller.call("on_end")
            self._checkpointing.forget_final_weights()

    def write_logged(self, kind: str) -> None:
        if self._log.has_values:
            self._log.write(self.run.run_dir, kind, self.run.step)

    def _state(self, recipe: Recipe, config: Config) -> dict[str, Any]:
        """The keys are stored in checkpoints."""
        with self._kept.unseeded():
            own = recipe.state_dict()
            values = self._kept.state_dict() | {CHANGED_AT_START: self._caller.changed_at_start}
            return {"recipe": own, VALUES: values} | hook_state(self.run, config)

    def _add_to_log(self, name: str, value: Any) -> None:
        # The loss runs once per micro-batch. Its first value counts, since rank 0 has the first one on any slots.
        self._log.add(name, value, replace=self._caller.running is not None)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Adds to a hook's error where it was raised."""
        try:
            yield
        except Exception as error:
            if self._caller.running:
                note = f"That happened in {self._caller.running}, at step {self.run.step}. Correct it and resume."
                if isinstance(error, TrainingError):
                    raise TrainingError(f"{error}\n  {note}") from None
                vars(error).setdefault("__notes__", []).append(note)  # `add_note` needs Python 3.11.
            raise

    def _agree_on_stop(self) -> None:
        if self._context.sum([self.run.stop_called])[0]:
            self.run.stop_requested = True
