"""The sharded loader: steps of batches, each cut into micro-batches and dealt to the ranks without padding."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from launcher.config.rules import check_values
from launcher.config.schema import Length
from launcher.data.micro_batches import Cutter, MicroBatch, collate
from launcher.data.prefetch import iterate_ahead, map_ahead
from launcher.data.sources import (
    Part,
    is_stream,
    kept_in_place,
    plan_slices,
    read_slice,
    read_stream,
    stream_signature,
)
from launcher.distributed.context import Context
from launcher.distributed.team import Team, context_of
from launcher.errors import Refusal, TrainingError, refusal


@dataclass(frozen=True)
class Position:
    """How much of the data has been used. It says nothing of ranks, so any slot count can go on from it."""

    epoch: int = 0
    offset: int = 0
    batches: int = 0
    steps: int = 0
    records: int = 0


@dataclass(frozen=True)
class Batch:
    turns: list[MicroBatch | None]  # this rank's
    count: int  # over all ranks, as is `examples`
    examples: int
    epoch: int


@dataclass(frozen=True)
class Step:
    """One step's data, for `Trainer.step`. `number` counts from 1, and `epoch` is its last batch's, from 0."""

    number: int
    epoch: int
    _batches: list[Batch]
    _micro_batches_a_batch: int


class Loader:
    """Yields one `Step` at a time, from where it stands up to its length. With no length, that is one epoch."""

    def __init__(
        self,
        dataset: Any,
        team: Team | Context,
        *,
        global_batch_size: int = 64,
        aggregation_frequency: int = 1,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batches: int | None = None,
        records: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 0,
        streams: str = "auto",
        collate: Callable[[Any], Any] = collate,
        count: Callable[[Any], int] | None = None,
        split: str = "train",
    ) -> None:
        length = Length(batches, steps, epochs, records)
        settings = {
            "global_batch_size": global_batch_size,
            "aggregation_frequency": aggregation_frequency,
            "micro_batch_size": micro_batch_size,
            "loader.workers": workers,
            "loader.streams": streams,
            **{f"max_length.{unit}": amount for unit, amount in vars(length).items()},
        }
        if problems := check_values(settings):
            raise Refusal(*problems.values())
        micro = micro_batch_size or math.ceil(global_batch_size / team.size)
        self._cutter = Cutter(global_batch_size, micro, team.rank, team.size, seed, split, collate, count)
        self._dataset, self._context, self._frequency = dataset, context_of(team), aggregation_frequency
        self._length = length if length != Length() else Length(epochs=1)
        self._shuffle, self._drop_last, self._workers = shuffle, drop_last, workers
        self._pin = team.device.type == "cuda"
        self._micro_batch_size_given = micro_batch_size is not None
        self._position = Position()
        self._stream_state: Any = None
        self._before = (self._position, self._stream_state)
        self._examples = None if is_stream(dataset) else len(dataset)
        self._shared = self._examples is not None or self._is_shared(streams)
        self._usable = self._count_usable()

    def __iter__(self) -> Iterator[Step]:
        source = self._indexed() if self._examples is not None else self._streamed()
        while True:
            self._before = (self._position, self._stream_state)
            taken: list[Batch] = []
            while len(taken) < self._frequency and not self._is_done() and (batch := next(source, None)):
                taken.append(batch)
            if not taken:
                return
            self._position = replace(self._position, steps=self._position.steps + 1)
            per_batch = math.ceil(self._cutter.global_batch_size / self._cutter.micro_batch_size)
            yield Step(self._position.steps, taken[-1].epoch, taken, per_batch)

    @property
    def total_steps(self) -> int | None:
        """The steps of the whole length, or None where a stream would have to be read to tell."""
        length, size = self._length, self._cutter.global_batch_size
        if length.steps:
            return length.steps
        total = length.batches
        if total is None and self._usable is not None:
            epochs, rest = (length.epochs, 0) if length.epochs else divmod(length.records or 0, self._usable)
            total = epochs * math.ceil(self._usable / size) + math.ceil(rest / size)
        return None if total is None else math.ceil(total / self._frequency)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": asdict(self._position),
            "stream_state": self._stream_state,
            "examples": self._examples,
            "micro_batch_size": self._cutter.micro_batch_size,
            "own_streams": 0 if self._shared else self._context.size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["examples"] != self._examples:
            why = f"It had {state['examples']} training examples, and now there are {self._examples}."
            raise refusal("the run cannot be resumed", why, "Restore the data, or start a new run with init_from=.")
        if state["own_streams"] != (0 if self._shared else self._context.size):
            why = "Where each slot has a stream of its own, the place in the data holds for one slot count only."
            raise refusal(f"resuming on {self._context.size} slots", why, "Resume on as many slots as the run had.")
        self._position, self._stream_state = Position(**state["position"]), state["stream_state"]

    def _resize(self, micro_batch_size: int) -> None:
        """Takes effect with the next `iter()`."""
        self._cutter = replace(self._cutter, micro_batch_size=micro_batch_size)

    def _rewind(self) -> None:
        """Goes back to the start of the step that was yielded last."""
        self._position, self._stream_state = self._before

    def _is_done(self) -> bool:
        length, at = self._length, self._position
        limits = ((length.batches, at.batches), (length.steps, at.steps), (length.epochs, at.epoch))
        return any(limit is not None and used >= limit for limit, used in limits) or self._records_left() == 0

    def _records_left(self) -> int | None:
        return self._length.records and max(0, self._length.records - self._position.records)

    def _one_pass(self) -> Iterator[MicroBatch]:
        """This rank's micro-batches of one epoch, with no word to the other ranks."""
        if self._examples is None:
            stream = read_stream(self._dataset, self._cutter, self._shared, 0, 0, None, None)
            parts = iterate_ahead(stream, self._workers, self._pin)
        else:
            plan = plan_slices(self._cutter, self._examples, self._examples, False, 0, 0, self._examples)
            parts = map_ahead(partial(read_slice, self._dataset, self._cutter), plan, self._workers, self._pin)
        return (micro for part in parts for micro in part.turns if micro)

    def _sample(self) -> MicroBatch:
        """The first micro-batch of the unshuffled data, on any rank."""
        alone = copy.copy(self)
        alone._cutter, alone._shared, alone._workers = replace(self._cutter, rank=0, ranks=1), True, 0
        with kept_in_place(self._dataset):
            micro = next(alone._one_pass(), None)
        if micro is None:
            raise TrainingError(f'dataset("{self._cutter.split}") has no items to train on.')
        return micro

    def _indexed(self) -> Iterator[Batch]:
        assert self._examples is not None and self._usable is not None
        at = self._position
        slices = plan_slices(
            self._cutter, self._examples, self._usable, self._shuffle, at.epoch, at.offset, self._records_left()
        )
        ahead, plan = itertools.tee(slices)
        parts = map_ahead(partial(read_slice, self._dataset, self._cutter), ahead, self._workers, self._pin)
        for batch, part in zip(plan, parts, strict=True):
            size = count = len(batch.indices)
            if self._cutter.count is not None:
                count = int(self._context.sum([_items(part)])[0])
            self._advance(size, size)
            if self._position.offset >= self._usable:
                self._position = replace(self._position, epoch=batch.epoch + 1, offset=0)
            yield Batch(part.turns, count, size, batch.epoch)

    def _streamed(self) -> Iterator[Batch]:
        cutter = self._cutter
        while not self._is_done():
            epoch, offset = self._position.epoch, self._position.offset
            left = self._records_left()
            stream = read_stream(self._dataset, cutter, self._shared, epoch, offset, self._stream_state, left)
            parts = iterate_ahead(stream, self._workers, self._pin)
            while True:
                # A rank whose stream has ended stays in step, idle, until all have ended.
                size = min(cutter.global_batch_size, self._records_left() or cutter.global_batch_size)
                part = next(parts, None) or Part([], 0, self._stream_state)
                count, examples = map(int, self._context.sum([_items(part), part.examples]))
                if examples == 0 or (self._drop_last and examples < size):
                    break
                self._stream_state = part.stream_state
                self._advance(examples if self._shared else size, examples)
                idle: list[MicroBatch | None] = [None] * (len(cutter.turns(cutter.global_batch_size)) - len(part.turns))
                yield Batch(part.turns + idle, count, examples, epoch)
            if self._position.offset == 0:
                raise TrainingError(
                    f'dataset("{cutter.split}") gave no {"whole batch" if self._drop_last else "examples"} in epoch '
                    f"{epoch}. A stream must start afresh each time it is iterated."
                )
            self._position, self._stream_state = replace(self._position, epoch=epoch + 1, offset=0), None

    def _advance(self, offset: int, records: int) -> None:
        at = self._position
        self._position = Position(at.epoch, at.offset + offset, at.batches + 1, at.steps, at.records + records)

    def _count_usable(self) -> int | None:
        size, name = self._cutter.global_batch_size, f'dataset("{self._cutter.split}")'
        if self._examples is None:
            return None
        if self._examples == 0:
            fix = "Return a dataset with examples" + (", or None to skip it." if "validation" in name else ".")
            raise refusal(f"{name} is empty", "Its length is 0.", fix)
        if self._drop_last and self._examples < size:
            why = f"{name} has {self._examples} examples, which is less than one batch."
            raise refusal(
                f"drop_last=true with global_batch_size={size}", why, "Use drop_last=false, or a smaller batch."
            )
        return self._examples - self._examples % size if self._drop_last else self._examples

    def _is_shared(self, streams: str) -> bool:
        dataset, team, cutter = self._dataset, self._context, self._cutter
        name = f'dataset("{cutter.split}")'
        if not hasattr(dataset, "__iter__"):
            why = f"It is a {type(dataset).__name__}, which can be neither indexed nor iterated."
            raise refusal(f"{name} is no dataset", why, "Give it __len__ and __getitem__, or __iter__.")
        if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
            why = "An iterator can be read only once."
            raise refusal(f"{name} is an iterator", why, "Return an IterableDataset whose __iter__ starts afresh.")
        if team.size == 1:
            return True
        shared = streams == "shared" or (
            streams == "auto" and len(set(team.gather(stream_signature(dataset, cutter)))) == 1
        )
        if not shared and cutter.micro_batch_size * (team.size - 1) >= cutter.global_batch_size:
            why = f"Each slot has its own stream in {name}, and the last slot would never get a turn to read it."
            what = f"micro_batch_size={cutter.micro_batch_size} on {team.size} slots"
            raise refusal(what, why, f"Use micro_batch_size={max(1, cutter.global_batch_size // team.size)}.")
        return shared


def _items(part: Part) -> int:
    return sum(micro.count for micro in part.turns if micro)
