"""The recipe of the run beside this file. It uses no random numbers, so a plain loop can repeat the run."""

import torch
from torch import nn

from launcher import Callback, Recipe


class Layers(nn.Module):
    """Three ranks divide no weight evenly, and two of them have no row of the last. `scale` stays whole."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.layers = nn.ModuleList([nn.Linear(2, 5), nn.Linear(5, 4), nn.Linear(4, 1)])
        self.layers[1].requires_grad_(False)
        for parameter in self.layers.parameters():
            parameter.data = (torch.arange(parameter.numel()).view(parameter.shape) % 7 - 2) / 8

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.scale * x


class Stored(Recipe):
    def build_model(self):
        return Layers()

    def dataset(self, split):
        return torch.arange(12.0).view(6, 2) / 4 - 1

    def loss(self, model, batch):
        return (model(batch) - batch[:, :1]).square().mean()


class Total(Callback):
    """Adds up the first weight after each step. With `shard_model`, the sum is a DTensor."""

    def __init__(self):
        self.total, self.steps = 0, []

    def after_step(self, model, result):
        self.total = self.total + model.layers[0].weight.detach()
        self.steps.append(self.progress.step)

    def state_dict(self):
        return {"total": self.total, "steps": self.steps}

    def load_state_dict(self, state):
        self.total, self.steps = state["total"], state["steps"]
