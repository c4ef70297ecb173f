"""Validation: exact means over all items, each of which is seen once."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from launcher.api.recipe import Recipe, is_default
from launcher.build.adapter import Adapter
from launcher.build.engine import loss_trials, validation_loss
from launcher.config.arguments import is_built_in
from launcher.data.batches import MicroBatch
from launcher.data.inspection import held_objects
from launcher.data.micro_batches import whole_if_possible
from launcher.data.seeding import derive_seed, seed_generators
from launcher.data.step_loader import StepLoader
from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.engine.batch_loss.functions import BatchLoss
from launcher.engine.batch_loss.rows import concatenated, has_example_rows
from launcher.engine.engine import Engine
from launcher.engine.loss import LossFunction, allowing_none
from launcher.engine.metrics import MetricSums, check_metric
from launcher.errors import TrainingError
from launcher.evaluation.rows import check_predictions
from launcher.evaluation.scoring import ITEMS, scorer_for
from launcher.structure import map_tensors

# Metrics stay on the device for this many micro-batches. That limits both their memory and the host syncs.
_FETCH_EVERY = 256
_COLLECTIVE_WITHOUT_ITEMS = (
    "predict() calls a collective on a micro-batch with a count of 0, and the other ranks would not join it.\n"
    "  Call it only if model.training, or leave such examples out of the validation set."
)

Predictions = list[tuple[int, tuple[int, ...], dict[str, Any]]]  # each after its micro-batch's offset and places


def validate_sets(
    engine: Engine, loaders: Mapping[str, StepLoader], loss: LossFunction, recipe: Recipe | None = None
) -> dict[str, Any] | None:
    """`validate` for each set, in one flat dict. The keys of a set with a name are `NAME/loss` and so on."""
    if isinstance(recipe, Adapter):
        return recipe.validate(engine)
    metrics: dict[str, Any] = {}
    for name, loader in loaders.items():
        if (of_set := validate(engine, loader, loss, recipe)) is None:
            return None
        metrics |= {f"{name}/{key}" if name else key: value for key, value in of_set.items()}
    return metrics


def validate(
    engine: Engine, loader: StepLoader, loss: LossFunction, recipe: Recipe | None = None
) -> dict[str, Any] | None:
    """Returns `loss`, `count` and the metrics, the same on all ranks. Returns None if a stop signal interrupted it.

    `loss` is None if the loss function gave none.
    """
    context, scorer = engine.context, scorer_for(engine, loss)
    summarizes = recipe is not None and not is_default(recipe, "summarize")
    predicts = recipe is not None and _calls_predict(recipe, summarizes)
    predictions: Predictions = []
    has_examples = False

    def keep_predictions(micro: MicroBatch) -> None:
        if recipe is not None and predicts:
            values = _predict(engine, recipe, micro)
            if summarizes:
                predictions.append((micro.offset, micro.places, values))

    def with_items(micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """The loss of a micro-batch without items is undefined, but it still has examples to predict."""
        nonlocal has_examples
        for micro in micro_batches:
            has_examples = True
            if micro.count:
                yield micro
            elif predicts:
                seed_generators(micro.seed, context.device)
                with ForwardCollectives.forbidden(_COLLECTIVE_WITHOUT_ITEMS) if context.size > 1 else nullcontext():
                    keep_predictions(micro)

    with engine.evaluating(), closing(loader.one_epoch()) as epoch:
        for group in scorer.groups(epoch, loader.batch_size):
            with engine.for_validation(with_items(group)) as micros:
                for number, micro in enumerate(map(engine.made, micros), 1):
                    if micro.count:
                        scorer.add(micro)
                    keep_predictions(micro)
                    if number % _FETCH_EVERY == 0:
                        scorer.sums.fetch()
                    context.heartbeat.beat()
            scorer.end_group()
    reports = context.gather(None if context.heartbeat.stop_signal else (scorer.sums.totals, has_examples))
    if None in reports:
        return None
    if not any(had_examples for _, had_examples in reports):
        raise TrainingError(
            f"The validation stream {loader.name} gave no examples.\n"
            "  A stream must start from the beginning each time it is iterated, so its __iter__ must not use an "
            "iterator that was made earlier."
        )
    of_all_ranks = MetricSums()
    for report, _ in reports:
        of_all_ranks.merge(report)
    totals = of_all_ranks.totals
    if not totals:
        return {"loss": None, "count": 0}
    count = whole_if_possible(totals.pop(ITEMS)[1])
    means = {name: total / items for name, (total, items) in totals.items()}
    if recipe is not None and summarizes:
        gathered = [each for own in context.gather_on_rank_0(predictions) for each in own] if predicts else []
        seed_generators(derive_seed(engine.settings.seed, "summarize"), context.device)
        with context.heartbeat.long_timeout(), _guarding_metric_objects(recipe, engine):
            summarize = partial(_summarize, recipe, means, gathered, loader.set_name, context)
            means |= context.run_alone("summarize()", summarize)
    return {"loss": means.pop("loss", None), "count": count, **means}


def find_count(recipe: Recipe, engine: Engine, loader: StepLoader) -> None:
    """Gives the engine's counter the rule of the validation loss, where no training step has given it one."""
    loss = validation_loss(recipe, engine)
    if not isinstance(loss, BatchLoss) and (trials := loss_trials(recipe, engine, {"validation": allowing_none(loss)})):
        with engine.evaluating():
            trials.find_count([engine.made(loader.first_micro_batch())], step=0)


