"""Calling the hooks of a recipe and its callbacks, for the loop, the comparer and `ops`."""

from collections.abc import Callable
from typing import Any

from launcher.api.attached import attached_to
from launcher.api.callback import HOOKS
from launcher.api.recipe import Recipe
from launcher.api.recognition import hooks_of, methods_with_other_arguments, usage
from launcher.api.step_result import StepResult
from launcher.data.batches import StepData
from launcher.data.seeding import derive_seed, seed_generators
from launcher.engine.engine import Engine


class HookCaller:
    """Calls the recipe's hook first, and then those of the callbacks. All ranks must make the same calls."""

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        attached = attached_to(recipe)
        self._engine, self.view = engine, attached.view
        self._hooks: dict[str, list[tuple[str, Callable[..., Any]]]] = {hook: [] for hook in HOOKS}
        owners = {"the recipe": recipe} | {f"the callback {name}": each for name, each in attached.callbacks.items()}
        for owner, callback in owners.items():
            for hook, method in hooks_of(callback).items():
                self._hooks[hook].append((owner, method))
        for hook in methods_with_other_arguments(recipe):
            kind = type(recipe).__name__
            engine.context.note(f"{kind}.{hook} is not called as a hook. To make it one, define it as {usage(hook)}.")
        self.running: str | None = None  # names the hook that is running, or that has raised

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def before_step(self, step: StepData) -> None:
        self.view.step, self.view.epoch = step.number, step.epoch
        self.call("before_step")

    def after_step(self, results: dict[str, StepResult]) -> None:
        self.view.results = results
        self.call("after_step", next(reversed(results.values())))

    def call(self, hook: str, *arguments: Any) -> None:
        if not self._hooks[hook]:
            return
        engine, context = self._engine, self._engine.context
        with engine.exposing_weights():
            for owner, method in self._hooks[hook]:
                self.running = f"{hook} of {owner}"
                # Its draws depend neither on the rank, nor on which other callbacks there are.
                seed_generators(derive_seed(engine.settings.seed, hook, owner, self.view.step), context.device)
                method(engine.model, *arguments)
                engine.wait_for_passes()
                context.heartbeat.beat()
        self.running = None
