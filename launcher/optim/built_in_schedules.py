"""The length of a schedule, and the built-in schedules."""

import math
from dataclasses import dataclass
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from launcher.config.period import parse_share
from launcher.config.schema import Scheduler
from launcher.errors import refusal


def schedule_length(settings: Scheduler, first_length: int | None, run_length: int | None) -> int | None:
    """The steps that the schedule spans. A run that is resumed and extended keeps the length of its first start."""
    return settings.total_steps or first_length or run_length


@dataclass(frozen=True)
class ScheduleLength:
    """What one phase's schedule spans. If that is not known, asking for it is refused in the name of `what`."""

    steps: int | None
    every: int = 1
    steps_per_epoch: float | None = None

    def updates(self, what: str) -> int:
        if self.steps is None:
            why = (
                "The schedule needs the number of steps, which is not known for a stream, or with max_time alone, "
                "or if order() gives more batches in some epochs than in others."
            )
            fix = "Add scheduler.total_steps=N, or give the length as max_length.steps or .batches."
            raise refusal(what, why, fix)
        return max(1, self.steps // self.every)

    def epochs(self, what: str) -> int:
        if self.steps is None or self.steps_per_epoch is None:
            why = "It is stepped once per epoch, and the number of the run's epochs is not known before it starts."
            fix = "Give the length as max_length.epochs, on data that have a length, or use scheduler.interval=step."
            raise refusal(what, why, fix)
        return max(1, round(self.steps / self.steps_per_epoch))

    def warmup(self, settings: Scheduler) -> int:
        """The updates of the warm-up. A share is rounded up, as in Transformers."""
        if (share := parse_share(settings.warmup_steps)) is None:
            return int(settings.warmup_steps)
        return math.ceil(share * self.updates(f"scheduler.warmup_steps={settings.warmup_steps}"))


def built_in_scheduler(optimizer: Optimizer, settings: Scheduler, length: ScheduleLength) -> LambdaLR:
    """If it counts epochs, it has no warm-up, since that counts updates."""
    by_epoch, total = settings.interval == "epoch", 1
    if settings.name in ("cosine", "linear"):
        total = (length.epochs if by_epoch else length.updates)(f"scheduler={settings.name}")
    warmup = 0 if by_epoch else length.warmup(settings)
    floors = [min(1.0, settings.min_lr / float(g["lr"])) if g["lr"] else 0.0 for g in optimizer.param_groups]
    return LambdaLR(optimizer, [partial(factor, settings, warmup, total, floor) for floor in floors])


def factor(settings: Scheduler, warmup: int, total: int, floor: float, updates: int) -> float:
    """The fraction of the full rate to use after `updates` updates. `floor` is the smallest fraction."""
    if updates < warmup:
        return (updates + 1) / warmup
    updates -= warmup
    if settings.name == "step":
        return max(floor, settings.gamma ** (updates // settings.step_size))
    done = min(1.0, updates / max(1, total - warmup))
    left = {"constant": 1.0, "linear": 1.0 - done, "cosine": (1.0 + math.cos(math.pi * done)) / 2}[settings.name]
    return floor + (1.0 - floor) * left if left < 1.0 else 1.0
