"""Small models with planted faults of precision."""

import torch
from torch import nn

from launcher import Phase, Recipe


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wi, self.wo, self.drop = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Dropout(0.1)

    def forward(self, x):
        hidden = self.wi(self.norm(x))
        mask = torch.full_like(hidden, torch.finfo(hidden.dtype).min).triu(12)
        return x + self.drop(self.wo(hidden.tanh() + (hidden + mask).softmax(-1)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(16, 16), nn.Sequential(*(Block() for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.first(x))))


class Planted(Recipe):
    """`biases` gives one channel of a block's `wo` an outlier, as T5 has them."""

    def __init__(self, biases=(), loss_factor=0.01, size=512):
        self.biases, self.loss_factor, self.size = biases, loss_factor, size

    def build_model(self):
        model = Stack()
        for block, bias in zip(model.blocks, self.biases, strict=False):
            block.wo.bias.data[0] += bias
        return model

    def dataset(self, split):
        return torch.randn(self.size, 16) if split == "train" else None

    def loss(self, model, batch):
        return self.loss_factor * (model(batch)[:, 0] - 3 - batch[:, 0]).square().mean()


class Centred(nn.Module):
    """Finite in fp16, but wrong: beside 1500, fp16 has no room for the digits that the subtraction leaves."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)
        self.inner.bias.data += 1500

    def forward(self, x):
        return self.inner(x) - 1500


class Cancels(Planted):
    def build_model(self):
        model = Stack()
        model.first = Centred()
        return model


class OverflowsInTheLoss(Planted):
    def loss(self, model, batch):
        return (model(batch) @ torch.full((1, 4), 1e6, device=batch.device)).float().mean() * 1e-6


class NotFinite(Planted):
    def loss(self, model, batch):
        return (model(batch) - 100).sqrt().mean()


class TwoPhases(Planted):
    """Only the second phase runs the model with the outlier."""

    def build_model(self):
        return nn.ModuleDict({"plain": Stack(), "outlier": Planted([0, 0, 0, 1e5]).build_model()})

    def phases(self, model):
        return [
            Phase(name, part, lambda model, batch, name=name: self.loss(model[name], batch))
            for name, part in model.items()
        ]


class WholeStep(Planted):
    loss = Recipe.loss

    def encode(self, model, batch):
        return {"y": model(batch)[:, 0], "x": batch[:, 0]}

    def batch_loss(self, model, encoded):
        return 0.01 * (encoded["y"] - encoded["x"].mean() - 3).square().mean()
