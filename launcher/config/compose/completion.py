"""The last steps of a config: local and absolute paths, the default length, and notes on keys without an effect."""

import os
from dataclasses import replace
from typing import Any

from launcher.config.amp import AMPConfig
from launcher.config.arguments import is_dataset_name, path_arguments
from launcher.config.compose.loggers import finish_loggers
from launcher.config.rules import PATHS
from launcher.config.schema import PLATEAU, Config, Length, Prune, flatten, show
from launcher.config.stores import absolute_url
from launcher.config.targets import is_found_in, is_module, targets_in
from launcher.config.tree.layers import Tree
from launcher.errors import refusal
from launcher.object_store import is_url

_SCRIPT_KEYS = (
    *("slots", "device", "nodes", "rendezvous", "script", "script_args", "run_dir", "resume", "report"),
    *("max_restarts", "grace_seconds", "objective", "env_set", "chdir", "python_path", "prune"),
    *("timeout", "startup_timeout", "logger", "slots_per_gpu"),
)


def refuse_urls(tree: Tree) -> None:
    for key in (*PATHS, "run_dir"):
        if key != "resume":
            require_local(key, tree.get(key))
    recipe = tree.get("recipe", {})
    for name in path_arguments(recipe.get("_target_")):
        require_local(f"recipe.{name}", recipe.get(name))


def require_local(key: str, path: Any) -> None:
    """Refuses a URL. As a path, `s3://bucket/run` would mean a local folder named `s3:`."""
    if is_url(path):
        is_written = key in ("run_dir", "hydra.sweep.dir")
        why = f"That is a URL, and {key} must be a local {'folder' if is_written else 'path'}."
        then = "and the URL as upload_to" if is_written else "after downloading it"
        raise refusal(f"{key}={show(path)}", why, f"Give a path on a local or mounted disk, {then}.")


def complete(config: Config) -> Config:
    """Fills in the length, and makes paths absolute: a saved config must mean the same from any directory."""

    def absolute(path: Any) -> str:
        return os.path.abspath(os.path.expanduser(str(path)))

    paths: Tree = {key: getattr(config, key) for key in (*PATHS, "run_dir")}
    paths = {key: absolute(value) for key, value in paths.items() if value and (key, value) != ("resume", "auto")}
    paths |= {"resume": absolute_url(config.resume)} if is_url(config.resume) else {}
    if is_module(config.script):
        del paths["script"]
    recipe = dict(config.recipe) if not config.script else {}
    for key in path_arguments(recipe.get("_target_")):
        if recipe.get(key) is not None and not is_dataset_name(key, recipe[key]):
            recipe[key] = absolute(recipe[key])
    unset = config.max_length == Length() and not config.script and config.max_time is None
    return replace(
        config,
        **paths,
        env_set=config.env_set or {},
        upload_to=absolute_url(config.upload_to),
        storage_options=config.storage_options or {},
        python_path=list(dict.fromkeys(map(absolute, [*_working_folder(config), *config.python_path]))),
        recipe=recipe,
        logger=finish_loggers(config.logger),
        callbacks={name: spec for name, spec in (config.callbacks or {}).items() if spec is not None},
        # The launcher always calls an optimizer later, with the parameters. So `_partial_` changes nothing.
        optimizer={key: value for key, value in config.optimizer.items() if key != "_partial_"},
        validate=replace(config.validate, every="1epochs") if _lacks_validations(config) else config.validate,
        max_length=Length(epochs=1) if unset else config.max_length,
    )


def _lacks_validations(config: Config) -> bool:
    """A plateau scheduler acts only after validations, so such a run validates after each epoch by default."""
    is_plateau = isinstance(config.scheduler, dict) and config.scheduler["_target_"] == PLATEAU
    return is_plateau and config.validate.every is None and not config.script


def _working_folder(config: Config) -> list[str]:
    """The working folder, if the job's code is found through it. A resume from another folder then finds it too."""
    targets = [*targets_in(list(vars(config).values())), *([f"{config.script}:"] if is_module(config.script) else [])]
    return ["."] if any(is_found_in(os.getcwd(), target) for target in targets) else []


def notes_on_pruning(config: Config, in_sweep: bool) -> list[str]:
    if config.prune.name == "none":
        return ["Ignoring prune.*: to prune a sweep, add prune=asha."] if config.prune != Prune() else []
    return [] if in_sweep else [f"Ignoring prune={config.prune.name}: it compares the jobs of a sweep, so it needs -m."]


def notes_on_ignored_keys(config: Config) -> list[str]:
    values, defaults = flatten(config), flatten(Config())
    changed = [key for key, value in values.items() if value != defaults.get(key)]
    if config.script:
        ignored = [key for key in changed if key.partition(".")[0] not in _SCRIPT_KEYS]
        reason = "A script has its own loop, and gets only the arguments after --"
    else:
        derived = flatten(Config(amp=AMPConfig(level="O0", dtype=config.amp.dtype)))
        ignored = [key for key in changed if key.startswith("amp.") and not config.amp.enabled]
        ignored = [key for key in ignored if key == "amp.dtype" or values[key] != derived[key]]
        if not config.amp.widen_weights:  # That works at O0 too, and a run of an older release has both keys.
            ignored = [key for key in ignored if key not in ("amp.widen_weights", "amp.round_inputs")]
        reason = "amp.level=O0 is fp32"
    return [f"{reason}; ignoring {', '.join(ignored)}."] if ignored else []
