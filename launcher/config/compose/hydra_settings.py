"""Hydra's own `hydra.*` settings. Those that would have no effect here are refused."""

from collections.abc import Iterator, Sequence
from typing import Any

from hydra.experimental.callback import Callback
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from launcher.config.schema import show
from launcher.errors import Problem, Refusal
from launcher.redaction import hide_override

_JOB_HOOKS = ("on_job_start", "on_job_end")
_RUN_HOOKS = ("on_run_start", "on_run_end")
_REMOVE = "Remove that setting."


def check_hydra_settings(own: DictConfig, default: DictConfig, is_sweep: bool, hydra_runs_jobs: bool = False) -> None:
    """`hydra_runs_jobs` is true for a launcher such as submitit, which applies `env_set` and calls the callbacks."""
    given: Any = OmegaConf.to_container(own.hydra)
    problems = list(_unused_settings(given, OmegaConf.to_container(default.hydra)))
    if not hydra_runs_jobs:
        if names := [name for name in given["job"]["env_set"] if name not in given["job"]["env_copy"]]:
            why = "The workers get the environment of the command, and Hydra does not start them."
            assignments = " ".join(f"{name}=VALUE" for name in names)
            fix = f"Set it before the command instead: {assignments} python -m launcher ..."
            problems.append(Problem("hydra.job.env_set", why, fix))
        problems += _unused_callbacks(given["callbacks"], _JOB_HOOKS if is_sweep else _JOB_HOOKS + _RUN_HOOKS)
    if problems:
        raise Refusal(*problems)


def override_dirname(own: DictConfig, overrides: Sequence[str]) -> str:
    """`hydra.job.override_dirname` for these overrides, as one folder name."""
    style = own.hydra.job.config.override_dirname
    kept = sorted(
        hide_override(text) for text in overrides if text.partition("=")[0].lstrip("+~") not in style.exclude_keys
    )
    return style.item_sep.join(text.replace("=", style.kv_sep) for text in kept).replace("/", "_").replace("${", "{")


def _unused_settings(given: Any, default: Any) -> Iterator[Problem]:
    if given["job"]["chdir"]:
        why = "Workers stay in the folder where the command started, so that relative paths mean the same on a resume."
        yield Problem("hydra.job.chdir=true", why, "Use hydra.job.chdir=false, and run_dir= to place the results.")
    if given["output_subdir"] not in (None, default["output_subdir"]):
        why = "Hydra's files are not written. The whole config is in the run's config.yaml."
        yield Problem(f"hydra.output_subdir={given['output_subdir']}", why, _REMOVE)
    if given["searchpath"]:
        why = "Configs are found through --config-dir only."
        yield Problem("hydra.searchpath", why, "Give --config-dir once for each folder.")
    why = "Hydra does not set up logging here. Each rank's output is in the run's logs folder."
    fix = "Remove that setting. To see your own log messages, call logging.basicConfig in your recipe."
    if given["verbose"]:
        yield Problem(f"hydra.verbose={show(given['verbose'])}", why, fix)
    for key in ("job_logging", "hydra_logging"):
        # Hydra's options `none` and `disabled` have no handlers, which is also true here.
        if given[key] != default[key] and given[key].get("handlers"):
            yield Problem(f"hydra.{key}", why, fix)
    for key in ("help", "hydra_help"):
        if given[key] != default[key]:
            yield Problem(f"hydra.{key}", "The text of --help cannot be changed.", _REMOVE)


def _unused_callbacks(callbacks: Any, hooks: Sequence[str]) -> Iterator[Problem]:
    for name, spec in callbacks.items():
        what = f"hydra.callbacks.{name}"
        if spec is None:
            continue
        try:
            kind = get_object(spec["_target_"])
        except (ImportError, ValueError, KeyError, TypeError):
            yield Problem(what, "Its _target_ cannot be imported.", "Give it a _target_ such as module.Class.")
            continue
        if own := [hook for hook in hooks if getattr(kind, hook, None) not in (None, getattr(Callback, hook))]:
            why = f"Hydra does not start the jobs, so {' and '.join(own)} would never be called."
            yield Problem(what, why, "Use on_multirun_start and on_multirun_end in a sweep, or your own logger.")
