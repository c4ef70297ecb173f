"""Reading a Determined experiment file, in its old and new spellings, as a config layer."""

import math
import re
import shlex
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.config.arguments import recipe_arguments
from launcher.config.compose.layers import Tree, merge, nest
from launcher.config.compose.quoting import path_override
from launcher.config.schema import flatten, show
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
_PERIODS = {"min_validation_period": "validate.every", "min_checkpoint_period": "checkpoint.every"}

NATIVE_PARALLEL = (
    "native_parallel=true",
    "Native parallel is DataParallel in one process, but here every slot is a separate process.",
    "Set it to false; the slots then train through distributed data parallelism.",
)


def import_experiment(path: Path, chosen: Tree, typed: dict[str, Any], notes: list[str], words: list[str]) -> Tree:
    """The file's settings for the recipe in `chosen`. Keys in `typed` were set on the command line, which wins.

    `words` is that command line. A file that describes a search is refused, with the same command as a sweep.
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
        if key is None:
            unread[f"hyperparameters.{name}"] = value
        elif kind is None or kind == "const":
            settings[key] = value["val"] if kind and "val" in value else value
        elif key not in typed:
            searched[key] = value
    settings |= _lengths(path, unread, typed.get("global_batch_size", settings.get("global_batch_size", 64)))

    if searched:
        command = _sweep_command(path, searched, unread, words)
        raise refusal(f"determined={path}", "The file describes a search. Run it as a sweep.", f"Run: {command}")
    ignored = [key for key in unread if (key, unread[key]) != ("searcher.name", "single")]
    if ignored:
        notes.append(f"Ignoring these keys of {path.name}: {', '.join(ignored)}.")
    layer: Tree = {}
    for key, value in settings.items():
        layer = merge(layer, nest(key, value))
    return layer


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
    for unit in ("batches", "records", "epochs"):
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


def _sweep_command(path: Path, searched: dict[str, Tree], unread: dict[str, Any], typed: list[str]) -> str:
    grid = unread.get("searcher.name") == "grid"
    words = ["python", "-m", "launcher", "-m", *typed]
    if not any(word.lstrip("+").startswith("determined=") for word in typed):
        words.append(path_override("determined", path))
    if not grid and not any(word.startswith("hydra/sweeper=") for word in typed):
        words += ["hydra/sweeper=optuna", f"hydra.sweeper.n_trials={unread.get('searcher.max_trials', 16)}"]
    for key, space in searched.items():
        try:
            words.append(f"{key}={_space(space, grid)}")
        except (KeyError, TypeError, ValueError, ArithmeticError):
            fix = "Give it a type of const, categorical, int, double or log, with that type's fields."
            raise refusal(f"the hyperparameter for {key} in {path}", "Its range cannot be read.", fix) from None
    return shlex.join(words)


def _as_override(value: Any) -> str:
    """A value in Hydra's grammar. Text that Hydra would split, or read as another type, is put in quotes."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z][\w./-]*", value, re.I | re.A):
        return QuotedString(value, Quote.single).with_quotes()
    return show(value)


def _space(space: Tree, grid: bool) -> str:
    """A hyperparameter's range in Hydra's sweep grammar."""
    kind = space["type"]
    if kind == "categorical":
        values = ",".join(map(_as_override, space["vals"]))
        # choice() would drop the quotes, and read the text '1' as a number.
        return values if "'" in values else f"choice({values})"
    low, high = space["minval"], space["maxval"]

    def value(point: float) -> float:
        if kind == "log":
            return float(space.get("base", 10)) ** point
        return {"int": round(point), "double": float(point)}[kind]

    if grid:
        count = space["count"]
        points = [low + (high - low) * i / (count - 1) for i in range(count)] if count > 1 else [(low + high) / 2]
        return f"choice({','.join(dict.fromkeys(f'{value(point):.10g}' for point in points))})"
    interval = f"interval({value(low)},{value(high)})"
    return {"int": f"int({interval})", "double": interval, "log": f"tag(log,{interval})"}[kind]
