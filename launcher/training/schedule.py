"""The learning rate by the number of applied updates."""

import math
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from launcher.config.schema import Scheduler
from launcher.errors import refusal


def build_scheduler(optimizer: Optimizer, settings: Scheduler, total: int | None) -> LambdaLR | None:
    """None for a constant rate, which so stays the optimizer's own business."""
    if settings.name == "constant" and not settings.warmup_steps:
        return None
    if total is None and settings.name in ("cosine", "linear"):
        why = "The schedule needs the number of steps, which a stream tells only once it has been read."
        fix = "Add scheduler.total_steps=N, or give the length as max_length.steps or .batches."
        raise refusal(f"scheduler={settings.name}", why, fix)
    floors = [min(1.0, settings.min_lr / float(g["lr"])) if g["lr"] else 0.0 for g in optimizer.param_groups]
    return LambdaLR(optimizer, [partial(factor, settings, total or 1, floor) for floor in floors])


def factor(settings: Scheduler, total: int, floor: float, updates: int) -> float:
    """The share of the full rate for the update that follows `updates` others."""
    if updates < settings.warmup_steps:
        return (updates + 1) / settings.warmup_steps
    updates -= settings.warmup_steps
    if settings.name == "step":
        return max(floor, settings.gamma ** (updates // settings.step_size))
    done = min(1.0, updates / max(1, total - settings.warmup_steps))
    left = {"constant": 1.0, "linear": 1.0 - done, "cosine": (1.0 + math.cos(math.pi * done)) / 2}[settings.name]
    return floor + (1.0 - floor) * left if left < 1.0 else 1.0
