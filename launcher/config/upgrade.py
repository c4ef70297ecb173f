"""Reading the config that an earlier release has saved. Other code sees only today's form."""

from typing import Any

from launcher.config.targets import split_target

_MOVED_MODULES = {
    "launcher.runs.logger_mlflow": "launcher.runs.loggers.mlflow",
    "launcher.runs.logger_tensorboard": "launcher.runs.loggers.tensorboard",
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
    if "logger" in saved:
        config["logger"] = _with_moved_modules(saved["logger"])
    return config


def _with_moved_modules(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    section = {key: _with_moved_modules(value) for key, value in section.items()}
    module, name = split_target(str(section.get("_target_")))
    return section | {"_target_": f"{_MOVED_MODULES[module]}:{name}"} if module in _MOVED_MODULES else section
