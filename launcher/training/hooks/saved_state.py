"""The recipe's and the callbacks' state in a checkpoint, and whether `progress.stop()` has ended the run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from launcher.api.recipe import Recipe
from launcher.api.run_state import RunState
from launcher.config.schema import Config


def hook_state(run: RunState, config: Config) -> dict[str, Any]:
    """Entries for this rank's part of a checkpoint. The keys are stored there."""
    callbacks = run.callbacks.items()
    states = {name: {"class": type(each).__name__, "state": each.state_dict()} for name, each in callbacks}
    return ({"callbacks": states} if states else {}) | (
        {"stopped": _stop_conditions(config)} if run.stop_requested else {}
    )


def load_hook_state(
    recipe: Recipe, run: RunState, saved: Mapping[str, Any], config: Config, note: Callable[[str], None]
) -> None:
    """The recipe gets its state, and so does each callback of the same name and class. Others start as built."""
    if saved["recipe"]:
        recipe.load_state_dict(saved["recipe"])
    for name, entry in saved.get("callbacks", {}).items():
        callback = run.callbacks.get(name)
        if not entry["state"]:
            continue
        if callback is not None and type(callback).__name__ == entry["class"]:
            callback.load_state_dict(entry["state"])
        else:
            note(
                f"The checkpoint has the state of the callback {name}, a {entry['class']}, which this run no longer "
                "has. Later checkpoints will not have that state."
            )
    run.stop_called |= saved.get("stopped") == _stop_conditions(config)


def _stop_conditions(config: Config) -> dict[str, Any]:
    """A run that `progress.stop()` has ended stays ended for as long as these are the same."""
    return {"max_length": asdict(config.max_length), "callbacks": sorted(config.callbacks)}
