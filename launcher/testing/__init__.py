"""Helpers for your own tests of training jobs. They load on first use, since pytest imports this at every start."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.testing.basic_test import run_basic_test
    from launcher.testing.configs import (
        load_config,
        set_aggregation_frequency,
        set_amp_level,
        set_max_length,
        set_max_steps,
        set_native_parallel,
        set_slots_per_trial,
    )

__all__ = [
    "load_config",
    "run_basic_test",
    "set_aggregation_frequency",
    "set_amp_level",
    "set_max_length",
    "set_max_steps",
    "set_native_parallel",
    "set_slots_per_trial",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'launcher.testing' has no attribute {name!r}")
    return getattr(_import_module(f"launcher.testing.{'basic_test' if name == 'run_basic_test' else 'configs'}"), name)
