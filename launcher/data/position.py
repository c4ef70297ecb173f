"""How much of the data a run has used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from launcher.config.schema import Length

OR_ALLOW_CHANGES = "To go on anyway, add allow_changed_data=true."


@dataclass(frozen=True)
class Position:
    """A place in the data. It does not depend on the ranks, so a run can resume from it on any number of slots.

    The field names are stored in checkpoints.
    """

    epoch: int = 0
    offset: int = 0  # examples since the start of the epoch
    batches: int = 0
    steps: int = 0
    records: int = 0  # examples since the start of the run

    def after_batch(self, offset: int, records: int) -> "Position":
        return Position(self.epoch, self.offset + offset, self.batches + 1, self.steps, self.records + records)

    def after_step(self) -> "Position":
        return Position(self.epoch, self.offset, self.batches, self.steps + 1, self.records)

    def after_epoch(self) -> "Position":
        return Position(self.epoch + 1, 0, self.batches, self.steps, self.records)

    def records_left(self, length: Length) -> int | None:
        """None if the length is not given in records."""
        return length.records and max(0, length.records - self.records)

    def has_reached(self, length: Length) -> bool:
        limits = ((length.batches, self.batches), (length.steps, self.steps), (length.epochs, self.epoch))
        return any(limit is not None and used >= limit for limit, used in limits) or self.records_left(length) == 0


@dataclass(frozen=True)
class Bookmark:
    """What one rank needs, besides the `Position`, to go on in a stream."""

    state: Any = None  # the stream's `state_dict()` after the last batch, which may be that of the epoch before
    checksum: int | None = None  # of this epoch's examples so far, to check a stream that is read again


class Shown(Protocol):
    """What the user's `progress` reads."""

    step: int
    epoch: int
    total_steps: int | None


@dataclass
class ReadingProgress:
    """Shows the user's code the step and the epoch of the batch that it reads, which may be far ahead of training."""

    shown: Shown
    batches_per_step: int
    start: Position = Position()  # any position between two steps

    @contextmanager
    def at(self, batch: int, epoch: int) -> Iterator[None]:
        """`batch` counts the run's batches from 0."""
        shown, start = self.shown, self.start
        before = shown.step, shown.epoch
        shown.step, shown.epoch = start.steps + 1 + (batch - start.batches) // self.batches_per_step, epoch
        try:
            yield
        finally:
            shown.step, shown.epoch = before


def has_state(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
