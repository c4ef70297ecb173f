"""The callbacks' state in a checkpoint, and whether `progress.stop()` has ended the run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from launcher.api.attached import Attached
from launcher.config.schema import Config


def hook_state(attached: Attached, stopped: bool, config: Config) -> dict[str, Any]:
    """Entries for this rank's part of a checkpoint. The keys are stored there."""
    callbacks = attached.callbacks.items()
    states = {name: {"class": type(each).__name__, "state": each.state_dict()} for name, each in callbacks}
    return ({"callbacks": states} if states else {}) | ({"stopped": _stop_conditions(config)} if stopped else {})


def load_hook_state(attached: Attached, saved: Mapping[str, Any], config: Config, note: Callable[[str], None]) -> None:
    """A state goes to the callback of the same name and class. A callback without one starts as it was built."""
    for name, entry in saved.get("callbacks", {}).items():
        callback = attached.callbacks.get(name)
        if not entry["state"]:
            continue
        if callback is not None and type(callback).__name__ == entry["class"]:
            callback.load_state_dict(entry["state"])
        else:
            note(
                f"The checkpoint has the state of the callback {name}, a {entry['class']}, which this run no longer "
                "has. Later checkpoints will not have that state."
            )
    attached.view.stop_requested |= saved.get("stopped") == _stop_conditions(config)


def _stop_conditions(config: Config) -> dict[str, Any]:
    """A run that `progress.stop()` has ended stays ended for as long as these are the same."""
    return {"max_length": asdict(config.max_length), "callbacks": sorted(config.callbacks)}
