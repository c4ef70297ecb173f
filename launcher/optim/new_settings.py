"""Giving optimizers and their schedules new settings, although a checkpoint holds the old ones.

An optimizer is built from the new config, and loading then replaces its numbers. This module puts the new ones back.
The state that training has gathered, such as Adam's moments, stays.
"""

import copy
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import optim

from launcher.errors import Refusal, refusal
from launcher.optim.schedule import Schedule

Values = dict[str, Any]  # a parameter group without its parameters
Changes = Mapping[str, tuple[Any, Any]]  # the old and the new value, by name

# For each optimizer that `optimizer=` has built: the values that each of its groups has not set itself.
_configured: weakref.WeakKeyDictionary[optim.Optimizer, list[Values]] = weakref.WeakKeyDictionary()


def build_configured(kind: Any, groups: list[Values], arguments: Values) -> optim.Optimizer:
    """Builds the config's optimizer, and remembers which of its values come from the config."""
    own = {id(parameter): set(group) for group in groups for parameter in map(_unnamed, group["params"][:1])}
    optimizer = kind(groups, **arguments)
    _configured[optimizer] = [
        {key: value for key, value in group.items() if key not in own.get(id(next(iter(group["params"]), 0)), ())}
        for group in optimizer.param_groups
    ]
    return optimizer


def _unnamed(parameter: Any) -> Any:
    return parameter[1] if isinstance(parameter, tuple) else parameter


def groups_following(optimizer: optim.Optimizer, name: str) -> list[int]:
    """The places of the groups that get their value of this name from the config."""
    return [place for place, values in enumerate(_configured.get(optimizer, ())) if name in values]


def cannot_change(key: str, why: str) -> Refusal:
    fix = "Leave it as it was, or start a new run from the weights with init_from=."
    return refusal(f"resuming with another {key}", why, fix)


@contextmanager
def keeping_new_settings(
    optimizer: optim.Optimizer, schedule: Schedule | None, changes: Changes, has_new_length: bool
) -> Iterator[None]:
    """Goes around the loading. Afterwards the rates are those that the new settings would have given by now."""
    taken = {name: places for name in changes if (places := groups_following(optimizer, name))}
    for name, places in taken.items():
        _require_effect(optimizer, name, changes[name][0], places)
    if not (taken or (schedule and has_new_length)):
        yield
        return
    built, at_start = _values(optimizer), schedule and copy.deepcopy(schedule.state_dict())
    yield
    loaded, new = _values(optimizer), built
    if schedule and at_start and not schedule.follows_objective:
        _set(optimizer, built)
        schedule.replay(at_start)
        new = _values(optimizer)
        _set(optimizer, loaded)
    for place, group in enumerate(optimizer.param_groups):
        names = {name for name, places in taken.items() if place in places}
        if schedule and schedule.follows_objective:
            if "lr" in names:  # What the validations have taken off so far stays off.
                schedule.change_full_rate(place, *changes["lr"])
            names -= {"lr"}
        elif "lr" in names or (schedule and has_new_length):
            if not has_new_length and schedule and new[place]["lr"] == loaded[place]["lr"] != 0:
                raise cannot_change("optimizer.lr", "The scheduler gives the same rate with it, so it has no effect.")
            names |= {"lr", "initial_lr", *(key for key, value in built[place].items() if new[place][key] is not value)}
        group.update(_only(new[place], names))


def _require_effect(optimizer: optim.Optimizer, name: str, old: Any, places: Sequence[int]) -> None:
    key, kind = f"optimizer.{name}", type(optimizer).__name__
    if name.startswith("initial_") or (name == "lr" and isinstance(optimizer, optim.Rprop)):
        raise cannot_change(key, f"{kind} reads it only in its first step.")
    if name == "momentum" and not old and not isinstance(optimizer, optim.SGD):
        raise cannot_change(key, f"{kind} began without momentum, and cannot add that to its state.")
    for place in places:
        group, value = optimizer.param_groups[place], _configured[optimizer][place][name]
        is_cycled = name in ("momentum", "betas") and "max_momentum" in group
        if is_cycled or group.get("initial_lr" if name == "lr" else name, value) != value:
            raise cannot_change(key, "The scheduler sets this value itself, so it has no effect.")


def _only(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _values(optimizer: optim.Optimizer) -> list[Values]:
    return [_only(group, group.keys() - {"params"}) for group in optimizer.param_groups]


def _set(optimizer: optim.Optimizer, values: list[Values]) -> None:
    for group, each in zip(optimizer.param_groups, values, strict=True):
        group.update(each)
