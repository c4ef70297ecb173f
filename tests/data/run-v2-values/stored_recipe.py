"""The recipe of the run beside this file. Its hooks change values of many kinds, and it has no `state_dict`."""

import random
from dataclasses import dataclass

import torch

from launcher import Recipe


@dataclass
class Note:
    step: int


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.b = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
        self.dropout = torch.nn.Dropout(0.0)

    def forward(self, x):
        return self.w * x + self.b


class Stored(Recipe):
    def __init__(self):
        self.steps, self.counts, self.total, self.draws = [], {}, torch.zeros(2), random.Random(0)

    def build_model(self):
        return Line()

    def param_groups(self, model):
        return [{"params": list(model.parameters())}]

    def dataset(self, split):
        return torch.ones(8) if split == "train" else None

    def loss(self, model, batch):
        return model(batch).mean()

    def after_step(self, model, result):
        step = self.progress.step
        self.steps.append(step)
        self.total += 1
        if step == 1:
            self.counts.update(a=1, b=1)
            self.first = Note(step)
            model.dropout.eval()
            model.b.requires_grad_(True)
        state = self.steps, self.counts, self.total.tolist(), self.first, model.dropout.training, model.b.requires_grad
        self.progress.log("state", " ".join(map(str, [*state, self.draws.randrange(100)])))
