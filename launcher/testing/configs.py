"""Loading a config, and setters that return a changed copy. The rules are checked when the config is launched."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from launcher.config.cluster import Cluster
from launcher.config.compose.composer import compose
from launcher.config.determined.experiment import BATCHES_PER_STEP, NATIVE_PARALLEL
from launcher.config.rules import check_values
from launcher.config.schema import Config, flatten
from launcher.config.tree.layers import stack, without_derived_values
from launcher.config.typed import build_config
from launcher.config.yaml_file import read_yaml
from launcher.errors import Refusal, refusal
from launcher.launch.start import make_request

_DETERMINED_SECTIONS = {"hyperparameters", "searcher", "entrypoint", "resources", "optimizations"}


def load_config(path: str | os.PathLike[str] | None = None, /, *overrides: str, **settings: Any) -> Config:
    """Loads a config file or a Determined experiment file. Without a path, returns the default config.

    `overrides` are as on the command line, and `settings` are keys with Python values.
    """
    if isinstance(path, str) and "=" in path and not os.path.exists(path):
        overrides = (path, *overrides)
    elif path is not None:
        key = "config" if _DETERMINED_SECTIONS.isdisjoint(read_yaml(Path(path))) else "determined"
        overrides = (f"{key}='" + os.fspath(path).replace("'", "\\'") + "'", *overrides)
    request, packed = make_request(None, overrides, settings, Cluster())
    if packed is not None:
        fix = 'Name it, as in recipe="net.py:Net", or give it to run_basic_test.'
        raise refusal("a recipe object in a config", "A config holds plain values.", fix)
    return compose(request).config


def set_slots_per_trial(config: Config, slots: int) -> Config:
    return _changed(config, {"slots": slots})


def set_max_length(config: Config, max_length: Mapping[str, int] | int | None = None, **unit: int) -> Config:
    """Use `set_max_length(config, {"batches": 200})` or `set_max_length(config, epochs=2)`. A number means batches."""
    length = {**({"batches": max_length} if isinstance(max_length, int) else max_length or {}), **unit}
    if len(length) != 1:
        raise refusal(
            f"max_length={length}", "A run has one length.", "Give one of batches, steps, epochs and records."
        )
    return _changed(config, {"max_length": length})


def set_max_steps(config: Config, max_steps: int) -> Config:
    """Sets the length in Determined's steps. Each of them is 100 batches."""
    return set_max_length(config, batches=max_steps * BATCHES_PER_STEP)


def set_aggregation_frequency(config: Config, frequency: int) -> Config:
    return _changed(config, {"aggregation_frequency": frequency})


def set_amp_level(config: Config, level: str) -> Config:
    """Sets `amp.level`. Loss scale settings that were left at their defaults get the new level's defaults."""
    return _changed(config, {"amp": {"level": level}})


def set_native_parallel(config: Config, native_parallel: bool) -> Config:
    if native_parallel:
        raise refusal(*NATIVE_PARALLEL, rule="native-parallel")
    return replace(config)


def _changed(config: Config, change: dict[str, Any]) -> Config:
    changed, problems = build_config(
        stack([without_derived_values(asdict(config)), {"run_dir": config.run_dir}, change])
    )
    if problems := problems + list(check_values(flatten(changed)).values()):
        raise Refusal(*problems)
    return changed
