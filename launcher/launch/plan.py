"""What a launcher hands down to its agent and workers."""

import pickle
from dataclasses import dataclass
from typing import Any

from launcher.config.schema import Config


@dataclass(frozen=True)
class Plan:
    """`task(recipe, config, team, *arguments)` is what each worker runs. It returns fields for the summary."""

    config: Config
    task: str = "launcher.training.run:run_recipe"
    arguments: tuple[Any, ...] = ()
    # A recipe or its class from Python. It stays packed until it reaches a process that may run the user's code.
    packed_recipe: bytes | None = None

    def given_recipe(self) -> Any:
        return None if self.packed_recipe is None else pickle.loads(self.packed_recipe)
