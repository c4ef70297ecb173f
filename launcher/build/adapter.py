"""A built-in recipe that runs the code of another trainer, which brings its own loaders and its own validation."""

from dataclasses import dataclass, field, replace
from typing import Any

from launcher.api.recipe import Recipe
from launcher.config.lightning import COMMAND
from launcher.config.schema import Config
from launcher.data.batches import StepData
from launcher.engine.engine import Engine
from launcher.errors import refusal


class Adapter(Recipe):
    """Its steps never take batches from two epochs."""

    def configure(self, config: Config) -> None:
        """Comes right after the recipe is built, in every process."""

    def settled(self, config: Config) -> Config:
        """The config for training, with the values that the data decide. It may be called again with its result."""
        return config

    def for_engine(self, config: Config) -> Config:
        """The settled config as the engine gets it. That one is not saved. The loss weights a step's batches itself."""
        return replace(config, average_aggregated_gradients=False)

    def before_reading(self, model: Any) -> None:
        """A hook between `on_start` and the reading of the first batch. What it changes is saved."""

    def validate(self, engine: Engine) -> dict[str, Any] | None:
        """In place of the launcher's validation, on the split that `dataset` gave last. None after a stop signal."""
        raise NotImplementedError


@dataclass
class RunningStep:
    """What an adapter keeps only within a step. No search for a recipe's state looks into the launcher's classes."""

    data: StepData | None = None
    passes: dict[int, Any] = field(default_factory=dict)  # by their offsets, so that one which runs again counts once


def settled(recipe: Recipe, config: Config) -> Config:
    return recipe.settled(config) if isinstance(recipe, Adapter) else config


def lightning_base(kind: type, name: str = "LightningModule") -> type | None:
    """That base class, from either of Lightning's packages. It imports neither."""
    ours = (base for base in kind.__mro__ if base.__module__.startswith(("lightning.", "pytorch_lightning.")))
    return next((base for base in ours if base.__name__ == name), None)


def refuse_lightning_module(given: Any) -> None:
    """For what `recipe=` names."""
    if lightning_base(kind := given if isinstance(given, type) else type(given)):
        raise refusal(f"the recipe {kind.__name__}", "That is a LightningModule.", f"Use {COMMAND}.")
