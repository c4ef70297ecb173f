"""The recipe of the run beside this file. Each part of its state can be worked out by hand."""

import torch

from launcher import Recipe


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.total += x.sum()
        self.calls += 1
        return self.w * x


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(1.0, 13.0))


class Stored(Recipe):
    last = None

    def build_model(self):
        return Counting()

    def dataset(self, split):
        return Numbers() if split == "train" else None

    def loss(self, model, batch):
        moved = torch.zeros(()) if self.last is None else (batch - self.last).mean()
        self.last = batch.clone()
        return model(batch).mean(), {"total": model.total.clone(), "calls": model.calls, "moved": moved}

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]
