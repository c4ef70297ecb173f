"""What all streams have in common: the end of an epoch shows only when they are read further."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from launcher.config.schema import Length
from launcher.data.batches import Batch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import OR_ALLOW_CHANGES, Bookmark, Position
from launcher.errors import TrainingError, refusal

SEED_THE_STREAM = (
    "Give its shuffle a seed, or let it draw from torch's, NumPy's or Python's global generator (for WebDataset, use "
    ".shuffle(n, rng=random))."
)


def stated_length(stream: Any) -> int | None:
    try:
        return len(stream) or None
    except (TypeError, NotImplementedError):
        return None


class StreamedSource(ABC):
    """The part of a `Source` that keeps the position, and the batch that was read to see whether the epoch goes on."""

    examples: int | None = None
    is_shared = True
    left_over = 0
    ready = ()  # The step after an epoch's end may have run the user's code, so a stream promises nothing.

    def __init__(self, name: str, drop_last: bool) -> None:
        self.name, self.drop_last = name, drop_last
        self.seek(Position(), Bookmark())

    @abstractmethod
    def read_next(self, batcher: MicroBatcher, records: int | None) -> tuple[Batch, Bookmark] | None:
        """The batch at `position`, with the bookmark after it. At the epoch's end, it calls `end_epoch`."""

    @abstractmethod
    def finish_epoch(self, dropped: int) -> Bookmark:
        """Looks at an epoch that has ended. Returns what a resume needs to begin the next one."""

    def seek(self, position: Position, bookmark: Bookmark) -> None:
        self.position, self.bookmark = position, bookmark
        self.iteration: Iterator[Any] | None = None  # of the running epoch
        self._next: tuple[Batch, Bookmark] | None = None

    def batches(self, batcher: MicroBatcher, length: Length) -> Iterator[Batch]:
        while not self.position.has_reached(length):
            self.read_ahead(batcher, length, 1)
            if self._next:
                (batch, self.bookmark), self._next = self._next, None
                size = min(batcher.global_batch_size, self.position.records_left(length) or batcher.global_batch_size)
                self.position = self.position.after_batch(batch.examples if self.is_shared else size, batch.examples)
                yield batch

    def read_ahead(self, batcher: MicroBatcher, length: Length, batches: int) -> None:
        self._next = self._next or self.read_next(batcher, self.position.records_left(length))

    def refuse_other_examples(self, batcher: MicroBatcher) -> None:
        if not batcher.allow_changed_data:
            why = f"{self.name} was read again, and came in another order or with other values than before."
            fix = (
                f"If the data have changed, restore them. If the order is random: {SEED_THE_STREAM} {OR_ALLOW_CHANGES}"
            )
            raise refusal("the run cannot be resumed", why, fix)

    def end_epoch(self, dropped: int) -> None:
        """`dropped` is the size of the short batch that `drop_last` has left out."""
        if self.position.offset == 0:
            raise TrainingError(
                f"{self.name} gave no {'whole batch' if self.drop_last else 'examples'} in epoch "
                f"{self.position.epoch}. A stream must start from the beginning each time it is iterated."
            )
        last = self.finish_epoch(dropped)
        self.seek(self.position.after_epoch(), Bookmark())
        self.bookmark = last
