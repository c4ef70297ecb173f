"""Calling the user's loss function with the model in the right mode, and checking what it returns."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from launcher.errors import TrainingError

LossFunction = Callable[[Any, Any], Any]
LossAndMetrics = tuple[torch.Tensor, Mapping[str, Any]]


class LossModule(torch.nn.Module):
    """The root module, whose `forward` is the loss.

    A loss may call the model's sub-modules and never the model itself. Wrappers that hook into `forward`, such as
    FSDP2, still see each pass begin and end here.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss_function: LossFunction, batch: Any) -> LossAndMetrics:
        return call_loss(loss_function, self.model, batch)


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
    loss, metrics = result if isinstance(result, tuple | list) and len(result) == 2 else (result, {})
    if not isinstance(loss, torch.Tensor) or not isinstance(metrics, Mapping):
        got = type(result).__name__ if isinstance(metrics, Mapping) else f"a pair with a {type(metrics).__name__}"
        raise TrainingError(f"{source} returned {got}. Return the mean loss as a tensor, or (loss, {{name: mean}}).")
    if loss.numel() != 1:
        raise TrainingError(
            f"{source} returned a tensor of shape {tuple(loss.shape)}, not a scalar. Return its .mean()."
        )
    loss = loss.reshape(()) if loss.dim() else loss
    return (loss.float() if loss.element_size() < 4 else loss), metrics


@contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Calls `model.eval()`. Afterwards each module is in the mode that it had."""
    with preserving_modes(model):
        model.eval()
        yield


@contextmanager
def preserving_modes(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        _set_modes(modes)


def start_training(model: torch.nn.Module) -> None:
    """Calls `model.train()`, as a plain loop does. Parts that were in eval mode stay so, unless the whole model was."""
    kept = {module for module in model.modules() if model.training and not module.training}
    model.train()
    _set_modes([(module, module.training and module not in kept) for module in model.modules()])


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    # A module's own train() may do more than set the flag. Parents come first, so a child's mode stands.
    for module, training in modes:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        module.training = training


def describe_eval_modules(model: torch.nn.Module, trained: Collection[int]) -> str | None:
    """A note that names the outermost modules which are in eval mode and have a parameter whose `id` is `trained`."""
    names: list[str] = []
    for name, module in model.named_modules():
        if module.training or any(not outer or name.startswith(f"{outer}.") for outer in names):
            continue
        if any(p.requires_grad and id(p) in trained for p in module.parameters()):
            names.append(name)
    if not names:
        return None
    shown = ", ".join(name or "the whole model" for name in names[:5])
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (
        f"These modules are trained in eval mode, so their dropout is off and their BatchNorm statistics stay: "
        f"{shown}{more}.\n  from_pretrained() returns a model in eval mode. If you did not mean that, call .train() "
        "on them where you build the model."
    )
