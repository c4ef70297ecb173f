"""How much of the data a run has used."""

from dataclasses import dataclass
from typing import Any

from launcher.config.schema import Length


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


def has_state(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
