"""A scheduler that the config names by its class or function, and the arguments that the launcher gives it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.optim import Optimizer

from launcher.config.classes import check_call, load_class
from launcher.config.period import parse_share
from launcher.config.schema import SHARED_SCHEDULER_KEYS, Config
from launcher.config.targets import arguments_of
from launcher.errors import Refusal, refusal
from launcher.optim.built_in_schedules import ScheduleLength

# What torch, Transformers, timm and schedulers written after them call the length of the run, and of the warm-up.
_LENGTH_NAMES = (
    *("total_steps", "T_max", "num_training_steps", "t_initial", "total_iters"),
    *("max_steps", "max_iters", "num_steps", "total_num_steps", "num_total_steps"),
)
_WARMUP_NAMES = ("warmup_steps", "num_warmup_steps", "warmup_t", "warmup_iters")
# With one of these, the user gives the length in another way.
_INSTEAD_OF_LENGTH = ("epochs", "steps_per_epoch", "num_stable_steps")


@dataclass
class SchedulerCall:
    """The arguments for one phase. `chosen` has those that the launcher has chosen."""

    arguments: dict[str, Any]
    chosen: dict[str, Any] = field(default_factory=dict)
    warmup: int = 0  # the updates of the launcher's own warm-up, for a scheduler that has none
    length: int | None = None  # if the scheduler was given the length of the run


class NamedScheduler:
    """Imports `scheduler._target_`, and refuses arguments that it does not take and missing ones."""

    def __init__(self, config: Config) -> None:
        assert isinstance(config.scheduler, dict)
        self.target, self._settings = config.scheduler["_target_"], config.schedule
        self.function = load_class("scheduler", self.target)
        given = {k: v for k, v in arguments_of(config.scheduler).items() if k not in SHARED_SCHEDULER_KEYS}
        names = _parameter_names(self.function)
        self._given = {k: v for k, v in given.items() if v is not None or k not in _LENGTH_NAMES}
        self.by_epoch = self._settings.interval == "epoch" or given.get("t_in_epochs") is True

        has_length = any(self._given.get(name) is not None for name in (*_LENGTH_NAMES, *_INSTEAD_OF_LENGTH))
        self._length_name = None if has_length else next((name for name in _LENGTH_NAMES if name in names), None)
        has_warmup = self._settings.warmup_steps != 0 or config.scheduler.get("warmup_steps") == 0
        self._warmup_name = next((name for name in _WARMUP_NAMES if name in names and has_warmup), None)
        if self._warmup_name in given:
            why = f"scheduler.{self._warmup_name} is the warm-up too."
            raise refusal(f"scheduler.warmup_steps={self._settings.warmup_steps}", why, "Give only one of the two.")
        offered = {"t_in_epochs": self.by_epoch, "mode": config.objective.mode}
        takes = {"t_in_epochs": "t_in_epochs" in names, "mode": {"mode", "patience"} <= set(names)}
        self._chosen = {name: value for name, value in offered.items() if takes[name] and name not in given}

        supplied = [*filter(None, (self._length_name, self._warmup_name)), *self._chosen]
        _check_arguments(self.function, self._given | dict.fromkeys(supplied))

    @property
    def gets_length(self) -> bool:
        return self._length_name is not None

    @property
    def needs_length(self) -> bool:
        return self.gets_length or _has_share([self._given, self._settings.warmup_steps])

    def call_for(self, length: ScheduleLength) -> SchedulerCall:
        count = partial(length.epochs if self.by_epoch else length.updates, f"scheduler={self.target}")
        call = SchedulerCall(_with_shares_resolved(self._given, count), dict(self._chosen))
        call.warmup = length.warmup(self._settings)
        if self._warmup_name:
            # A scheduler that counts epochs cannot warm up by steps, so the launcher does it then.
            call.chosen[self._warmup_name] = 0 if self.by_epoch else call.warmup
            call.warmup -= call.chosen[self._warmup_name]
        if self._length_name:
            call.length = call.chosen[self._length_name] = count() if self.by_epoch else max(1, count() - call.warmup)
        return call

    def build(self, optimizer: Optimizer, call: SchedulerCall) -> Any:
        try:
            return _call(self.function, optimizer, call.arguments | call.chosen)
        except Refusal:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AssertionError) as error:
            chosen = ", ".join(f"{name}={value}" for name, value in call.chosen.items())
            why = f"Building it for {type(optimizer).__name__} failed: {type(error).__name__}: {error}"
            fix = "Correct its arguments." + (f" The launcher gave it {chosen}." if chosen else "")
            raise refusal(f"scheduler={self.target}", why, fix) from None


def _parameter_names(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def _check_arguments(function: Any, arguments: dict[str, Any]) -> None:
    if "optimizer" in arguments:
        raise refusal("scheduler.optimizer", "The launcher gives the scheduler its optimizer.", "Leave that key out.")
    names = _parameter_names(function)
    if "optimizer" in names[1:]:
        check_call("scheduler", function, arguments | {"optimizer": None})
    else:
        check_call("scheduler", function, arguments, supplied=1)


def _call(function: Any, optimizer: Optimizer, arguments: dict[str, Any]) -> Any:
    """The optimizer is the argument of that name, or else the first one."""
    arguments = {name: _build_nested(value, optimizer) for name, value in arguments.items()}
    if "optimizer" in _parameter_names(function)[1:]:
        return function(optimizer=optimizer, **arguments)
    return function(optimizer, **arguments)


def _build_nested(value: Any, optimizer: Optimizer) -> Any:
    """Builds the `_target_`s in an argument: the schedulers of a `SequentialLR`, or the function of a `LambdaLR`."""
    if isinstance(value, list):
        return [_build_nested(item, optimizer) for item in value]
    if not isinstance(value, dict) or "_target_" not in value:
        return value
    function = load_class("scheduler", str(value["_target_"]))
    arguments = {name: item for name, item in arguments_of(value).items() if name != "_partial_"}
    if "optimizer" in _parameter_names(function):
        _check_arguments(function, arguments)
        return _call(function, optimizer, arguments)
    bound = partial(function, **{name: _build_nested(item, optimizer) for name, item in arguments.items()})
    return bound if value.get("_partial_") else bound()


def _has_share(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_share, value.values() if isinstance(value, dict) else value))
    return parse_share(value) is not None


def _with_shares_resolved(value: Any, count: Callable[[], int]) -> Any:
    if isinstance(value, dict):
        return {name: _with_shares_resolved(item, count) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_shares_resolved(item, count) for item in value]
    share = parse_share(value)
    return value if share is None else math.ceil(share * count())
