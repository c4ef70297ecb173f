"""The train and eval modes of a model's modules."""

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from inspect import currentframe
from operator import attrgetter

import torch

from launcher.errors import first_names

_LOADED_IN_EVAL = "_loaded_in_eval_mode"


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


@contextmanager
def marking_pretrained_modes() -> Iterator[None]:
    """Inside, the modules that `from_pretrained` puts in eval mode get a mark, until the user's code sets their mode.

    Nothing in a module says who called its `eval()`. The mark is an attribute, so that a deep copy has it too.
    """
    train = torch.nn.Module.train

    def marking(self: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
        # PEFT gives its new layers the mode of those that they replace.
        callers = [(f.f_code.co_name, f.f_globals.get("__name__", "")) for f, _ in traceback.walk_stack(currentframe())]
        if any(function == "from_pretrained" or file.startswith("peft.") for function, file in callers):
            vars(self).setdefault(_LOADED_IN_EVAL, True)
        else:
            vars(self)[_LOADED_IN_EVAL] = False
        return train(self, mode)

    torch.nn.Module.train = marking  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        torch.nn.Module.train = train  # type: ignore[method-assign]


def start_training(model: torch.nn.Module, in_optimizers: Callable[[], Collection[int]] = set) -> None:
    """Calls `model.train()`, as a plain loop does. Parts that were in eval mode stay so, unless the whole model was.

    A part that only `from_pretrained` has put in eval mode does not stay so if it is trained. `in_optimizers` gives
    the `id` of each parameter that an optimizer holds.
    """
    loaded = {module for module in model.modules() if vars(module).pop(_LOADED_IN_EVAL, False)}
    kept = {module for module in model.modules() if model.training and not module.training}
    held = in_optimizers() if kept & loaded else ()
    for part in kept & loaded:
        if any(p.requires_grad and id(p) in held for p in part.parameters()):
            kept -= loaded.intersection(part.modules())
    model.train()
    _set_modes([(module, module.training and module not in kept) for module in model.modules()])


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    # A module's own train() may do more than set the flag. Parents come first, so a child's mode stands.
    for module, training in modes:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        module.training = training


@contextmanager
def undoing_eval(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """If the whole model, the first of its `modules`, is left in eval mode, each gets back the mode that it had."""
    modes = list(map(attrgetter("training"), modules))
    yield
    if modes[0] and not modules[0].training:
        _set_modes(list(zip(modules, modes, strict=True)))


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
    shown = first_names([name or "the whole model" for name in names])
    return (
        f"These modules are trained in eval mode, so their dropout is off and their BatchNorm statistics stay: "
        f"{shown}.\n  from_pretrained() returns a model in eval mode. If you did not mean that, call .train() "
        "on them where you build the model."
    )
