"""A recipe's loss and metrics: checking them, and weighting them into means over all items."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from launcher.errors import TrainingError

LossFunction = Callable[[Any, Any], Any]

# The fields of a record, which a metric must not overwrite.
RESERVED = frozenset(
    ("kind", "step", "batches", "epoch", "count", "lr", "grad_norm", "loss_scale", "skipped", "overflow", "phases")
)


def call_loss(
    loss_function: LossFunction, model: torch.nn.Module, batch: Any
) -> tuple[torch.Tensor, Mapping[str, Any]]:
    try:
        result = loss_function(model, batch)
    except ValueError as error:
        if "Expected more than 1 value per channel" not in str(error):
            raise
        raise TrainingError(
            f"BatchNorm cannot train on a micro-batch of one example ({error}).\n"
            "  If it is an epoch's short last batch, use drop_last=true; else raise micro_batch_size."
        ) from None
    loss, metrics = result if isinstance(result, tuple | list) and len(result) == 2 else (result, {})
    if not isinstance(loss, torch.Tensor) or not isinstance(metrics, Mapping):
        got = type(result).__name__ if isinstance(metrics, Mapping) else f"a pair with a {type(metrics).__name__}"
        raise TrainingError(f"loss() returned {got}. Return the mean loss as a tensor, or (loss, {{name: mean}}).")
    if loss.numel() != 1:
        raise TrainingError(f"loss() returned a tensor of shape {tuple(loss.shape)}, not a scalar. Return its .mean().")
    loss = loss.reshape(()) if loss.dim() else loss
    return (loss.float() if loss.element_size() < 4 else loss), metrics


def check_metric(name: Any, value: Any, source: str) -> None:
    if not isinstance(name, str) or name in RESERVED or name == "loss":
        raise TrainingError(f"{source} returned a metric named {name!r}, which the run's records use. Rename it.")
    if not (value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, Real)):
        got = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TrainingError(f"The metric {name!r} from {source} is {got}, not a scalar. Return its mean.")


def to_floats(values: list[Any]) -> list[float]:
    """Numbers and scalar tensors as floats, with one wait for the device in all."""
    on_device = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor) and not value.is_cpu]
    if on_device:
        values = list(values)
        fetched = torch.stack([values[i].reshape(()) for i in on_device]).tolist()
        for index, value in zip(on_device, fetched, strict=True):
            values[index] = value
    return [float(value) for value in values]


class MetricSums:
    """Each name's sum over items, and the number of items behind it."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}
        self._pending: list[tuple[str, Any, int]] = []

    def add(self, loss: torch.Tensor, metrics: Mapping[str, Any], count: int) -> None:
        self._pending.append(("loss", loss.detach(), count))
        for name, value in metrics.items():
            check_metric(name, value, "loss()")
            self._pending.append((name, value.detach() if isinstance(value, torch.Tensor) else value, count))

    def settle(self, others: list[torch.Tensor]) -> list[float]:
        """Brings the sums up to date, and fetches `others` from the device along with them."""
        values = to_floats([*others, *(value for _, value, _ in self._pending)])
        for (name, _, count), value in zip(self._pending, values[len(others) :], strict=True):
            entry = self.sums.setdefault(name, [0.0, 0])
            entry[0] += value * count
            entry[1] += count
        self._pending = []
        return values[: len(others)]
