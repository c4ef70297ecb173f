"""The two forms of the `logger` section: one logger with its `_target_`, or several loggers by their names."""

from typing import Any

from launcher.config.targets import absolute_target, has_target, split_target
from launcher.errors import nearest, refusal

_BUILT_IN = ("mlflow", "tensorboard", "wandb")


def finish_loggers(section: dict[str, Any]) -> dict[str, Any]:
    """The section as a config keeps it, without the settings of loggers that were not chosen. Raises `Refusal`."""
    if "_target_" in section:
        return _finish_one(section) if section["_target_"] else {}
    named = {name: value for name, value in section.items() if has_target(value)}
    for name, value in section.items() if named else ():
        if name not in (*named, *_BUILT_IN) and value is not None:
            guess = nearest(str(name), list(named)) if isinstance(value, dict) else None
            example = f"logger.{guess}" if guess else f"logger.{next(iter(named))}.{name}"
            why = f"This job's loggers are {', '.join(named)}, and each has its settings under its own name."
            raise refusal(f"logger.{name}", why, f"Did you mean {example}?")
    return {name: spec | {"_target_": absolute_target(str(spec["_target_"]))} for name, spec in named.items()}


def _finish_one(section: dict[str, Any]) -> dict[str, Any]:
    """A built-in logger also takes `logger.wandb.KEY`, so that one file serves both forms."""
    package, _, name = split_target(str(section["_target_"]))[0].rpartition(".")
    if package != "launcher.runs.loggers":
        return section
    own = section.get(name)
    return {key: value for key, value in section.items() if key not in _BUILT_IN} | (
        own if isinstance(own, dict) else {}
    )
