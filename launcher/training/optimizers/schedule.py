"""The learning rate as a function of the number of applied updates. A skipped step does not count."""

import math
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from launcher.config.schema import Scheduler
from launcher.errors import refusal


def schedule_length(settings: Scheduler, first_length: int | None, run_length: int | None) -> int | None:
    """The steps that the schedule spans. A run that is resumed and extended keeps the length of its first start."""
    return settings.total_steps or first_length or run_length


def build_scheduler(optimizer: Optimizer, settings: Scheduler, total: int | None) -> LambdaLR | None:
    """Returns None for a constant rate, so that the launcher never touches the optimizer's rate."""
    if settings.name == "constant" and not settings.warmup_steps:
        return None
    if total is None and settings.name in ("cosine", "linear"):
        why = "The schedule needs the number of steps, and the length of a stream is not known before it is read."
        fix = "Add scheduler.total_steps=N, or give the length as max_length.steps or .batches."
        raise refusal(f"scheduler={settings.name}", why, fix)
    if any(group.get("lr") is None for group in optimizer.param_groups):
        what = f"scheduler={settings.name}" if settings.name != "constant" else "scheduler.warmup_steps"
        why = f"A schedule scales the learning rate, and this {type(optimizer).__name__} has none: it chooses its own."
        fix = "Use scheduler=constant scheduler.warmup_steps=0, or set the optimizer up with a fixed optimizer.lr."
        raise refusal(what, why, fix)
    floors = [min(1.0, settings.min_lr / float(g["lr"])) if g["lr"] else 0.0 for g in optimizer.param_groups]
    return LambdaLR(optimizer, [partial(factor, settings, total or 1, floor) for floor in floors])


def factor(settings: Scheduler, total: int, floor: float, updates: int) -> float:
    """The fraction of the full rate to use after `updates` updates. `floor` is the smallest fraction."""
    if updates < settings.warmup_steps:
        return (updates + 1) / settings.warmup_steps
    updates -= settings.warmup_steps
    if settings.name == "step":
        return max(floor, settings.gamma ** (updates // settings.step_size))
    done = min(1.0, updates / max(1, total - settings.warmup_steps))
    left = {"constant": 1.0, "linear": 1.0 - done, "cosine": (1.0 + math.cos(math.pi * done)) / 2}[settings.name]
    return floor + (1.0 - floor) * left if left < 1.0 else 1.0
