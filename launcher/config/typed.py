"""From a tree of plain values to a typed `Config`, with every mistake reported at once."""

import re
from dataclasses import fields, is_dataclass, make_dataclass
from functools import cache
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.amp import MODES
from launcher.config.schema import PLATEAU, SHARED_SCHEDULER_KEYS, Config, Scheduler, flatten, show
from launcher.errors import Problem, nearest

_KINDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "list": "a list, as in [a,b]"}
_WANTED = {"scheduler.warmup_steps": "a whole number, or a share of the run such as 10%"}
_MAX_TEXT = 4096
# What other trainers call our keys.
_OTHER_NAMES = {
    "global_batch_size": ("batch_size", "train_batch_size", "bs"),
    "micro_batch_size": ("per_device_train_batch_size", "train_micro_batch_size_per_gpu"),
    "slots": ("devices", "gpus", "num_gpus", "nproc_per_node", "num_processes", "world_size", "slots_per_trial"),
    "nodes": ("num_nodes", "nnodes"),
    "device": ("accelerator",),
    "aggregation_frequency": ("accumulate_grad_batches", "gradient_accumulation_steps"),
    "clip_norm": ("gradient_clip_val", "max_grad_norm", "grad_clip"),
    "max_length.epochs": ("max_epochs", "num_epochs", "num_train_epochs"),
    "max_length.steps": ("max_steps", "max_iters"),
    "optimizer.lr": ("learning_rate",),
    "optimizer.weight_decay": ("weight_decay",),
    "loader.workers": ("num_workers",),
    "amp.level": ("opt_level",),
    "run_dir": ("output_dir", "default_root_dir"),
    "resume": ("ckpt_path", "resume_from_checkpoint"),
}


def build_config(tree: dict[str, Any]) -> tuple[Config, list[Problem]]:
    """The config and its problems. An invalid key keeps its default, so that the rules can still be checked."""
    problems: list[Problem] = []
    return _build(Config, tree, "", problems), problems


def _build(section: Any, values: dict[str, Any], prefix: str, problems: list[Problem]) -> Any:
    types = {item.name: item.type for item in fields(section)}
    given = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        kind = Scheduler if key == "scheduler" else types.get(name)
        if key == "scheduler" and isinstance(value, dict):
            given[name] = _build_scheduler(value, problems)
        elif kind is None:
            problems.append(_unknown(key, value))
        elif is_dataclass(kind):
            if isinstance(value, dict):
                given[name] = _build(kind, value, f"{key}.", problems)
            elif value is not None:
                inner = ", ".join(f"{key}.{item.name}" for item in fields(kind))
                problems.append(Problem(f"{key}={show(value)}", f"{key} is a section.", f"Set one of {inner}."))
        elif "dict[" in str(kind):
            given[name] = value
        elif isinstance(value, str) and len(value) > _MAX_TEXT and "list[" not in str(kind):
            problems.append(Problem(key, f"Its value has more than {_MAX_TEXT:,} characters.", "Give a shorter one."))
        else:
            try:
                given[name] = _convert(section, name, str(kind), value)
            except (OmegaConfBaseException, TypeError, OverflowError):
                wanted = _WANTED.get(key) or next(
                    (words for word, words in _KINDS.items() if word in str(kind)), "text"
                )
                problems.append(Problem(f"{key}={show(value)}", f"{key} takes {wanted}.", f"Give {key} {wanted}."))
    return section(**given)


@cache
def _only_key(section: Any, name: str) -> type:
    """A section with one key, for OmegaConf to convert its value. A node with all keys takes long to make."""
    return make_dataclass(section.__name__, [(item.name, item.type) for item in fields(section) if item.name == name])


def _build_scheduler(values: dict[str, Any], problems: list[Problem]) -> Scheduler | dict[str, Any]:
    target = values.get("_target_")
    values = {key: value for key, value in values.items() if key not in ("_target_", "_partial_")}
    if target is None and values.get("name") == "plateau":
        target = PLATEAU
        del values["name"]
    if target is None:
        return _build(Scheduler, values, "scheduler.", problems)
    shared = {key: values[key] for key in SHARED_SCHEDULER_KEYS if values.get(key) is not None}
    converted = _build(Scheduler, shared, "scheduler.", problems)
    return {"_target_": target} | values | {key: getattr(converted, key) for key in shared}


def _convert(section: Any, name: str, kind: str, value: Any) -> Any:
    if "list[" in kind:
        # Lists hold text, which must not be read as interpolations a second time.
        items = [] if value is None else value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise TypeError
        return [item if isinstance(item, str) else str(item) for item in items]
    if isinstance(value, str) and "str" in kind:
        return int(value) if "int" in kind and value.isdecimal() else value
    if "int" in kind and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, dict | list) or (isinstance(value, bool) and "bool" not in kind):
        raise TypeError
    node = OmegaConf.structured(_only_key(section, name))
    node[name] = value
    return node[name]


def _unknown(key: str, value: Any) -> Problem:
    while isinstance(value, dict) and len(value) == 1:
        ((name, value),) = value.items()
        key = f"{key}.{name}"
    known = [*flatten(Config()), "recipe", "optimizer", "optimizer.lr", "scheduler", "amp", "logger", "config"]
    by_last_word = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if key.startswith("scheduler.") and not nearest(key, known, 0.9):
        fix = "To give a class its arguments, choose it with scheduler=MODULE.CLASS, or use scheduler=plateau."
        return Problem(key, f"There is no key {key} for a built-in schedule.", fix)
    guess = translate(key, value) or nearest(key, known, 0.75) or next(iter(by_last_word), None) or nearest(key, known)
    fix = f"Did you mean {guess}?" if guess else "`python -m launcher --help` lists the keys."
    is_own = key.partition(".")[0] not in {name.partition(".")[0] for name in known}
    if is_own and not guess:
        fix = f"Remove it, or use it as ${{{key}}}. {fix}"
    why = f"There is no key {key}.{' No interpolation uses it either.' if is_own else ''}"
    # The value is left out, since a key with a typo may hold a secret that its name no longer shows.
    return Problem(key, why, fix)


def translate(key: str, value: Any) -> str | None:
    """Our name for another trainer's key, such as `trainer.devices`."""
    word, text = key.rpartition(".")[2], show(value).lower()
    if word in ("precision", "mixed_precision") and re.fullmatch(r"o[0-3]", text):
        return f"amp.level={text.upper()}"
    if word in ("precision", "mixed_precision") and text not in MODES:
        return "amp=bf16" if text.startswith("bf") else "amp=fp16" if "16" in text else "amp=none"
    if key in ("fp16", "bf16"):
        return f"amp={key}"
    return next((ours for ours, theirs in _OTHER_NAMES.items() if word in theirs), None)
