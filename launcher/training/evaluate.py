"""Validation: exact means over every item, each seen once."""

from collections.abc import Mapping
from typing import Any

import torch

from launcher.data.loader import Loader
from launcher.data.micro_batches import MicroBatch
from launcher.data.sources import kept_in_place
from launcher.errors import TrainingError
from launcher.training.metrics import LossFunction, MetricSums, check_metric
from launcher.training.recipe import Recipe
from launcher.training.replica import Replica
from launcher.training.step import Rig

# Means wait on the device for this many micro-batches, which bounds both their memory and the synchronisations.
_SETTLE_EVERY = 256


def validate(
    replica: Replica, loader: Loader, loss: LossFunction, recipe: Recipe | None = None
) -> dict[str, Any] | None:
    """`loss`, `count` and the metrics, the same on all ranks. None if a stop signal cut it short."""
    context, tally = replica.context, MetricSums()
    predicts = recipe is not None and type(recipe).predict is not Recipe.predict
    predictions, whole = [], True
    with replica.evaluating(), kept_in_place(loader._dataset):
        for number, micro in enumerate(loader._one_pass(), 1):
            if context.heartbeat.stop_signal:
                whole = False
                break
            tally.add(*evaluate_without_gradients(replica.rig, loss, micro), micro.count)
            if recipe is not None and predicts:
                predictions.append((micro.offset, _predict(replica.rig, recipe, micro)))
            if number % _SETTLE_EVERY == 0:
                tally.settle([])
            context.heartbeat.beat()
        tally.settle([])
    reports = context.gather(tally.sums if whole else None)
    if None in reports:
        return None
    totals: dict[str, list[float]] = {}
    for sums in reports:
        for name, (total, items) in sums.items():
            entry = totals.setdefault(name, [0.0, 0])
            entry[0] += total
            entry[1] += items
    if not totals:
        return {"loss": None, "count": 0}
    means = {name: total / items for name, (total, items) in totals.items()}
    if recipe is not None:
        parts = [part for own in context.gather_on_rank_0(predictions) for part in own] if predicts else []
        with context.heartbeat.long_timeout():
            means |= context.run_on_rank_0(lambda: _summarize(recipe, means, parts))
    return {"loss": means.pop("loss"), "count": int(totals["loss"][1]), **means}


def evaluate_without_gradients(rig: Rig, loss: LossFunction, micro: MicroBatch) -> tuple[torch.Tensor, Any]:
    try:
        with torch.no_grad():
            return rig.evaluate(loss, micro)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    # The loss holds a derivative of its own, such as a gradient penalty.
    return rig.evaluate(loss, micro)


@torch.no_grad()
def _predict(rig: Rig, recipe: Recipe, micro: MicroBatch) -> dict[str, torch.Tensor]:
    with rig.precision.forward():
        values = recipe.predict(rig.model, micro.on(rig.context.device))
    if not (isinstance(values, Mapping) and all(isinstance(value, torch.Tensor) for value in values.values())):
        raise TrainingError("predict() must return a dict of tensors, which are joined along their first dimension.")
    # A copy, since a view would drag its whole base along.
    return {name: torch.atleast_1d(value).to("cpu", copy=True) for name, value in values.items()}


def _summarize(recipe: Recipe, means: dict[str, float], parts: list[tuple[int, Any]]) -> dict[str, float]:
    ordered = [values for _, values in sorted(parts, key=lambda part: part[0])]
    joined = {name: torch.cat([values[name] for values in ordered]) for name in (ordered[0] if ordered else ())}
    metrics = recipe.summarize(dict(means), joined)
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"summarize() returned {type(metrics).__name__}. Return a dict of numbers.")
    for name, value in metrics.items():
        check_metric(name, value, "summarize()")
    return {name: float(value) for name, value in metrics.items()}
