"""A run whose batch size or aggregation a resume has changed."""

import math
from dataclasses import dataclass
from typing import Any

from launcher.config.schema import Length
from launcher.data.position import Position

EARLIER_BATCHES = "earlier_batches"  # its entry in the loader's state


@dataclass(frozen=True)
class EarlierBatches:
    """For each change: its position, and the batch size before it."""

    changes: tuple[tuple[Position, int], ...] = ()

    @staticmethod
    def from_state(state: list[dict[str, Any]]) -> "EarlierBatches":
        return EarlierBatches(tuple((Position(**each["until"]), each["size"]) for each in state))

    @property
    def end(self) -> Position:
        """Where the batches and steps of today's size begin."""
        return self.changes[-1][0] if self.changes else Position()

    def size_at(self, epoch: int, offset: int, now: int) -> int:
        """The size that the batch at this place has had. A stream that is read again must be read in the same way."""
        earlier = (size for until, size in self.changes if until.epoch == epoch and offset < until.offset)
        return next(earlier, now)

    def dropped(self, epoch: int, examples: int, size: int) -> int:
        """How many of an epoch's `examples` come after its last whole batch."""
        return max(0, examples - (self.end.offset if epoch == self.end.epoch else 0)) % size

    def batches_after(self, length: Length, examples: int, size: int, drop_last: bool) -> int:
        """The batches from `end` on, for a length in epochs or records. An epoch has that many `examples`."""
        start = self.end
        whole = examples - examples % size * drop_last
        first = max(0, examples - start.offset) - self.dropped(start.epoch, examples, size) * drop_last
        if start.has_reached(length):
            return 0
        left = start.records_left(length) or first + ((length.epochs or 1) - start.epoch - 1) * whole
        epochs, rest = divmod(max(0, left - first), whole)
        return math.ceil(min(left, first) / size) + epochs * math.ceil(whole / size) + math.ceil(rest / size)
