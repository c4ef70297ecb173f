"""The config of a job that runs a trained model: the run's own, with the user's overrides."""

import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import reduce
from pathlib import Path
from typing import Any

from launcher.config.cluster import Cluster
from launcher.config.compose.composer import Request, compose
from launcher.config.schema import Config, flatten, show
from launcher.config.secrets import differs_only_in_secrets, has_references, restore_typed_secrets
from launcher.config.targets import Given, source_file, split_target
from launcher.config.yaml_file import read_yaml
from launcher.errors import refusal
from launcher.launch.start import pack
from launcher.os_errors import refusing_os_errors
from launcher.runs.folder import CONFIG
from launcher.runs.resume import read_config

# The keys that can change what a trained model computes, or where. All others are for training only.
_EFFECTIVE = (
    *("slots", "device", "recipe", "env_set", "chdir", "amp", "tf32", "shard_model", "seed", "reproducible"),
    *("global_batch_size", "aggregation_frequency", "micro_batch_size", "micro_batch_tokens", "loader", "validate"),
    *("timeout", "startup_timeout", "simulated_memory_gb", "python_path", "slots_per_gpu", "allow_changed_data"),
    "allow_lost_state",
)


def is_effective(key: str) -> bool:
    return key.partition(".")[0] in _EFFECTIVE and key not in ("validate.every", "validate.at_start")


@refusing_os_errors()
def read_saved_config(run: Path) -> dict[str, Any]:
    """The values of the run's config.yaml, as they are written there."""
    if not (run / CONFIG).is_file():
        why = f"It has no {CONFIG}." if run.exists() else "There is no such folder."
        raise refusal(f"{run} is not a run", why, "Give a run's folder. For a sweep, give that of one of its jobs.")
    saved = read_yaml(run / CONFIG)
    if saved.get("script"):
        why = "It ran a script, so the launcher knows neither its model nor its data."
        raise refusal(f"{run} has no recipe", why, "Load the weights in your own script.")
    return restore_typed_secrets(saved, [run.parents[1] if run.parent.name == "checkpoints" else run])


def inference_config(run: Path, request: Request, warn: Callable[[str], None]) -> Config:
    """What is for training only has its default, so that no rule or missing package of training stands in the way."""
    _require_one_launcher(request.cluster)
    typed = [text.lstrip("+~").partition("=")[0] for text in request.overrides]
    typed += [key for layer in request.layers for key in layer]
    keys = {item.name for item in fields(Config)}
    if ignored := [key for key in typed if key.partition(".")[0] in keys and not is_effective(key)]:
        if "nodes" in ignored:
            _require_one_launcher(Cluster(nodes=2))
        warn(f"Nothing is trained; ignoring {', '.join(dict.fromkeys(ignored))}.")
    saved = read_saved_config(run)
    dropped = [f"~{key}" for key in keys if not is_effective(key) and key != "optimizer"]
    if not any(key in ("validate", "validate.batches") for key in typed):
        dropped.append("~validate")
    request = replace(
        request,
        overrides=[*request.overrides, *dropped],
        layers=[*request.layers, {"resume": str(run), "optimizer": "sgd"}],
    )
    # Choosing a class drops the arguments of the one before. But the same name means that the class has only moved.
    chosen, before = compose(request, check=False).config.recipe, saved.get("recipe") or {}
    if split_target(chosen["_target_"])[1] == split_target(str(before.get("_target_")))[1]:
        kept = {name: value for name, value in before.items() if name not in chosen}
        request = replace(request, layers=[*request.layers, {"recipe": kept}])
    _require_source(chosen["_target_"])
    config = compose(request).config
    trained, now = flatten(read_config(run)), flatten(config)
    for key, value in trained.items():
        is_given = any(key == each or key.startswith(f"{each}.") for each in typed if each != "recipe")
        if (
            is_effective(key)
            and has_references(value)
            and not is_given
            and not differs_only_in_secrets(key, value, now.get(key, value))
        ):
            why = "The environment gave it another value when the run was trained."
            raise refusal(f"{key}={show(value)}", why, f"Set the variable as it was, or give {key}=VALUE.")
    return replace(config, report=False)


def _require_one_launcher(cluster: Cluster) -> None:
    if cluster.rank is not None or (cluster.nodes or 1) > 1:
        what = f"{cluster.name} has started several processes" if cluster.name else "nodes"
        fix = "Start the command once, and choose the number of devices with slots=."
        raise refusal(what, "evaluate and predict start their own workers, on one node.", fix)


def _require_source(target: str) -> None:
    source, name = split_target(target)
    if source.endswith(".py") and not Path(source).is_file():
        raise refusal(f"recipe={target}", f"There is no file {source}.", f"If it has moved, add recipe=FILE.py:{name}.")


def class_from_this_process(target: str, folders: list[str]) -> bytes | None:
    """The pickled class of a recipe from a script or a notebook, which no worker can import. Otherwise None."""
    source, name = split_target(target)
    if source.endswith(".py") or (source != "__main__" and "<locals>" not in name and source_file(target, folders)):
        return None
    try:
        kind = reduce(getattr, name.split("."), sys.modules[source])
    except (KeyError, AttributeError):
        short = name.rpartition(".")[2]
        why = f"The run's recipe was defined in {source}, which cannot be imported here."
        fix = f"Add recipe=FILE.py:{short}. From Python, you can also give the object, as in recipe={short}(...)."
        raise refusal(f"recipe={target}", why, fix) from None
    return pack(Given(kind), kind)  # type: ignore[arg-type]
