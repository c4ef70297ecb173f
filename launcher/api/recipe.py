"""What a user writes: a model, its data and its loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api.callback import Callback
from launcher.errors import refusal

if TYPE_CHECKING:
    import torch
    from torch.utils.data import Dataset


@dataclass(frozen=True)
class Phase:
    """One loss's part of a step, with its own optimizer and loss scale.

    `parameters` are what it trains: a module, parameters, or parameter groups. `loss(model, batch)` is like
    `Recipe.loss`. The phase runs in every `every`-th step. `optimizer(parameter_groups)` replaces the configured one.
    It may return a list of optimizers, which share one backward pass, one clip and one decision to skip the step.
    """

    name: str
    parameters: torch.nn.Module | Iterable[Any]
    loss: Callable[[Any, Any], Any]
    every: int = 1
    optimizer: Callable[[Any], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]] | None = None


class Recipe(Callback):
    """A training job as one process would see it. Define `build_model`, `dataset` and `loss`; the rest is optional.

    As a `Callback`, it also has the hooks, `progress`, and `state_dict` with `load_state_dict`.
    """

    def build_model(self) -> torch.nn.Module:
        """The model, on the CPU. Several models go into a `torch.nn.ModuleDict`."""
        raise NotImplementedError

    def dataset(self, split: str) -> Dataset | dict[str, Dataset] | None:
        """The examples of "train" or "validation". For "validation", it may be a dict of datasets by name, or None."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Any:
        """The mean loss, or `(mean loss, {name: mean})`. In validation `model.training` is false."""
        raise NotImplementedError

    def encode(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        """With `batch_loss`, in place of `loss`: what that needs from one micro-batch, with one row per example."""
        raise NotImplementedError

    def batch_loss(self, model: Any, encoded: dict[str, torch.Tensor]) -> Any:
        """A loss that couples the examples of a step, from the joined results of `encode`."""
        raise NotImplementedError

    def order(self, dataset: Any, epoch: int) -> Iterable[Any]:
        """An epoch's indices, or one list of them for each batch, for all slots. By default, `shuffle` decides."""
        raise NotImplementedError

    def lengths(self, dataset: Any) -> Any:
        """With `micro_batch_tokens`: the length of each example of a dataset, as a list, an array or a tensor.

        A dataset for which it returns `NotImplemented` is cut as without that key.
        """
        raise NotImplementedError

    def make_batch(self, model: Any, batch: Any) -> Any:
        """What `loss` gets in place of a micro-batch, for data that the model makes. It runs without gradients."""
        return batch

    def count(self, batch: Any) -> float:
        """What `loss` divides by: its items, or the sum of their weights. The batch is on the CPU.

        Without it, a mean over labels, a mask or class weights is weighted by those, and any other by its examples.
        """
        from launcher.data.micro_batches import count_examples

        return count_examples(batch)

    def collate(self, examples: Sequence[Any]) -> Any:
        """One micro-batch from its examples. The default is torch's, extended to dataclasses."""
        from launcher.data.micro_batches import collate

        return collate(examples)

    def prepare(self) -> None:
        """Runs once per node, before all else. It may run in a separate process, so write its results to disk."""

    def blocks(self, model: Any) -> list[torch.nn.Module]:
        """The modules that are sharded or checkpointed one by one. The default finds the repeated ones."""
        from launcher.model.blocks import repeated_modules

        return repeated_modules(model)

    def param_groups(self, model: Any) -> list[dict[str, Any]]:
        """The optimizer's parameter groups."""
        return [{"params": [parameter for parameter in model.parameters() if parameter.requires_grad]}]

    def phases(self, model: Any) -> list[Phase]:
        """For several optimizers: what each trains, in the order in which they run within a step."""
        return [Phase("main", self.param_groups(model), self.loss)]

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        """Tensors or lists for `summarize`, and for the `predict` command, which needs one entry per example."""
        return {}

    def summarize(self, means: dict[str, float], predictions: dict[str, Any]) -> dict[str, float]:
        """More validation metrics, from the whole set's means (with `loss`) and its joined predictions."""
        return {}

    def export(self, model: Any, folder: Path) -> None:
        """Writes extra files into the run folder at the end. The model holds the final weights, in fp32."""


# These come by keyword, to a method that lists them.
_OPTIONAL = {"dataset": ("num_shards", "index"), "summarize": ("name",)}
# A recipe is free to use these names for its helpers, unless the launcher calls the pair.
_PAIR = ("encode", "batch_loss")


def is_default(callback: Callback, method: str) -> bool:
    """Whether a recipe or a callback has not overridden the method. Refuses anything else that has its name."""
    found = inspect.getattr_static(callback, method)
    if found is getattr(Recipe, method):
        _refuse_hidden(type(callback), method)
        return True
    names = list(inspect.signature(getattr(Recipe, method)).parameters)[1:]
    usage = f"{method}({', '.join(['self', *names])})"
    if why := _clash(callback, method, found, len(names)):
        fix = f"Define it as {usage}, or give it another name if it is something else."
        raise refusal(f"{type(callback).__name__}.{method}", f"The launcher calls {usage}, but {why}.", fix)
    return False


def has_batch_loss(recipe: Recipe) -> bool:
    return all(inspect.getattr_static(recipe, name) is not getattr(Recipe, name) for name in _PAIR)


def refuse_clashes(callback: Callback) -> None:
    """Checks all names that the launcher uses on a recipe or a callback."""
    declared = Recipe if isinstance(callback, Recipe) else Callback
    for name, _ in inspect.getmembers(declared, inspect.isfunction):
        # Without `micro_batch_tokens`, a recipe's own `lengths` may be anything.
        is_free = name in _PAIR or (name == "lengths" and inspect.getattr_static(callback, name) is not Recipe.lengths)
        if not name.startswith("_") and not is_free:
            is_default(callback, name)
    if inspect.getattr_static(type(callback), "progress") is not vars(Callback)["progress"]:
        why = "That is the launcher's attribute, which tells where the run stands."
        raise refusal(f"{type(callback).__name__}.progress", why, "Give yours another name.")


def _clash(callback: Callback, method: str, found: Any, arguments: int) -> str | None:
    if inspect.isdatadescriptor(found) or isinstance(found, cached_property):
        return "it is a property"
    value = getattr(callback, method)
    if not callable(value) or hasattr(value, "named_modules"):
        return f"it is an attribute of the type {type(value).__name__}"
    try:
        signature = inspect.signature(value)
    except ValueError:  # Some functions of C have none.
        return None
    try:
        signature.bind(*range(arguments), **{k: 0 for k in _OPTIONAL.get(method, ()) if k in signature.parameters})
    except TypeError:
        return f"it takes ({', '.join(signature.parameters)})"
    return None


def _refuse_hidden(kind: type, method: str) -> None:
    """In `class Mine(Recipe, Mixin)`, the default hides what the mixin has under that name."""
    declaring = Callback if method in vars(Callback) else Recipe
    for base in kind.__mro__[kind.__mro__.index(declaring) + 1 :]:
        if method in vars(base) and not base.__module__.startswith("torch."):
            first = "Recipe" if issubclass(kind, Recipe) else "Callback"
            why = f"{first} comes before {base.__name__} among the base classes, so its default hides that method."
            fix = f"Write class {kind.__name__}({base.__name__}, {first})."
            raise refusal(f"{base.__name__}.{method} would not be called", why, fix)
