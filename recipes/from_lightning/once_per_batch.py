"""Refusing what `training_step` means to do once per batch, in a job that has micro-batches or several ranks."""

import dis
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Real
from typing import Any, NoReturn

import torch

from launcher.engine.engine import Engine
from launcher.errors import refusal
from launcher.model.users_code import is_users_class
from launcher.recipes.from_lightning.driver import Driver
from launcher.recipes.from_lightning.side_effects import own_attributes
from launcher.torch_private import version_of

_TO_A_HOOK = "Move that to on_train_batch_start or on_train_batch_end."
_COLLECT = "Use self.log with on_epoch=True, a torchmetrics object, or append to a list. Count with self.global_step."


@contextmanager
def refusing_changes(driver: Driver) -> Iterator[None]:
    """Goes around a pass."""
    rates, before = _rates(driver), _running_values(driver)
    yield
    if _rates(driver) != rates:
        _refuse("the learning rate", f"{_TO_A_HOOK} Or return the scheduler from configure_optimizers.")
    for name, now in _running_values(driver).items():
        if now != before.get(name, now):
            _refuse(f"self.{name}", _COLLECT)


def refuse_moving_averages(engine: Engine) -> None:
    """For frozen weights that a pass has changed, such as a teacher's. A trained one may be clamped in each pass."""
    if keys := engine.strategy.state.found_keys:
        for name, parameter in engine.model.named_parameters():
            if not parameter.requires_grad and name in keys:
                _refuse(f"self.{name}", _TO_A_HOOK)


def _rates(driver: Driver) -> list[Any]:
    return [_mark(group.get("lr")) for each in driver.optimizers for group in each.param_groups]


def _running_values(driver: Driver) -> dict[str, Any]:
    """Enough to notice a change of the module's counters and sums, and of the containers that its hooks read."""
    module, values = driver.module, dict[str, Any]()
    attributes = own_attributes(module)
    for prefix, owner in [*attributes.items(), *driver.effects.parts.items()]:
        for name in _counted(type(owner)):  # type: ignore[arg-type]
            if _is_number(value := getattr(owner, name, None)):
                values[f"{prefix}.{name}".lstrip(".")] = _mark(value)
    for name, each in attributes.items():
        if isinstance(each, dict | set | deque) and name in driver.effects.read_later:
            items = each.values() if isinstance(each, dict) else each
            values[name] = [_mark(item) for item in items if _is_number(item)]
    return values


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_inference()
    return isinstance(value, Real) and not isinstance(value, bool)


def _mark(value: Any) -> Any:
    """It does not wait for the GPU."""
    if isinstance(value, torch.Tensor):
        return id(value), version_of(value)
    return repr(value)


@cache
def _counted(kind: type) -> set[str]:
    """The attributes that one of the user's methods takes further in one line, as `self.total += n` does."""
    names = set()
    for base in filter(is_users_class, kind.__mro__):
        for method in filter(inspect.isfunction, vars(base).values()):
            code = inspect.unwrap(method).__code__
            lines, line, read, assigned = dict(dis.findlinestarts(code)), None, set[Any](), set[str]()
            for each in dis.get_instructions(code):
                line = lines.get(each.offset, line)
                if each.opname == "LOAD_ATTR" and each.argval not in assigned:
                    read.add((each.argval, line))
                elif each.opname == "STORE_ATTR" and (each.argval, line) in read:
                    names.add(each.argval)
                elif each.opname == "STORE_ATTR":
                    assigned.add(each.argval)
    return names


def _refuse(what: str, fix: str) -> NoReturn:
    why = "It runs once for each micro-batch, on that slot alone, so the result would not be Lightning's."
    raise refusal(f"training_step changes {what}", why, f"{fix} Or train on one slot, without micro_batch_size.")
