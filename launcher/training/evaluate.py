"""Validation: exact means over all items, each of which is seen once."""

from collections.abc import Mapping
from typing import Any

import torch

from launcher.data.batches import MicroBatch
from launcher.data.step_loader import StepLoader
from launcher.data.streams.reading import preserving_state
from launcher.errors import TrainingError
from launcher.training.engine import Engine
from launcher.training.loss import LossAndMetrics, LossFunction
from launcher.training.metrics import MetricSums, check_metric
from launcher.training.recipe import Recipe

# Metrics stay on the device for this many micro-batches. That limits both their memory and the host syncs.
_FETCH_EVERY = 256

Predictions = list[tuple[int, dict[str, torch.Tensor]]]  # each with the offset of its micro-batch


def validate(
    engine: Engine, loader: StepLoader, loss: LossFunction, recipe: Recipe | None = None
) -> dict[str, Any] | None:
    """Returns `loss`, `count` and the metrics, the same on all ranks. Returns None if a stop signal interrupted it."""
    context, sums = engine.context, MetricSums()
    predicts = recipe is not None and type(recipe).predict is not Recipe.predict
    predictions: Predictions = []
    with engine.evaluating(), preserving_state(loader.dataset), engine.for_validation(loader.one_epoch()) as micros:
        for number, micro in enumerate(micros, 1):
            sums.add(*forward_without_gradients(engine, loss, micro), micro.count)
            if recipe is not None and predicts:
                predictions.append((micro.offset, _predict(engine, recipe, micro)))
            if number % _FETCH_EVERY == 0:
                sums.fetch()
            context.heartbeat.beat()
        sums.fetch()
    reports = context.gather(None if context.heartbeat.stop_signal else sums.totals)
    if None in reports:
        return None
    of_all_ranks = MetricSums()
    for report in reports:
        of_all_ranks.merge(report)
    totals = of_all_ranks.totals
    if not totals:
        return {"loss": None, "count": 0}
    means = {name: total / items for name, (total, items) in totals.items()}
    if recipe is not None:
        gathered = [each for own in context.gather_on_rank_0(predictions) for each in own] if predicts else []
        with context.heartbeat.long_timeout():
            means |= context.run_on_rank_0(lambda: _summarize(recipe, means, gathered))
    return {"loss": means.pop("loss"), "count": int(totals["loss"][1]), **means}


def forward_without_gradients(engine: Engine, loss: LossFunction, micro: MicroBatch) -> LossAndMetrics:
    try:
        with torch.no_grad():
            return engine.forward(loss, micro)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    # This loss takes a derivative itself, as a gradient penalty does, so it needs autograd.
    return engine.forward(loss, micro)


def _predict(engine: Engine, recipe: Recipe, micro: MicroBatch) -> dict[str, torch.Tensor]:
    values = engine.predict(recipe.predict, micro)
    if not (isinstance(values, Mapping) and all(isinstance(value, torch.Tensor) for value in values.values())):
        raise TrainingError("predict() must return a dict of tensors, which are joined along their first dimension.")
    # Copy each tensor, because a view would keep all the memory of its base alive.
    return {name: torch.atleast_1d(value.detach()).to("cpu", copy=True) for name, value in values.items()}


def _summarize(recipe: Recipe, means: dict[str, float], predictions: Predictions) -> dict[str, float]:
    ordered = [values for _, values in sorted(predictions, key=lambda each: each[0])]
    joined = {name: torch.cat([values[name] for values in ordered]) for name in (ordered[0] if ordered else ())}
    metrics = recipe.summarize(dict(means), joined)
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"summarize() returned {type(metrics).__name__}. Return a dict of numbers.")
    for name, value in metrics.items():
        check_metric(name, value, "summarize()")
    return {name: float(value) for name, value in metrics.items()}
