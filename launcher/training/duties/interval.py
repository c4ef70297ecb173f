"""Deciding when `validate.every` or `checkpoint.every` has passed."""

import time

from launcher.config.period import parse_period
from launcher.data.position import Position


class Interval:
    """One `every` setting, in steps, batches, epochs or seconds. None means never."""

    def __init__(self, every: int | str | None) -> None:
        self._period = None if every is None else parse_period(every)
        self.restart()

    @property
    def counts_epochs(self) -> bool:
        return self._period is not None and self._period.unit == "epochs"

    @property
    def counts_seconds(self) -> bool:
        return self._period is not None and self._period.unit == "seconds"

    def restart(self) -> None:
        self._since = time.monotonic()

    def time_is_up(self, share: float = 1.0) -> bool:
        """By this rank's clock. Clocks differ, so the ranks must agree on the answer before they act on it."""
        period = self._period
        return period is not None and self.counts_seconds and time.monotonic() - self._since >= share * period.amount

    def is_due(self, before: Position, after: Position, time_is_up: bool) -> bool:
        """Whether the interval ended in the step from `before` to `after`. `time_is_up` is the agreed answer."""
        if self._period is None or self.counts_seconds:
            return time_is_up
        field = "epoch" if self._period.unit == "epochs" else self._period.unit
        return getattr(after, field) // self._period.amount > getattr(before, field) // self._period.amount
