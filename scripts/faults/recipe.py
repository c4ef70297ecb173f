"""A small recipe with every kind of state that a resume must restore. Only a stream has a `state_dict`."""

import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from launcher import Callback, Phase, Recipe

Example = tuple[torch.Tensor, torch.Tensor]


def raise_if_asked(place: str) -> None:
    """The script asks with a file in the working folder. A loader process is in its worker's session."""
    if os.path.exists(f"raise-{os.getsid(0)}-{place}"):
        raise RuntimeError(f"The fault script has asked for an error in {place}.")


class Points(Dataset):
    """Random augmentation makes each read depend on the generators."""

    def __init__(self, size: int) -> None:
        self._inputs = torch.randn(size, 12, generator=torch.Generator().manual_seed(size))

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: int) -> Example:
        raise_if_asked("dataset")
        return self._inputs[index] + 0.1 * torch.randn(12), self._inputs[index, :3].argmax()


class Stream(IterableDataset):
    """A resume finds its place by reading from the start."""

    def __init__(self, size: int) -> None:
        self._points = Points(size)

    def __iter__(self) -> Iterator[Example]:
        return (self._points[index] for index in range(len(self._points)))


class StatefulStream(Stream):
    """A resume finds its place through `load_state_dict`."""

    _next = _start = 0

    def __iter__(self) -> Iterator[Example]:
        self._next, self._start = self._start, 0
        while self._next < len(self._points):
            self._next += 1
            yield self._points[self._next - 1]

    def state_dict(self) -> dict[str, int]:
        return {"next": self._next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._start = state["next"]


DATA = {"indexed": Points, "stream": Stream, "stateful_stream": StatefulStream}
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class Classifier(Recipe):
    """It has dropout and a norm. With two optimizers, the head has the second, which runs every other step.

    With `changes`, a hook changes its attributes. With `noise`, its loss draws from its own generator.
    """

    def __init__(
        self,
        data: str = "indexed",
        optimizers: int = 1,
        norm: str = "batch",
        changes: bool = False,
        noise: bool = False,
    ) -> None:
        self._data, self._optimizers, self._norm = DATA[data], optimizers, NORMS[norm]
        self._changes, self._noise = changes, torch.Generator().manual_seed(1) if noise else None
        self.smoothing, self.weights = 0.0, {"loss": [1.0]}

    def build_model(self) -> nn.Module:
        body = nn.Sequential(nn.Linear(12, 64), self._norm(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 64))
        return nn.Sequential(body, nn.Linear(64, 3))

    def dataset(self, split: str) -> Any:
        # 284 examples leave a short last batch, in which a slot is idle.
        return self._data(284) if split == "train" else Points(50)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        weight = self.weights["loss"][0] + (torch.rand((), generator=self._noise).item() / 100 if self._noise else 0)
        logits = model(batch[0])
        raise_if_asked("loss")
        return weight * nn.functional.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)

    def phases(self, model: Any) -> list[Phase]:
        if self._optimizers == 1:
            return super().phases(model)
        return [Phase("body", model[0], self.loss), Phase("head", model[1], self.loss, every=2)]

    def before_step(self, model: Any) -> None:
        if self._changes and is_time_to_change(self.progress.step):
            self.smoothing += (0.2 - self.smoothing) / 10
            self.weights["loss"][0] *= 0.99
        raise_if_asked("before_step")


class Changes(Callback):
    """Changes the model: an attribute, two modes and a `requires_grad`. Each change depends on all earlier ones."""

    def __init__(self) -> None:
        self.choices, self.rates = random.Random(2), np.random.default_rng(3)
        self.steps, self.walk = torch.Generator().manual_seed(4), torch.zeros(())

    def before_step(self, model: Any) -> None:
        self.walk += torch.randn((), generator=self.steps)
        if not is_time_to_change(self.progress.step):
            return
        first, norm, _, dropout, _ = model[0]
        dropout.p = (dropout.p + self.rates.uniform(0, 0.2) + self.walk.sigmoid().item() / 5) / 2
        for module in (norm, dropout):
            if self.choices.random() < 0.5:
                module.train(not module.training)
        if self.choices.random() < 0.5:
            first.requires_grad_(not first.weight.requires_grad)


def is_time_to_change(step: int) -> bool:
    """Between two checkpoints, and so seldom that CUDA graphs are captured again."""
    return step % 10 == 3
