"""Reading a Determined experiment file, in its old and new spellings, as a config layer."""

import math
from pathlib import Path
from typing import Any

from launcher.config.arguments import recipe_arguments
from launcher.config.determined.search import DeterminedSearch, read_search
from launcher.config.schema import flatten
from launcher.config.tree.layers import Tree, merge, nest
from launcher.config.yaml_file import read_yaml
from launcher.errors import refusal

# Determined once counted lengths and periods in steps of this many batches, unless the file says otherwise.
BATCHES_PER_STEP = 100

_RENAMED = {
    "resources.slots_per_trial": "slots",
    "optimizations.aggregation_frequency": "aggregation_frequency",
    "optimizations.average_aggregated_gradients": "average_aggregated_gradients",
    "optimizations.mixed_precision": "amp.level",
    "optimizations.tensor_fusion_threshold": "bucket_mb",
    "reproducibility.experiment_seed": "seed",
    "checkpoint_storage.save_trial_latest": "checkpoint.keep",
    "max_restarts": "max_restarts",
}
_HYPERPARAMETERS = {
    "global_batch_size": "global_batch_size",
    "learning_rate": "optimizer.lr",
    "lr": "optimizer.lr",
    "momentum": "optimizer.momentum",
    "weight_decay": "optimizer.weight_decay",
}
_RANGES, _UNITS = ("categorical", "int", "double", "log"), ("batches", "records", "epochs")
_PERIODS = {"min_validation_period": "validate.every", "min_checkpoint_period": "checkpoint.every"}

NATIVE_PARALLEL = (
    "native_parallel=true",
    "Native parallel is DataParallel in one process, but here every slot is a separate process.",
    "Set it to false; the slots then train through distributed data parallelism.",
)


def import_experiment(
    path: Path, chosen: Tree, typed: dict[str, Any], notes: list[str]
) -> tuple[Tree, DeterminedSearch | None]:
    """The file's settings for the recipe in `chosen`, and its search if it has one.

    Keys in `typed` were set on the command line, which wins.
    """
    experiment = read_yaml(path)
    if not experiment:
        raise refusal(f"determined={path}", "The file is empty.", "Give an experiment's config.")
    hyperparameters = experiment.pop("hyperparameters", None) or {}
    if not isinstance(hyperparameters, dict):
        raise refusal(str(path), "Its hyperparameters are not `name: value` lines.", "Correct the file.")
    unread = {key: value for key, value in flatten(experiment).items() if value is not None}
    if unread.pop("resources.native_parallel", False):
        raise refusal(*NATIVE_PARALLEL)
    settings: dict[str, Any] = {"rules": "determined"}
    settings |= {ours: unread.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in unread}
    if unread.pop("optimizations.gradient_compression", False):
        settings["gradient_compression"] = "fp16"
    if "searcher.metric" in unread:
        settings["objective.metric"] = (
            str(unread.pop("searcher.metric")).removeprefix("validation_").removeprefix("val_")
        )
        settings["objective.mode"] = "min" if unread.pop("searcher.smaller_is_better", True) else "max"

    searched, own = {}, recipe_arguments(chosen.get("recipe", {}))
    for name, value in hyperparameters.items():
        key = f"recipe.{name}" if name in own and name != "global_batch_size" else _HYPERPARAMETERS.get(name)
        kind = value.get("type") if isinstance(value, dict) else None
        if key is None and kind in _RANGES:
            why = "The recipe has no such argument, so the search would leave it out."
            raise refusal(f"hyperparameters.{name} in {path}", why, "Add it to the recipe's constructor, or remove it.")
        if key is None:
            unread[f"hyperparameters.{name}"] = value
        elif kind is None or kind == "const":
            settings[key] = value["val"] if kind and "val" in value else value
        else:
            searched[key] = value
    # Determined's older files count the length and the budget in steps.
    if "searcher.target_trial_steps" in unread:
        unread["searcher.max_steps"] = unread.pop("searcher.target_trial_steps")
    # Its newer files name the unit in `time_metric`, which may be any value that the trial's code reports.
    if "searcher.max_time" in unread and unread.get("searcher.time_metric") in _UNITS:
        unread[f"searcher.max_length.{unread.pop('searcher.time_metric')}"] = unread.pop("searcher.max_time")
    lengths = [value for key, value in unread.items() if key.startswith(("searcher.max_steps", "searcher.max_length"))]
    settings |= _lengths(path, unread, typed.get("global_batch_size", settings.get("global_batch_size", 64)))
    has_length = any(key.startswith("max_length") for key in (*typed, *settings))
    for key in unread:
        if key.startswith(("searcher.max_time", "searcher.max_length")) and not has_length:
            why = "The length's unit is not batches, records or epochs."
            raise refusal(f"{key} in {path}", why, "Give the length, as in max_length.steps=1000.")

    search = None
    if searched:
        length = next((int(value) for value in lengths if str(value).isdecimal()), None)
        search = read_search(path, searched, unread, length, typed.get("seed", settings.get("seed")), notes)
    ignored = [key for key in unread if (key, unread[key]) != ("searcher.name", "single")]
    if ignored:
        notes.append(f"Ignoring these keys of {path.name}: {', '.join(ignored)}.")
    layer: Tree = {}
    for key, value in settings.items():
        layer = merge(layer, nest(key, value))
    return layer, search


def _lengths(path: Path, unread: dict[str, Any], batch_size: Any) -> dict[str, Any]:
    def take(key: str, default: int | None = None) -> Any:
        value = unread.pop(key, default)
        value = int(value) if isinstance(value, str) and value.isdecimal() else value
        if value is not None and (type(value) is not int or value < 0):
            raise refusal(
                f"{key}: {value} in {path}", "It must be a whole number, 0 or more.", "Use a number such as 100."
            )
        return value

    settings: dict[str, Any] = {}
    step = take("batches_per_step", BATCHES_PER_STEP)
    if (steps := take("searcher.max_steps")) is not None:
        settings["max_length.batches"] = steps * step
    if (batches := take("searcher.max_length")) is not None:
        settings["max_length.batches"] = batches
    for unit in _UNITS:
        if (amount := take(f"searcher.max_length.{unit}")) is not None:
            settings[f"max_length.{unit}"] = amount
    for theirs, ours in _PERIODS.items():
        # Determined writes a period of 0 for "never".
        if steps := take(theirs):
            settings[ours] = f"{steps * step}batches"
        if (records := take(f"{theirs}.records")) and isinstance(batch_size, int) and batch_size > 0:
            settings[ours] = f"{math.ceil(records / batch_size)}batches"
        for unit in ("batches", "epochs"):
            if amount := take(f"{theirs}.{unit}"):
                settings[ours] = f"{amount}{unit}"
    return settings
