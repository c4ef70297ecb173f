"""A small regression whose subclasses each do one thing that matters to a CUDA graph."""

import itertools
import random
import types
from collections import deque

import numpy as np
import torch
from torch import nn

from launcher import Recipe


class Regression(Recipe):
    def __init__(self, size=100):
        self.size = size

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))

    def dataset(self, split):
        x = torch.randn(self.size if split == "train" else 10, 6, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True).tanh())

    def factor(self, model, x):
        return 1.0

    def loss(self, model, batch):
        x, y = batch
        errors = model(x) - y
        return errors.square().mean() * self.factor(model, x), {"largest": errors.abs().max(), "rows": len(x)}


class Slotted:
    __slots__ = ("value",)


class Doing(Regression):
    """`action(self, model, x)` runs in each pass, and its result multiplies the loss."""

    shared = 0

    def __init__(self, action, hook=None):
        super().__init__()
        self.action, self.hook = action, hook

    def build_model(self):
        self.calls, self.share, self.history, self.nested = 0, 1.0, deque(maxlen=3), {"counts": [0]}
        self.array, self.on_host, self.on_gpu = np.ones(3), torch.ones(()), torch.ones((), device="cuda")
        self.numpy, self.python, self.torch = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.counter, self.options, self.slotted = itertools.count(1), types.SimpleNamespace(share=1.0), Slotted()
        self.slotted.value, self.table = 1.0, [1.0] * 10_000
        model = super().build_model()
        model.calls = 0
        return model

    def factor(self, model, x):
        result = self.action(self, model, x) if model.training else None
        return 1.0 if result is None else result

    def before_step(self, model):
        if self.hook:
            self.hook(self, model, self.progress.step)


def passes(run):
    counts = run.summary["cuda_graphs"]
    return counts["replayed"], counts["eager"]
