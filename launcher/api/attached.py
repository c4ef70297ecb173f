"""What belongs to a recipe during a job: its callbacks, and the progress that it shares with them."""

import os
import weakref
from dataclasses import dataclass, field

from launcher.api.callback import Callback
from launcher.api.progress import Progress, RunView
from launcher.api.recipe import Recipe
from launcher.api.recognition import has_own_progress


@dataclass
class Attached:
    """It is kept outside the recipe, whose `state_dict` may return all of its attributes."""

    view: RunView = field(default_factory=lambda: RunView(rank=int(os.environ.get("RANK", 0))))
    callbacks: dict[str, Callback] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._progress = Progress(self.view)

    def share_progress(self, callback: Callback) -> None:
        """It is set on the class, so `vars(callback)` stays as it is. A process runs one job at a time."""
        if not has_own_progress(callback):
            type(callback).progress = self._progress


_BY_RECIPE_ID: dict[int, Attached] = {}


def attached_to(recipe: Recipe) -> Attached:
    """The first call gives the recipe its `progress`."""
    if id(recipe) not in _BY_RECIPE_ID:
        _BY_RECIPE_ID[id(recipe)] = attached = Attached()
        weakref.finalize(recipe, _BY_RECIPE_ID.pop, id(recipe)).atexit = False
        attached.share_progress(recipe)
    return _BY_RECIPE_ID[id(recipe)]
