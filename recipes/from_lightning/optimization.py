"""The optimizer and the schedulers of `configure_optimizers`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from launcher.errors import nearest, refusal

_WHAT = "configure_optimizers()"


def configure_optimizers(parameters: Any, **arguments: Any) -> None:
    """The value of the key `optimizer`. It only says that the module makes the optimizer."""
    why = "It stands for the optimizer of a LightningModule."
    raise refusal("the optimizer of recipe=lightning with another recipe", why, "Choose one, as in optimizer=adamw.")


@dataclass(frozen=True)
class SchedulerConfig:
    """It has the keys of Lightning's `lr_scheduler` dict, and their defaults."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    def monitored(self, metrics: Mapping[str, Any]) -> Any:
        """None if the metric is missing and that is allowed."""
        if self.monitor not in metrics and self.strict:
            guess = nearest(str(self.monitor), metrics)
            fix = f"Did you mean {guess}?" if guess else "Log it, and validate as often as the scheduler steps."
            why = f"The module has logged only {', '.join(metrics) or 'nothing'} so far."
            raise refusal(f"the scheduler's monitor {self.monitor}", why, fix)
        return metrics.get(str(self.monitor))


def read_optimizers(given: Any) -> tuple[Any, list[SchedulerConfig]]:
    """From any of the forms that `configure_optimizers` may return."""
    parts = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    monitor = None
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        optimizers, schedulers = parts[0], parts[1] if isinstance(parts[1], list | tuple) else [parts[1]]
    elif all(isinstance(part, Mapping) for part in parts):
        for part in parts:
            _require_keys(part, ["optimizer", "lr_scheduler", "monitor"])
            monitor = part.get("monitor")
        optimizers, schedulers = [part["optimizer"] for part in parts], [part.get("lr_scheduler") for part in parts]
    else:
        optimizers, schedulers = parts, []
    if len(optimizers) != 1 or not hasattr(optimizers[0], "param_groups"):
        what = f"{_WHAT} gave {', '.join(type(each).__name__ for each in optimizers) or 'no optimizer'}"
        fix = "Return one, or ([optimizer], [schedulers]). For several, write a launcher.Recipe with phases."
        raise refusal(what, "Automatic optimization needs exactly one optimizer.", fix)
    return optimizers[0], [_scheduler_config(each, monitor) for each in schedulers if each is not None]


def _scheduler_config(given: Any, monitor: str | None) -> SchedulerConfig:
    keys = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _require_keys(keys, [field.name for field in fields(SchedulerConfig)])
    keys.setdefault("monitor", monitor)
    keys.setdefault("reduce_on_plateau", isinstance(keys["scheduler"], ReduceLROnPlateau))
    config = SchedulerConfig(**keys)
    if config.interval not in ("step", "epoch"):
        raise refusal(f"{_WHAT} gave the interval {config.interval!r}", "There is none such.", 'Use "step" or "epoch".')
    if config.reduce_on_plateau and config.monitor is None:
        why = "It needs a metric to follow."
        raise refusal(f"{_WHAT} gave a {type(config.scheduler).__name__}", why, 'Give its dict the key "monitor".')
    return config


def _require_keys(given: Mapping[str, Any], known: list[str]) -> None:
    """The first of `known` must be there."""
    if unknown := [key for key in given if key not in known]:
        why = f"Lightning would ignore it. It reads only {', '.join(known)} in that dict."
        raise refusal(f"{_WHAT} gave the key {unknown[0]!r}", why, "Remove it, or move it to where it belongs.")
    if known[0] not in given:
        raise refusal(f"{_WHAT} gave a dict without {known[0]!r}", "Lightning needs it too.", "Add that key.")
