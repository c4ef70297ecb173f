"""Checks of `recipe.*`, `callbacks.*` and `optimizer.*` that need no import: a class's source is read, not run."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.config.lightning import is_lightning
from launcher.config.schema import Config, show
from launcher.config.setting import NOT_NEGATIVE
from launcher.config.targets import arguments_of, has_target, source_file, split_target
from launcher.errors import Problem, nearest

_SHARED = ("lr", "weight_decay", "maximize", "foreach", "differentiable")
# The optimizers' numeric arguments, each with an example value.
_NUMBERS = {"lr": 0.001, "weight_decay": 0.01, "momentum": 0.9, "eps": 1e-8, "rho": 0.9}
_ADAM = (*_SHARED, "betas", "eps", "amsgrad", "capturable", "fused")
OPTIMIZER_ARGUMENTS = {
    "torch.optim.SGD": (*_SHARED, "momentum", "dampening", "nesterov", "fused"),
    "torch.optim.Adam": (*_ADAM, "decoupled_weight_decay"),
    "torch.optim.AdamW": _ADAM,
    "torch.optim.Adadelta": (*_SHARED, "rho", "eps", "capturable"),
}

# The built-in recipes' arguments that name a file or folder.
BUILT_IN_PATHS = ("data_dir", "data", "validation_data", "test_data")

# In a callback's section, this marks an object from Python, which the config alone cannot make again.
FROM_PYTHON = "_from_python_"

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "bool": ((bool,), "true or false"),
}


def is_built_in(target: str) -> bool:
    return target.startswith("launcher.recipes.")


def path_arguments(target: Any) -> tuple[str, ...]:
    """The recipe's arguments that name a file or folder."""
    return BUILT_IN_PATHS if is_built_in(str(target)) and not is_lightning(target) else ()


def is_dataset_name(key: str, value: Any) -> bool:
    """Whether a path argument is OWNER/NAME[:SUBSET] on the Hugging Face Hub. A local folder OWNER comes first."""
    found = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", str(value))
    is_file_name = re.search(r"\.(te?xt|md|rst|jsonl?|ndjson|[ct]sv|parquet|arrow|gz)$", str(value), re.IGNORECASE)
    return bool(key != "data_dir" and found and not is_file_name and not os.path.exists(found[1]))


def unquote_numbers(config: Config) -> Config:
    """Converts quoted numbers in the recipe's and optimizer's numeric arguments, as the schema does for its keys."""
    annotations = _read_constructor(config.recipe.get("_target_") or "") or {}
    numeric = [name for name, text in annotations.items() if text.removesuffix(" | None") in ("int", "float")]

    def convert(spec: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        spec = dict(spec)
        for name in names:
            if isinstance(text := spec.get(name), str):
                with suppress(ValueError):
                    spec[name] = int(text) if text.isdecimal() else float(text)
        return spec

    return replace(config, recipe=convert(config.recipe, numeric), optimizer=convert(config.optimizer, _NUMBERS))


def check_arguments(config: Config) -> list[Problem]:
    if config.script:
        return []
    return [
        *_check_class("recipe", config.recipe),
        *_check_callbacks(config.callbacks),
        *_check_optimizer(config.optimizer),
        *_check_scheduler(config),
    ]


def recipe_arguments(spec: dict[str, Any]) -> set[str]:
    """The names that the recipe is known to take, from its YAML and its source."""
    return {*arguments_of(spec), *(_read_constructor(spec.get("_target_") or "") or ())}


def unknown_arguments(group: str, owner: str, given: Collection[str], known: Collection[str]) -> Iterator[Problem]:
    for name in given:
        if name not in known:
            guess = nearest(name, known)
            fix = f"Did you mean {group}.{guess}?" if guess else f"It takes {', '.join(known) or 'no arguments'}."
            yield Problem(f"{group}.{name}", f"{owner} has no argument {name}.", fix)


def _check_optimizer(spec: dict[str, Any]) -> Iterator[Problem]:
    target, arguments = spec.get("_target_", ""), arguments_of(spec)
    if target in OPTIMIZER_ARGUMENTS:
        yield from unknown_arguments("optimizer", target, arguments, OPTIMIZER_ARGUMENTS[target])
        for name, example in _NUMBERS.items():
            value = arguments.get(name, 0)
            if isinstance(value, bool) or not isinstance(value, int | float) or not NOT_NEGATIVE.accepts(value):
                why = f"optimizer.{name} must be {NOT_NEGATIVE.description}."
                yield Problem(f"optimizer.{name}={show(value)}", why, f"For example, use optimizer.{name}={example}.")


def _check_callbacks(callbacks: dict[str, Any]) -> Iterator[Problem]:
    for name, spec in callbacks.items():
        key = f"callbacks.{name}"
        if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
            guess = nearest(name, [other for other in callbacks if other != name])
            fix = f"Did you mean callbacks.{guess}?" if guess else f"Add +{key}._target_=FILE.py:CLASS."
            yield Problem(key, "That names no class.", fix)
        elif not spec.get(FROM_PYTHON):
            yield from _check_class(key, spec)


def _check_scheduler(config: Config) -> list[Problem]:
    if not isinstance(config.scheduler, dict):
        return []
    fix = "Use scheduler=FILE.py:NAME or scheduler=MODULE.NAME."
    return _check_name("scheduler", config.scheduler["_target_"], "a class or a function", fix)


def _check_name(group: str, target: Any, kind: str, fix: str) -> list[Problem]:
    what, (source, name) = f"{group}={show(target)}", split_target(str(target))
    if not isinstance(target, str) or not source or not name or name == "py":
        return [Problem(what, f"That is not the name of {kind}.", fix)]
    is_missing = source.endswith(".py") and not os.path.isfile(source)
    return [Problem(what, f"There is no file {source}.", "Check the path.")] if is_missing else []


def _check_class(group: str, spec: dict[str, Any]) -> Iterator[Problem]:
    """What the source alone shows. `check_call` sees the rest, once the class is imported."""
    target, arguments = spec.get("_target_", ""), arguments_of(spec)
    if problems := _check_name(group, target, "a class", f"Use {group}=FILE.py:CLASS or {group}=MODULE:CLASS."):
        yield from problems
        return
    for key in path_arguments(target):
        if arguments.get(key) is not None and not (
            os.path.exists(str(arguments[key])) or is_dataset_name(key, arguments[key])
        ):
            yield Problem(f"{group}.{key}={arguments[key]}", "There is no such file or folder.", "Check the path.")
    name, annotations = split_target(target)[1], _read_constructor(target)
    if annotations is None:
        return
    yield from unknown_arguments(group, name, arguments, annotations)
    for key, value in arguments.items():
        types, words = _TYPES.get(annotations.get(key, "").removesuffix(" | None"), ((), ""))
        if types and value is not None and type(value) not in types and not has_target(value):
            yield Problem(
                f"{group}.{key}={show(spec[key])}", f"{name} takes {words} there.", f"Give {group}.{key} {words}."
            )


def _read_constructor(target: str) -> dict[str, str] | None:
    """The annotation of each constructor argument, or None if the source alone does not show the arguments."""
    path, name = source_file(target), split_target(target)[1]
    if path is None:
        return None
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name]
    if len(classes) != 1 or classes[0].decorator_list:
        return None
    for node in classes[0].body:
        if (
            isinstance(node, ast.FunctionDef)
            and node.name == "__init__"
            and not (node.args.kwarg or node.decorator_list)
        ):
            parameters = [*node.args.args[1:], *node.args.kwonlyargs]
            return {item.arg: ast.unparse(item.annotation) if item.annotation else "" for item in parameters}
    return None
