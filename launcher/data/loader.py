"""The public `Loader` and `Step`, for a hand-written loop. `StepLoader` does the work."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, overload

import torch

from launcher.config.rules import check_values
from launcher.config.schema import Length, Loading
from launcher.data.batches import StepData
from launcher.data.micro_batches import MicroBatcher, collate
from launcher.data.seeding import preserving_generators
from launcher.data.step_loader import StepLoader
from launcher.distributed.team import Team, context_of
from launcher.errors import Refusal, refusal


@dataclass(frozen=True)
class Step:
    """One step's data, for `Trainer.step`. `number` counts from 1. `epoch` is that of the last batch, from 0."""

    number: int
    epoch: int
    _internal: StepData = field(repr=False)
    _loader: StepLoader = field(repr=False)


class Loader:
    """Yields one `Step` at a time, from its current position up to its length. The default length is one epoch."""

    def __init__(
        self,
        dataset: Any,
        team: Team,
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
        count: Callable[[Any], float] | None = None,
        split: str = "train",
        allow_changed_data: bool = False,
    ) -> None:
        length = Length(batches, steps, epochs, records)
        values = {
            "global_batch_size": global_batch_size,
            "aggregation_frequency": aggregation_frequency,
            "micro_batch_size": micro_batch_size,
            "loader.workers": workers,
            "loader.streams": streams,
            **{f"max_length.{unit}": amount for unit, amount in vars(length).items()},
        }
        if problems := check_values(values):
            raise Refusal(*problems.values())
        if streams == "sharded" and (micro_batch_size is None or records):
            why = "The shards need a size that does not depend on the slots, and they are read in whole batches."
            raise refusal('streams="sharded"', why, "Give micro_batch_size, and a length in epochs, steps or batches.")
        micro = micro_batch_size or math.ceil(global_batch_size / team.size)
        self._internal = StepLoader(
            dataset,
            MicroBatcher(
                global_batch_size,
                micro,
                team.rank,
                team.size,
                seed,
                split,
                collate,
                count,
                allow_changed_data=allow_changed_data,
            ),
            context_of(team),
            Loading(workers, streams),
            length=length,
            aggregation_frequency=aggregation_frequency,
            shuffle=shuffle,
            drop_last=drop_last,
            micro_batch_size_is_default=micro_batch_size is None,
            # A loop that makes one loader per epoch calls set_epoch itself, and this loader knows only epoch 0.
            set_epoch=length != Length(),
        )
        self._context, self._was_iterated = context_of(team), False

    def __iter__(self) -> Iterator[Step]:
        if self._was_iterated and self._internal.is_done:
            self._context.note(
                "This Loader has reached its length, so iterating it again gives no steps. To train for 3 epochs, "
                "make it with epochs=3 and iterate it once. step.epoch has each step's epoch."
            )
        self._was_iterated = True
        steps = iter(self._internal)
        while True:
            with preserving_generators(torch.device("cpu")):  # Reading an example seeds them.
                data = next(steps, None)
            if data is None:
                return
            yield Step(data.number, data.epoch, data, self._internal)

    @property
    def total_steps(self) -> int | None:
        """The number of steps in the whole length. None if a stream would have to be read to find out."""
        return self._internal.total_steps

    def state_dict(self) -> dict[str, Any]:
        return self._internal.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The user may have stored it, in a release that did not have these keys.
        self._internal.load_state_dict({"stream_checksum": None, "dataset_state": None} | state)


@overload
def internal_of(public: Loader) -> StepLoader: ...
@overload
def internal_of(public: Step) -> StepData: ...
def internal_of(public: Loader | Step) -> StepLoader | StepData:
    """The launcher's own object behind a `Loader` or a `Step`."""
    return public._internal  # noqa: SLF001


def loader_of(step: Step) -> StepLoader:
    return step._loader  # noqa: SLF001
