"""Reading one epoch of some shards, from its beginning or from a saved place.

A shard is read as a sequence of parts, such as its files. A resume starts in the part that it had reached. If that part
has no state that can be loaded, the part is read again up to the saved place.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from launcher.data.batches import MicroBatch
from launcher.data.examples import Examples
from launcher.data.inspection import fingerprint
from launcher.data.micro_batches import MicroBatcher
from launcher.data.position import Position, has_state
from launcher.data.seeding import derive_seed, seed_generators
from launcher.data.streams import hugging_face
from launcher.data.streams.reading import CHECKED_EXAMPLES
from launcher.data.streams.sharded import web_dataset
from launcher.data.streams.sharded.shards import Shards

# A shuffle buffer mixes the examples of this many files. It is Hugging Face's default too.
_SHUFFLED_FILES = 10


@dataclass(frozen=True)
class ShardPlace:
    """How far an epoch has read one shard. The field names are stored in checkpoints."""

    examples: int = 0
    part: int = 0
    examples_before_part: int = 0
    checksum: int = 0  # of some of the part's examples so far
    state: Any = None  # the part's `state_dict()`
    has_ended: bool = False


@dataclass(frozen=True)
class ShardBatch:
    """What one shard adds to a batch."""

    index: int
    micro: MicroBatch | None
    examples: int
    place: ShardPlace  # after these examples
    other_order: bool  # its part was read again up to the saved place, and gave other examples


@dataclass(frozen=True)
class ShardBatches:
    """What one loader process adds to a batch."""

    shards: list[ShardBatch]

    def pin_memory(self) -> "ShardBatches":
        return ShardBatches([replace(each, micro=each.micro and each.micro.pin_memory()) for each in self.shards])


def read_shards(
    shards: Shards, indices: Sequence[int], batcher: MicroBatcher, start: Position, places: dict[int, ShardPlace]
) -> Iterator[ShardBatches]:
    """It never ends. A shard that has ended adds no examples."""
    hugging_face.keep_order_in_loader_process()
    readers = [_Reader(shards, index, batcher, start, places.get(index, ShardPlace())) for index in indices]
    for number in itertools.count(start.batches):
        with batcher.reading(number, start.epoch), web_dataset.without_splitting():
            read = [reader.read() for reader in readers]
        yield ShardBatches(read)


def is_read_from_the_start(stream: Any) -> bool:
    """Whether a resume must read this shard's whole epoch again."""
    return not (_can_load_state(stream) or hugging_face.is_read_by_file(stream) or web_dataset.is_read_by_file(stream))


def _can_load_state(stream: Any) -> bool:
    return has_state(stream) and not hugging_face.has_shuffle_buffer(stream)


class _Reader:
    """Reads one shard. Each read is seeded by its place, so other shards on the same rank do not change it."""

    def __init__(self, shards: Shards, index: int, batcher: MicroBatcher, at: Position, start: ShardPlace) -> None:
        self._shards, self._index, self._batcher = shards, index, batcher
        self._epoch, self._first_batch = at.epoch, at.batches
        self._size = batcher.size_of_micro_batch(index)
        self._place, self._other_order = start, False
        self._part_with_state: Any = None
        self._examples = iter(()) if start.has_ended else self._examples_after(start)

    def read(self) -> ShardBatch:
        offset = self._offset(first := self._place.examples)
        name = f"shard {self._index} of {self._batcher.dataset_name}"
        asked = Examples(range(first, first + self._size), name, self._epoch)
        examples = asked.take(self._examples)
        if len(examples) < self._size:
            self._place = replace(self._place, state=None, has_ended=True)
        elif self._part_with_state is not None:
            self._place = replace(self._place, state=copy.deepcopy(self._part_with_state.state_dict()))
        micro = self._batcher.make_streamed(examples, self._epoch, offset, asked)
        return ShardBatch(self._index, micro, len(examples), self._place, self._other_order)

    def _offset(self, examples: int) -> int:
        """That of the micro-batch that follows this many examples of the shard, as if no shard had ended."""
        batcher = self._batcher
        return examples // self._size * batcher.global_batch_size + self._index * batcher.micro_batch_size

    def _examples_after(self, start: ShardPlace) -> Iterator[Any]:
        count = start.examples_before_part
        for number, part in enumerate(self._parts(start.part), start.part):
            before, checksum = count, 0
            seed_generators(derive_seed(self._batcher.reading_seed(self._epoch, -1), self._index, number))
            self._part_with_state = part if _can_load_state(part) else None
            if number == start.part and start.state is not None and self._part_with_state is not None:
                part.load_state_dict(start.state)
                count, checksum = start.examples, start.checksum
            items = iter(part)
            while True:
                if count % self._size == 0 and count != before:
                    seed_generators(self._batcher.reading_seed(self._epoch, self._offset(count)))
                behind = (count - start.examples) // self._size  # in batches, while the part is read again
                try:
                    with (
                        self._batcher.reading(self._first_batch + behind, self._epoch) if behind < 0 else nullcontext()
                    ):
                        example = next(items)
                except StopIteration:
                    break
                if count % self._size < CHECKED_EXAMPLES:
                    checksum = fingerprint(example, checksum)
                count += 1
                if count > start.examples:
                    self._place = ShardPlace(count, number, before, checksum)
                    yield example
                elif count == start.examples:
                    self._other_order = checksum != start.checksum

    def _parts(self, first: int) -> Iterator[Any]:
        stream, epoch = self._shards.for_one_pass(self._index), self._epoch
        # All shards get the same seed here, so that they can agree on an order of the files.
        seed_generators(seed := self._batcher.reading_seed(epoch, -1))
        if hugging_face.is_hugging_face(stream):
            return hugging_face.parts(stream, epoch, first, _SHUFFLED_FILES, derive_seed(seed, self._index))
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        if web_dataset.is_web_dataset(stream):
            return web_dataset.parts(stream, epoch, first, _SHUFFLED_FILES)
        return iter([stream][first:])