def _calls_predict(recipe: Recipe, summarizes: bool) -> bool:
    """Without `summarize` nothing reads the result. But a user's `predict` may have other effects, such as a file."""
    predict = type(recipe).predict
    return predict is not Recipe.predict and (summarizes or not is_built_in(getattr(predict, "__module__", "")))


def _predict(engine: Engine, recipe: Recipe, micro: MicroBatch) -> dict[str, Any]:
    def keep(tensor: torch.Tensor) -> torch.Tensor:
        # Copy each tensor, because a view would keep all the memory of its base alive.
        return tensor.detach().to("cpu", copy=True)

    return {
        name: torch.atleast_1d(keep(value)) if isinstance(value, torch.Tensor) else map_tensors(keep, list(value))
        for name, value in check_predictions(engine.runner.predict(recipe.predict, micro)).items()
    }


def _join(name: str, parts: list[Any], context: Context) -> torch.Tensor | list[Any]:
    """Concatenates one key's predictions. Those of different widths are padded with zeros at the end."""
    if any(isinstance(part, list) for part in parts):
        return [row for part in parts for row in part]
    joined = concatenated(parts, name, "predict()", "summarize()", context)
    # As without AMP. NumPy has no bf16, and sums in 16 bits are inexact.
    return joined.float() if joined.is_floating_point() and joined.element_size() < 4 else joined


@contextmanager
def _guarding_metric_objects(recipe: Recipe, engine: Engine) -> Iterator[None]:
    """Stops `summarize` from computing a torchmetrics object that holds only rank 0's share of the examples."""
    torchmetrics, context = sys.modules.get("torchmetrics"), engine.context
    if context.size == 1:
        yield
        return
    held = [*held_objects(recipe), *engine.model.named_modules()] if torchmetrics else []
    metrics = {path: each for path, each in held if torchmetrics and issubclass(type(each), torchmetrics.Metric)}
    updated = context.gather([path for path, metric in metrics.items() if metric.update_called])
    partial_metrics = [metrics[path] for path in metrics if any(path in paths for paths in updated[1:])]

    def fail(metric: Any, *_: Any, **__: Any) -> None:
        raise TrainingError(
            f"summarize() computes a {type(metric).__name__} that loss() or predict() updates on every rank. "
            "summarize() runs on rank 0 alone, so the result would lack the other ranks' examples.\n"
            "  Return the metric's inputs from predict(). In summarize(), make a new metric and update it with them."
        )

    # The metric calls `dist_sync_fn` to collect the other ranks' state.
    before = [(metric, metric.dist_sync_fn) for metric in partial_metrics]
    for metric in partial_metrics:
        metric.dist_sync_fn = partial(fail, metric)
    try:
        yield
    finally:
        for metric, function in before:
            metric.dist_sync_fn = function


def _summarize(
    recipe: Recipe, means: dict[str, float], predictions: Predictions, set_name: str, context: Context
) -> dict[str, float]:
    parts: dict[str, list[Any]] = {}
    predictions = sorted(predictions, key=lambda each: each[0])
    for *_, values in predictions:
        for name, tensor in values.items():
            parts.setdefault(name, []).append(tensor)
    joined = {name: _join(name, each, context) for name, each in parts.items()}
    places = [place for _, of_micro, _ in predictions for place in of_micro]
    sizes = [(len(of_micro), values) for _, of_micro, values in predictions]
    if places and has_example_rows(sizes, "predict()", "summarize()", context):
        order = torch.tensor(places).argsort().tolist()
        for name, rows in joined.items():
            joined[name] = [rows[row] for row in order] if isinstance(rows, list) else rows[order]
    wants_name = set_name and "name" in inspect.signature(recipe.summarize).parameters
    metrics = recipe.summarize(dict(means), joined, **({"name": set_name} if wants_name else {}))
    if not isinstance(metrics, Mapping):
        raise TrainingError(f"summarize() returned {type(metrics).__name__}. Return a dict of numbers.")
    for name, value in metrics.items():
        check_metric(name, value, "summarize()")
    return {name: float(value) for name, value in metrics.items()}
