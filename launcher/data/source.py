"""What the loader needs of a dataset, whether that is indexed, a stream, or a stream in shards."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from launcher.config.schema import Length
from launcher.data.batches import Batch, LocalBatch
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Bookmark, Position


class Source(Protocol):
    """Gives a dataset's batches. All ranks must make the same calls, except for `from_the_start`."""

    position: Position  # after the last batch that was given
    bookmark: Bookmark
    is_shared: bool  # false if each rank has a stream of its own
    examples: int | None  # None for a stream
    left_over: int  # the examples that `drop_last` has taken off `epoch_size`

    @property
    def ready(self) -> Sequence[Batch]:
        """The next batches that are read, so that giving them runs no code of the user's."""

    def epoch_size(self) -> int | None:
        """The examples that an epoch uses on all ranks together. None if a stream does not say."""

    def batches(self, batcher: MicroBatcher, length: Length) -> Iterator[Batch]:
        """From `position` on, which it moves."""

    def seek(self, position: Position, bookmark: Bookmark) -> None:
        """The next call of `batches` starts there."""

    def read_ahead(self, batcher: MicroBatcher, length: Length, batches: int) -> None:
        """Reads up to that many batches of this epoch. A stream always reads one, which shows if the epoch is over."""

    def from_the_start(self, batcher: MicroBatcher, ahead: bool, records: int | None) -> Iterator[LocalBatch]:
        """One unshuffled epoch, or `records` examples of it. It changes nothing. `ahead` allows loader processes."""

    def state_dict(self) -> dict[str, Any]:
        """This source's entries of the loader's state."""

    def load_state_dict(self, batcher: MicroBatcher, position: Position, state: dict[str, Any]) -> None: ...
