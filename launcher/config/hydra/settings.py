"""Hydra's own `hydra.*` settings: those that become keys of the config, and notes on those that have no effect here."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from launcher.config.hydra.files import GROUPS, ConfigFiles, default_hydra_node
from launcher.config.schema import show
from launcher.config.secrets import escape
from launcher.config.tree.interpolation import interpolate_key
from launcher.config.tree.layers import Tree
from launcher.errors import refusal
from launcher.redaction import hide_override

# The sections of `hydra` that can differ between the jobs of a sweep.
_JOB_SECTIONS = ("job", "callbacks")


def concerns_one_job(layer: Tree, overrides: Sequence[str]) -> bool:
    """Whether Hydra's settings have more than what a sweep as a whole needs. `layer` has those from files."""
    typed = any(re.match(r"[+~]*hydra[./](job\.|callbacks|env)", text) for text in overrides)
    return typed or not layer.keys().isdisjoint(_JOB_SECTIONS)


def load_hydra_settings(
    files: ConfigFiles, layer: Tree, for_hydra: Sequence[str], others: Sequence[Override], job_number: int | None
) -> DictConfig:
    """Hydra's own settings, which `${hydra:...}` reads from now on. Hydra itself sees only the overrides `for_hydra`.

    `layer` is the `hydra` section of all sources. Hydra does not read some of them, such as the YAML beside a recipe.
    """
    own = files.hydra_node(
        for_hydra, RunMode.RUN, {name: layer[name] for name in (*_JOB_SECTIONS, "run") if name in layer}
    )
    words = [str(item.input_line) for item in others]
    words += [text for text in for_hydra if not text.lstrip("+~").startswith("hydra")]
    with read_write(own.hydra), open_dict(own.hydra):
        own.hydra.job.override_dirname = override_dirname(own, words)
        own.hydra.overrides.task = [escape(hide_override(text)) for text in words]
        own.hydra.overrides.hydra = [escape(hide_override(text)) for text in for_hydra if text not in words]
        own.hydra.runtime.choices.update({o.key_or_group: show(o.value()) for o in others if o.key_or_group in GROUPS})
        if job_number is not None:
            own.hydra.job.num = own.hydra.job.id = job_number
    HydraConfig.instance().set_config(own)
    return own


def as_layer(own: DictConfig, has_run_dir: bool) -> Tree:
    """The keys of the config that stand for `hydra.job.env_set`, `hydra.job.chdir` and `hydra.run.dir`."""
    given: Any = OmegaConf.to_container(own.hydra)
    job = given["job"]
    # Hydra adds the variables of `env_copy` to `env_set`. Workers inherit all variables anyway.
    env_set = {name: _with_resolver(value) for name, value in job["env_set"].items() if name not in job["env_copy"]}
    layer: Tree = {"env_set": env_set} if env_set else {}
    if job["chdir"] is not None:
        layer["chdir"] = job["chdir"]
    if not has_run_dir and given["run"]["dir"] != _default_settings()["run"]["dir"]:
        layer["run_dir"] = _with_resolver(given["run"]["dir"])
    return layer


def read_direction(own: DictConfig) -> str | None:
    """A search's `hydra.sweeper.direction`, if a file or the command line gives one."""
    given = own.hydra.sweeper.get("direction")
    direction = given[0] if OmegaConf.is_list(given) and len(given) == 1 else given
    if direction not in (None, "minimize", "maximize"):
        why = "It must be minimize or maximize, since a job has one objective."
        raise refusal(f"hydra.sweeper.direction={given}", why, "For example, use objective.mode=max.")
    return direction


def overrides_for_direction(direction: str, tree: Tree) -> list[str]:
    """What gives the jobs of a search its direction, for their best validation, their weights and their ranking."""
    objective = tree["objective"] if isinstance(tree.get("objective"), dict) else {}
    what, mode, given = f"hydra.sweeper.direction={direction}", direction[:3], objective.get("mode")
    if given in ("min", "max") and given != mode:
        why = "The search would look for the trials that the jobs count as the worst."
        raise refusal(f"{what} with objective.mode={given}", why, "Give only objective.mode.")
    if mode == "max" and not (given or objective.get("metric")):
        raise refusal(what, "The search would look for the highest loss.", "Name the metric in objective.metric.")
    return [] if mode == (given or "min") else [f"objective.mode={mode}"]


def with_output_dir(own: DictConfig, tree: Tree, is_sweep: bool) -> Tree:
    """Sets `hydra.runtime.output_dir` if the config refers to it. Otherwise Hydra would resolve it to None."""
    if "${hydra:runtime.output_dir}" not in str(tree):
        return tree
    if tree.get("run_dir"):
        # A folder with `${now:...}` in its name must be resolved only once.
        folder = escape(str(interpolate_key(tree, "run_dir")))
        tree = tree | {"run_dir": folder}
    elif is_sweep:
        folder = "."  # This is not one of the sweep's jobs, which all have a run_dir.
    elif Path(folder := str(tree.get("resume")), "logs").expanduser().is_dir():
        folder = escape(folder)
    else:
        why = "It is not known yet, since the run folder is made after the checks."
        raise refusal("${hydra:runtime.output_dir}", why, "Give run_dir=FOLDER.")
    with read_write(own.hydra):
        own.hydra.runtime.output_dir = os.path.abspath(os.path.expanduser(folder))
    HydraConfig.instance().set_config(own)
    return tree


def override_dirname(own: DictConfig, overrides: Sequence[str]) -> str:
    """`hydra.job.override_dirname` for these overrides, as one folder name."""
    style = own.hydra.job.config.override_dirname
    kept = sorted(
        hide_override(text) for text in overrides if text.partition("=")[0].lstrip("+~") not in style.exclude_keys
    )
    return style.item_sep.join(text.replace("=", style.kv_sep) for text in kept).replace("/", "_").replace("${", "{")


def notes_on_unused_settings(own: DictConfig) -> Iterator[str]:
    given: Any = OmegaConf.to_container(own.hydra)
    default = _default_settings()
    if given["output_subdir"] not in (None, default["output_subdir"]):
        yield "Ignoring hydra.output_subdir: Hydra's files are not written. The config is in the run's config.yaml."
    if given["searchpath"]:
        yield "Ignoring hydra.searchpath. Give --config-dir once for each folder of configs."
    # Hydra's options `none` and `disabled` have no handlers, which is also true here.
    logs = [
        key for key in ("job_logging", "hydra_logging") if given[key] != default[key] and given[key].get("handlers")
    ]
    if names := ", ".join(f"hydra.{key}" for key in [*logs, *(["verbose"] if given["verbose"] else [])]):
        advice = "To see your own log messages, call logging.basicConfig in your recipe."
        yield f"Ignoring {names}: Hydra does not set up logging here. {advice}"
    for key in ("help", "hydra_help"):
        if given[key] != default[key]:
            yield f"Ignoring hydra.{key}: the text of --help cannot be changed."


def _default_settings() -> Any:
    return OmegaConf.to_container(default_hydra_node().hydra)


def _with_resolver(text: str) -> str:
    """Outside Hydra's own section, `${hydra.job.name}` is written `${hydra:job.name}`."""
    return text.replace("${hydra.", "${hydra:")
