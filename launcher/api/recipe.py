"""What a user writes: a model, its data and its loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api.callback import Callback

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

    As a `Callback`, it also has the hooks, `progress`, and `state_dict` with `load_state_dict`. It may define
    `order(dataset, epoch)` and `make_batch(model, batch)` too, which have no default: see docs/data.md.
    """

    def build_model(self) -> torch.nn.Module:
        """The model, on the CPU. Several models go into a `torch.nn.ModuleDict`."""
        raise NotImplementedError

    def dataset(self, split: str) -> Dataset | dict[str, Dataset] | None:
        """The examples of "train" or "validation". For "validation", it may be a dict of datasets by name, or None."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Any:
        """The mean loss, or `(mean loss, {name: mean})`. In validation `model.training` is false.

        A loss that couples the examples of a step is written as `encode(model, batch)` and `batch_loss(model, encoded)`
        in its place.
        """
        raise NotImplementedError

    def count(self, batch: Any) -> float:
        """What `loss` divides by: its items, or the sum of their weights. The default counts the examples.

        The batch is on the CPU.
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


def is_default(recipe: Recipe, method: str) -> bool:
    """Whether the recipe has not overridden the method."""
    return getattr(getattr(recipe, method), "__func__", None) is getattr(Recipe, method)


def own_method(recipe: object, name: str, *parameters: str) -> Callable[..., Any] | None:
    """The recipe's own method `name(*parameters)`, or None. An older recipe may use the name for something else.

    The parameters must have these names, or begin with an underscore. More parameters are allowed if they are optional.
    """
    found = inspect.getattr_static(recipe, name, None)
    if found is inspect.getattr_static(Recipe, name, None) or isinstance(found, property | cached_property):
        return None
    if not inspect.isroutine(method := getattr(recipe, name, None)):
        return None
    try:
        given = inspect.signature(method).bind(*parameters).arguments
    except (TypeError, ValueError):
        return None
    return method if all(own == wanted or own.startswith("_") for own, wanted in given.items()) else None
