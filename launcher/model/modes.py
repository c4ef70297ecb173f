"""The train and eval modes of a model's modules."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch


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
