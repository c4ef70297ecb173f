"""Reading the config that an earlier release has saved. Other code sees only today's form."""

from typing import Any

from launcher.config.targets import split_target

_MOVED_MODULES = {
    "launcher.runs.logger_mlflow": "launcher.runs.loggers.mlflow",
    "launcher.runs.logger_tensorboard": "launcher.runs.loggers.tensorboard",
}
# The arguments with which a built-in recipe reads, trains and exports as it did before it had a `version`.
_FIRST_VERSION: dict[tuple[str, str], dict[str, Any]] = {
    ("launcher.recipes.finetune", "Finetune"): {"version": 1, "export_dtype": "fp32"},
    ("launcher.recipes.gpt", "Gpt"): {"version": 1},
}


def upgrade_config(saved: dict[str, Any]) -> dict[str, Any]:
    """The values of a run's config.yaml, as this release would have saved them."""
    config = dict(saved)
    if isinstance(saved.get("amp"), dict):  # The first release had no fp8.
        config["amp"] = {"fp8": False, "keep_bf16": []} | saved["amp"]
    if "keep_eval_mode" not in saved:  # Releases without that key took the model as it came, and rounded its inputs.
        config["keep_eval_mode"] = True
        if isinstance(saved.get("amp"), dict):
            config["amp"] = {"widen_weights": False, "round_inputs": True} | config["amp"]
    if "slots_per_gpu" not in saved and saved.get("tf32") is None:  # Releases without that key turned TF32 off.
        config["tf32"] = "recipe"
    if is_before_versions(saved) and isinstance(recipe := saved.get("recipe"), dict):
        config["recipe"] = _first_version(recipe) | recipe
    if "logger" in saved:
        config["logger"] = _with_moved_modules(saved["logger"])
    return config


def is_before_versions(saved: dict[str, Any]) -> bool:
    return "micro_batch_tokens" not in saved


def needs_first_version(recipe: Any) -> str | None:
    """The name of the built-in class, if a recipe that is one, or derives from one, has a later version."""
    bases = ((kind.__module__, kind.__name__) for kind in type(recipe).__mro__)
    return next((name for module, name in bases if (module, name) in _FIRST_VERSION and recipe.version > 1), None)


def recipe_as_begun(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The recipe's section when the command that began a run is repeated. Today's YAML has other defaults."""
    if earlier.get("version") != 1 or not _first_version(now):
        return now
    unset = [name for name in ("context", "export_dtype") if name in earlier and now.get(name) is None]
    return now | {name: earlier[name] for name in ("version", *unset)}


def _first_version(recipe: dict[str, Any]) -> dict[str, Any]:
    return _FIRST_VERSION.get(split_target(str(recipe.get("_target_"))), {})


def _with_moved_modules(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    section = {key: _with_moved_modules(value) for key, value in section.items()}
    module, name = split_target(str(section.get("_target_")))
    return section | {"_target_": f"{_MOVED_MODULES[module]}:{name}"} if module in _MOVED_MODULES else section
