"""Calling the user's loss function, and checking what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from launcher.errors import TrainingError

LossFunction = Callable[[Any, Any], Any]
LossAndMetrics = tuple[torch.Tensor, Mapping[str, Any]]


class OnlyMetrics(dict[str, Any]):
    """The metrics of a pass without a loss. The tensor beside them has no meaning."""


def allowing_none(function: LossFunction) -> LossFunction:
    """For validation, where a loss function may return None, or `(None, metrics)`."""

    def call(model: Any, batch: Any) -> Any:
        result = function(model, batch)
        loss, metrics = _as_pair(result)
        return (torch.zeros(()), OnlyMetrics(metrics)) if loss is None and isinstance(metrics, Mapping) else result

    return call


def _as_pair(result: Any) -> tuple[Any, Any]:
    return (result[0], result[1]) if isinstance(result, tuple | list) and len(result) == 2 else (result, {})


def call_model(function: Callable[[Any, Any], Any], model: torch.nn.Module, batch: Any) -> Any:
    try:
        return function(model, batch)
    except ValueError as error:
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise TrainingError(
            f"BatchNorm cannot train on a micro-batch of one example ({error}).\n"
            "  If this is the short last batch of an epoch, use drop_last=true. Otherwise raise micro_batch_size."
        ) from None


def call_loss(function: LossFunction, model: torch.nn.Module, batch: Any, source: str = "loss()") -> LossAndMetrics:
    """The loss as a scalar in fp32 or better, and the metrics. `source` is the function's name for messages."""
    result = call_model(function, model, batch)
    loss, metrics = _as_pair(result)
    if loss is None and isinstance(metrics, Mapping):
        raise TrainingError(
            f"{source} returned None as the loss of a training pass. Return the mean loss as a tensor.\n"
            "  Only validation may go without one. To leave a batch out, give it a count of 0."
        )
    if not isinstance(loss, torch.Tensor) or not isinstance(metrics, Mapping):
        got = type(result).__name__ if isinstance(metrics, Mapping) else f"a pair with a {type(metrics).__name__}"
        raise TrainingError(f"{source} returned {got}. Return the mean loss as a tensor, or (loss, {{name: mean}}).")
    if loss.numel() != 1:
        raise TrainingError(
            f"{source} returned a tensor of shape {tuple(loss.shape)}, not a scalar. Return its .mean()."
        )
    loss = loss.reshape(()) if loss.dim() else loss
    return (loss.float() if loss.element_size() < 4 else loss), metrics
