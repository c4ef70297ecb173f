"""A small regression whose subclasses each do one thing that matters to a CUDA graph."""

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


def passes(run):
    counts = run.summary["cuda_graphs"]
    return counts["replayed"], counts["eager"]
