"""Calling a phase's schedulers at the right moments, and keeping their state."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from launcher.config.schema import Objective
from launcher.errors import refusal

# plain: `step()`. counted: timm's `step_update(updates)` and `step(epoch)`. metric: `step(value)`.
Kind = Literal["plain", "counted", "metric"]


def kind_of(scheduler: Any) -> Kind:
    """How the scheduler is stepped, as the arguments of its `step` show."""
    name = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        fix = "Give an object with step(), state_dict() and load_state_dict(), such as torch's LambdaLR."
        raise refusal(f"a {name} is not a scheduler", "It has no step().", fix)
    parameters = inspect.signature(scheduler.step).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not required:
        return "plain"
    if hasattr(scheduler, "step_update"):
        return "counted"
    if len(required) == 1 and re.search("metric|loss|score", required[0]):
        return "metric"
    fix = "Define step(), step_update(updates), or step(metric) for the objective after each validation."
    raise refusal(f"{name}.step({', '.join(required)})", "The launcher does not know what to pass to it.", fix)


class Schedule:
    """The schedulers of one phase. They count the updates that were applied, or with `by_epoch` the epochs.

    During the first `warmup` updates the rates are scaled down, and schedulers that count updates wait. After `length`
    updates or epochs the schedulers stop, so a longer run keeps the last rate: most would rise again, or raise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[Any],
        *,
        by_epoch: bool = False,
        warmup: int = 0,
        length: int | None = None,
        objective: Objective | None = None,
    ) -> None:
        self._optimizer, self.schedulers = optimizer, list(schedulers)
        self._kinds = [kind_of(scheduler) for scheduler in schedulers]
        self._by_epoch, self._warmup, self._length = by_epoch, warmup, length
        self._objective = objective if self.follows_objective else None
        self._updates = self._epoch = 0
        self._full_rates: list[float] | None = None  # during the warm-up, the rates that the schedulers have set
        self._scale_rates()

    @property
    def follows_objective(self) -> bool:
        return "metric" in self._kinds

    def begin_step(self, epoch: int) -> None:
        while self._by_epoch and self._epoch < epoch:
            self._epoch += 1
            with self._at_full_rates(), warnings.catch_warnings():
                # After a resume, torch thinks that the optimizer has never stepped.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._advance(self._epoch)

    def after_update(self) -> None:
        with self._at_full_rates():
            self._updates += 1
            if not self._by_epoch and self._updates > self._warmup:
                self._advance(self._updates - self._warmup)

    def after_validation(self, metrics: Mapping[str, Any]) -> None:
        """A validation without items has no objective, and does not count."""
        if self._objective is None or (value := metrics.get(self._objective.name_in(metrics))) is None:
            return
        with self._at_full_rates():
            for scheduler, kind in zip(self.schedulers, self._kinds, strict=True):
                if kind == "metric":
                    scheduler.step(value)

    def replay(self, at_start: dict[str, Any]) -> None:
        """Goes from the state `at_start` to this step again. The groups must have their values of that time."""
        updates, epoch = self._updates, self._epoch
        self.load_state_dict(at_start)
        self.begin_step(epoch)
        with self._at_full_rates(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer does not step.
            self._updates = updates
            for count in range(0 if self._by_epoch else updates - self._warmup):
                self._advance(count + 1)

    def change_full_rate(self, place: int, old: float, new: float) -> None:
        """Gives the group at `place` the share of `new` that it has had of `old`, but no less than a `min_lr`."""
        with self._at_full_rates():
            group, floors = self._optimizer.param_groups[place], getattr(self.schedulers[0], "min_lrs", None)
            group["lr"] = max(new * (group["lr"] / old) if old else new, min(new, floors[place]) if floors else 0.0)

    def ends_at_zero(self) -> bool:
        """Whether the schedulers, which stop one step before their `length`, are on the way to a rate of 0."""
        if self._length is None or self.follows_objective:
            return False
        groups = self._optimizer.param_groups
        state, values = (
            copy.deepcopy(self.state_dict()),
            [group | {"lr": copy.deepcopy(group["lr"])} for group in groups],
        )
        done = self._epoch if self._by_epoch else max(0, self._updates - self._warmup)
        with self._at_full_rates(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for count in range(done + 1, self._length):
                self._step(count)
            is_zero = all(map(_has_no_rate, groups))  # OneCycleLR is lowest in its last step.
            self._step(self._length)
            is_zero = is_zero or all(map(_has_no_rate, groups))
        self.load_state_dict(state)
        for group, before in zip(groups, values, strict=True):
            group.update(before)
        return is_zero

    def _advance(self, count: int) -> None:
        if self._length is None or count < self._length:
            self._step(count)

    def _step(self, count: int) -> None:
        for scheduler, kind in zip(self.schedulers, self._kinds, strict=True):
            if kind == "plain":
                scheduler.step()
            elif kind == "counted":
                (scheduler.step if self._by_epoch else scheduler.step_update)(count)

    @contextmanager
    def _at_full_rates(self) -> Iterator[None]:
        """Many schedulers compute the next rate from the one in the optimizer, so they must not see the warm-up."""
        if self._full_rates is not None:
            self._set_rates(self._full_rates)
            self._full_rates = None
        yield
        self._scale_rates()

    def _scale_rates(self) -> None:
        if self._updates < self._warmup:
            self._full_rates = [float(group["lr"]) for group in self._optimizer.param_groups]
            self._set_rates([rate * ((self._updates + 1) / self._warmup) for rate in self._full_rates])

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def state_dict(self) -> dict[str, Any]:
        """The keys are stored in checkpoints. Functions are left out: building the scheduler makes them again."""
        return {
            "schedulers": [_without_functions(scheduler.state_dict()) for scheduler in self.schedulers],
            "updates": self._updates,
            "epoch": self._epoch,
            "full_rates": self._full_rates,
            "objective": self._objective and asdict(self._objective),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["schedulers"]) != len(self.schedulers):
            raise ValueError(f"They had {len(state['schedulers'])} schedulers, and now have {len(self.schedulers)}")
        self._updates, self._epoch, self._full_rates = state["updates"], state["epoch"], state["full_rates"]
        if state["objective"] != (self._objective and asdict(self._objective)):
            return  # The best value so far is that of another metric. The rates stay, and the patience starts again.
        for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
            if isinstance(saved, dict):
                saved = {key: value for key, value in scheduler.state_dict().items() if callable(value)} | saved
            scheduler.load_state_dict(saved)


def _has_no_rate(group: dict[str, Any]) -> bool:
    """OneCycleLR ends at a ten-thousandth of its first rate, which trains no more than 0 does."""
    return bool(group["lr"] <= 2e-4 * group.get("initial_lr", 0))


def _without_functions(state: Any) -> Any:
    """A callable object with attributes may have state of its own, so it is not left out."""
    if not isinstance(state, dict):
        return state
    return {key: v for key, v in state.items() if not (inspect.isroutine(v) or isinstance(v, partial))}


def require_lr_scale_applied(optimizers: Sequence[Optimizer], schedule: Schedule | None) -> None:
    """Refuses groups with an `lr_scale`, as timm's layer decay gives them, if it has had no effect on their rates."""
    # torch's schedulers are known to ignore it. Any other may apply it, and so may an optimizer that declares it.
    if schedule and not all(type(each).__module__.startswith("torch.") for each in schedule.schedulers):
        return
    groups = [g for each in optimizers if "lr_scale" not in getattr(each, "defaults", ()) for g in each.param_groups]
    rates = {float(group.get("lr") or 0) for group in groups}
    if len({group.get("lr_scale", 1) for group in groups}) > 1 and len(rates) == 1 and rates != {0}:
        why = "Nothing applies it, so there would be no layer decay. Only timm's schedulers read lr_scale."
        fix = 'Use one, such as timm.scheduler.CosineLRScheduler, or give each group its own "lr".'
        raise refusal("the parameter groups have an lr_scale", why, fix)
