"""Building the user's recipe and optimizer from the config, with their mistakes told in their own terms."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch

from launcher.config.arguments import unknown_arguments
from launcher.config.schema import Config
from launcher.config.targets import arguments_of, import_source, load_target, split_target
from launcher.data.seeding import seed_generators
from launcher.errors import Problem, Refusal, nearest, refusal
from launcher.training.recipe import Phase, Recipe

_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def build_recipe(config: Config, given: Any = None) -> Recipe:
    """`given` is a recipe or its class from Python, which stands in for `recipe._target_`."""
    seed_generators(config.seed)
    found = load_class("recipe", config.recipe["_target_"]) if given is None else given
    recipe = found
    if not isinstance(found, Recipe):
        check_call("recipe", found, arguments_of(config.recipe))
        recipe = found(**arguments_of(config.recipe))
    name = type(recipe).__name__
    if not isinstance(recipe, Recipe):
        raise refusal(f"recipe={config.recipe['_target_']}", f"{name} is no recipe.", "Derive it from launcher.Recipe.")
    needed = ["build_model", "dataset", *(["loss"] if is_default(recipe, "phases") else [])]
    if missing := [method for method in needed if is_default(recipe, method)]:
        why = f"{name} does not define {' or '.join(missing)}."
        raise refusal(f"recipe={config.recipe['_target_']}", why, "A recipe needs build_model, dataset and loss.")
    return recipe


def is_default(recipe: Recipe, method: str) -> bool:
    return getattr(getattr(recipe, method), "__func__", None) is getattr(Recipe, method)


def load_class(group: str, target: str) -> Any:
    source, name = split_target(target)
    try:
        module = import_source(source)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f", at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        why = f"Importing it failed{place}: {type(error).__name__}: {error}"
        fix = "Install that module, or correct its name." if isinstance(error, ImportError) else "Correct that error."
        raise refusal(f"{group}={target}", why, fix) from None
    try:
        return load_target(target)
    except AttributeError:
        guess = nearest(name, (each for each, value in vars(module).items() if isinstance(value, type)), 0.4)
        fix = f"Did you mean {guess}?" if guess else "Name a class that it defines."
        raise refusal(f"{group}={target}", f"{source} has no {name}.", fix) from None


def check_call(group: str, function: Callable[..., Any], arguments: dict[str, Any], supplied: int = 0) -> None:
    """Refuses arguments that `function` does not take, and missing ones. The first `supplied` are the launcher's."""
    name = getattr(function, "__name__", str(function))
    if not callable(function):
        raise refusal(f"{group}={name}", "That is not a class.", "Name a class.")
    try:
        parameters = list(inspect.signature(function).parameters.values())[supplied:]
    except ValueError:
        return
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    problems = [
        Problem(f"{group}.{p.name} is missing", f"{name} has no default for it.", f"Add {group}.{p.name}=VALUE.")
        for p in named
        if p.default is p.empty and p.name not in arguments
    ]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        problems += unknown_arguments(group, name, arguments, [p.name for p in named])
    if problems:
        raise Refusal(*problems)


def optimizer_class(config: Config) -> Any:
    kind = load_class("optimizer", config.optimizer["_target_"])
    check_call("optimizer", kind, arguments_of(config.optimizer), supplied=1)
    return kind


def build_optimizer(phase: Phase, config: Config, device: torch.device) -> torch.optim.Optimizer:
    source = phase.parameters
    listed = (
        [p for p in source.parameters() if p.requires_grad] if isinstance(source, torch.nn.Module) else list(source)
    )
    groups: list[Any] = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
    groups = [g | {"params": [g["params"]] if torch.is_tensor(g["params"]) else list(g["params"])} for g in groups]
    if not any(group["params"] for group in groups):
        whose = "The model" if phase.name == "main" else f"The phase {phase.name}"
        raise refusal(
            "there is nothing to train", f"{whose} has no parameter that requires a gradient.", "Give it one."
        )
    if phase.optimizer is not None:
        return phase.optimizer(groups)
    kind = optimizer_class(config)
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments_of(config.optimizer).items()}
    floats = all(torch.is_tensor(p) and p.is_floating_point() for group in groups for p in group["params"])
    if device.type == "cuda" and kind in _FUSED and floats and {"fused", "foreach"}.isdisjoint(arguments):
        arguments["fused"] = True
    try:
        return kind(groups, **arguments)
    except (ValueError, TypeError) as error:
        fix = "Correct its arguments, or the recipe's parameter groups."
        raise refusal(f"optimizer={config.optimizer['_target_']}", f"{error}.", fix) from None
