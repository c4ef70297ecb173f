"""The validation loss: of each micro-batch, or with a `BatchLoss` of as many rows together as a step has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

import torch

from launcher.data.batches import MicroBatch
from launcher.data.seeding import derive_seed
from launcher.engine.batch_loss.accumulate import whole_step_loss
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.batch_loss.rows import Rows, detached, gather_rows, with_places
from launcher.engine.engine import Engine
from launcher.engine.loss import LossAndMetrics, LossFunction, OnlyMetrics, allowing_none
from launcher.engine.metrics import MetricSums

T = TypeVar("T")
ITEMS = "count"  # the entry of the sums that every pass adds to, also one without a loss


class Scorer:
    """Sums the loss and the metrics. All ranks go through `groups`, and call `end_group` after each."""

    def __init__(self, engine: Engine, loss: LossFunction) -> None:
        self._engine, self._loss, self.sums = engine, allowing_none(loss), MetricSums()

    def groups(self, micro_batches: Iterable[MicroBatch], batch_size: int) -> Iterator[Iterable[MicroBatch]]:
        yield micro_batches

    def add(self, micro: MicroBatch) -> None:
        self._add(_without_gradients(partial(self._engine.runner.forward, self._loss, micro)), micro.count, "loss()")

    def _add(self, result: LossAndMetrics, count: float, source: str) -> None:
        loss, *metrics = MetricSums.values_of(*result, source)
        self.sums.add_values([(ITEMS, 1), *([] if isinstance(result[1], OnlyMetrics) else [loss]), *metrics], count)

    def end_group(self) -> None:
        self.sums.fetch()


class _StepScorer(Scorer):
    def __init__(self, engine: Engine, loss: BatchLoss) -> None:
        super().__init__(engine, loss)
        self._functions = replace(loss, batch_loss=allowing_none(loss.batch_loss))
        self._own, self._count = dict[int, Rows](), 0.0

    def groups(self, micro_batches: Iterable[MicroBatch], batch_size: int) -> Iterator[Iterable[MicroBatch]]:
        """This rank's part of each step, up to a stop signal. The part may be empty."""
        context, rows = self._engine.context, batch_size * self._engine.settings.aggregation_frequency
        own = groupby(micro_batches, key=lambda micro: micro.offset // rows)
        number, group = next(own, (None, ()))
        while True:
            numbers, signals = zip(*context.gather((number, context.heartbeat.stop_signal)), strict=True)
            if any(signals) or not (left := [each for each in numbers if each is not None]):
                return
            if number == min(left):
                yield group
                number, group = next(own, (None, ()))
            else:
                yield ()

    def add(self, micro: MicroBatch) -> None:
        rows = detached(_without_gradients(partial(self._engine.runner.call, self._functions.rows, micro)))
        self._own[micro.offset] = with_places(rows, micro, self._engine.context)
        self._count += micro.count

    def end_group(self) -> None:
        engine, context = self._engine, self._engine.context
        (count,) = context.sum([self._count])
        rows = gather_rows(None if context.heartbeat.stop_signal else self._own, context)
        self._own, self._count = {}, 0.0
        if rows:
            seed = derive_seed(engine.settings.seed, "batch_loss", "validation", min(rows)[0])
            with context.alone():
                result = _without_gradients(partial(whole_step_loss, engine.runner, self._functions, rows, seed))
            if context.rank == 0:
                self._add(result, count, "batch_loss()")
        super().end_group()


def scorer_for(engine: Engine, loss: LossFunction) -> Scorer:
    return _StepScorer(engine, loss) if isinstance(loss, BatchLoss) else Scorer(engine, loss)


def _without_gradients(forward: Callable[[], T]) -> T:
    try:
        with torch.no_grad():
            return forward()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    # This loss takes a derivative itself, as a gradient penalty does, so it needs autograd.
    return forward()
