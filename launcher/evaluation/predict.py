"""Predicting a dataset on all ranks, with the lines in data order. Memory holds only one round of examples."""

import math
from collections.abc import Callable, Generator
from contextlib import closing

from launcher.api.recipe import Recipe
from launcher.data.batches import MicroBatch
from launcher.data.seeding import seed_generators
from launcher.data.step_loader import StepLoader
from launcher.engine.engine import Engine
from launcher.errors import TrainingError, refusal
from launcher.evaluation.rows import json_lines

# Each round ends with a few collectives, so it has at least this many examples.
_MIN_ROUND = 64


def predict_set(engine: Engine, loader: StepLoader, recipe: Recipe, write: Callable[[bytes], None]) -> int:
    """Rank 0 calls `write` with the lines. Returns their number. The loader's counts must be numbers of examples."""
    context, total = engine.context, 0
    if not loader.is_shared and context.size > 1:
        why = f"Each slot reads its own part of {loader.name}, so the examples have no order."
        raise refusal(f"predict on {context.size} slots", why, "Use slots=1, or give all slots the same stream.")
    with engine.evaluating(), closing(_rounds(loader)) as rounds:
        has_more = True
        while has_more:
            own, has_own_more = next(rounds, ([], False))
            lines = _predict_round(engine, recipe, own, loader.set_name)
            for _, text in sorted(each for of_rank in context.gather_on_rank_0(lines) for each in of_rank):
                write(text)
            written, ranks_with_more = context.sum([sum(text.count(b"\n") for _, text in lines), has_own_more])
            total, has_more = total + int(written), bool(ranks_with_more)
    if not total:
        raise TrainingError(f"{loader.name} gave no examples.")
    return total


def _rounds(loader: StepLoader) -> Generator[tuple[list[MicroBatch], bool], None, None]:
    """This rank's micro-batches of each round, and whether it has more. A round is the same examples on all ranks."""
    size = loader.batch_size * math.ceil(_MIN_ROUND / loader.batch_size)
    own: list[MicroBatch] = []
    end = size
    with closing(loader.one_epoch()) as epoch:
        for micro in epoch:
            while micro.offset >= end:
                yield own, True
                own, end = [], end + size
            own.append(micro)
    yield own, False


def _predict_round(engine: Engine, recipe: Recipe, own: list[MicroBatch], set_name: str) -> list[tuple[int, bytes]]:
    """The lines of each micro-batch with its offset, or if it was sorted by length, each line with its place."""
    lines: list[tuple[int, bytes]] = []
    with engine.for_validation(own) as micro_batches:
        for micro in micro_batches:
            seed_generators(micro.seed, engine.context.device)
            values = engine.runner.predict(recipe.predict, engine.made(micro))
            # `make_batch` may give any number of rows for the examples that it gets, unless they must be sorted back.
            is_free = engine.batch_maker and not micro.places
            text = json_lines(values, None if is_free else int(micro.count), set_name)
            lines += zip(micro.places, text.splitlines(True), strict=True) if micro.places else [(micro.offset, text)]
            engine.context.heartbeat.beat()
    return lines
