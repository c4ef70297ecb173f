"""Calling the hooks of a recipe and its callbacks, for the loop, the comparer and `ops`."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from launcher.api.callback import HOOKS
from launcher.api.progress import current_run
from launcher.api.recipe import Recipe, is_default
from launcher.build.adapter import Adapter
from launcher.build.kept_values import KeptValues
from launcher.data.recipe_data import RecipeData
from launcher.data.seeding import derive_seed, seed_generators
from launcher.engine.engine import Engine
from launcher.model.modes import undoing_eval
from launcher.training.hooks.first_start import CHANGED_AT_START, noting_changes, undoing_changes


class HookCaller:
    """Calls the recipe's hook first, and then those of the callbacks. All ranks must make the same calls."""

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._recipe, self._engine, self.run = recipe, engine, current_run()
        self._modules = list(engine.model.modules())
        self.kept: KeptValues | None = None  # from `start` on
        owners = {"the recipe": recipe} | {f"the callback {name}": each for name, each in self.run.callbacks.items()}
        self._hooks = {
            hook: [(owner, getattr(each, hook)) for owner, each in owners.items() if not is_default(each, hook)]
            for hook in HOOKS
        }
        self._hooks["before_reading"] = [("the recipe", recipe.before_reading)] if isinstance(recipe, Adapter) else []
        self.changed_at_start: dict[str, list[str]] = {}  # It is stored in checkpoints.
        self.running: str | None = None  # names the hook that is running, or that has raised

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def start(self, data: RecipeData, saved: Mapping[str, Any] | None = None) -> KeptValues:
        """Calls `on_start`. What changes from then on is state. `saved` is the entry of a checkpoint that has it."""
        self.changed_at_start = dict((saved or {}).get(CHANGED_AT_START, {}))
        for owner, method in self._hooks["on_start"]:
            watch = noting_changes if saved is None else undoing_changes
            with watch(self._engine, self.changed_at_start.setdefault(owner, [])):
                self._call("on_start", [(owner, method)])
        self._modules = list(self._engine.model.modules())
        self.kept = KeptValues(self._recipe, self._engine, [data.train, *(data.validation or {}).values()], saved)
        self.call("before_reading")
        return self.kept

    def call(self, hook: str, *arguments: Any) -> None:
        if self._hooks[hook]:
            self._call(hook, self._hooks[hook], *arguments)

    def _call(self, hook: str, methods: list[tuple[str, Any]], *arguments: Any) -> None:
        engine, context = self._engine, self._engine.context
        with engine.exposing_weights(hook == "after_step"), self.kept.unseeded() if self.kept else nullcontext():
            for owner, method in methods:
                self.running = f"{hook} of {owner}"
                # Its draws depend neither on the rank, nor on which other callbacks there are.
                seed_generators(derive_seed(engine.settings.seed, hook, owner, self.run.step), context.device)
                # Sampling code often leaves the model in eval mode. Right before a step, or in Lightning, it is meant.
                is_meant = hook == "before_step" or isinstance(self._recipe, Adapter)
                with nullcontext() if is_meant else undoing_eval(self._modules):
                    method(engine.model, *arguments)
                engine.wait_for_passes()
                context.heartbeat.beat()
        self.running = None
