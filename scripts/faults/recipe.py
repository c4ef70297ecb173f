"""A small recipe with every kind of state that a resume must restore."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from launcher import Phase, Recipe

Example = tuple[torch.Tensor, torch.Tensor]


class Points(Dataset):
    """Random augmentation makes each read depend on the generators."""

    def __init__(self, size: int) -> None:
        self._inputs = torch.randn(size, 12, generator=torch.Generator().manual_seed(size))

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: int) -> Example:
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
    """It has dropout and a norm. With two optimizers, the head has the second, which runs every other step."""

    def __init__(self, data: str = "indexed", optimizers: int = 1, norm: str = "batch") -> None:
        self._data, self._optimizers, self._norm = DATA[data], optimizers, NORMS[norm]

    def build_model(self) -> nn.Module:
        body = nn.Sequential(nn.Linear(12, 64), self._norm(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 64))
        return nn.Sequential(body, nn.Linear(64, 3))

    def dataset(self, split: str) -> Any:
        # 284 examples leave a short last batch, in which a slot is idle.
        return self._data(284) if split == "train" else Points(50)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def phases(self, model: Any) -> list[Phase]:
        if self._optimizers == 1:
            return super().phases(model)
        return [Phase("body", model[0], self.loss), Phase("head", model[1], self.loss, every=2)]
