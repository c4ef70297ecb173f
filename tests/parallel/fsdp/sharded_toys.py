"""A small language model with all that makes sharding hard, and its training in one plain process."""

import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe
from launcher.data.seeding import derive_seed, seed_generators

WORDS, WIDTH = 11, 7  # Three ranks divide neither.


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, states, is_rare):
        states = self.rare(states) if is_rare else states
        return self.linear(self.dropout(self.norm(states)))  # a view


class Words(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.embedding.weight
        self.blocks[1].linear.bias = self.blocks[0].linear.bias
        self.blocks[2].linear.weight.requires_grad_(False)

    def forward(self, tokens):
        states = self.embedding(tokens)
        for block in self.blocks[:3]:  # The last block is never called.
            states = torch.tanh_(block(states, bool(tokens[0, 0] < 3)))
        return self.head(states) * self.temperature


class Language(Recipe):
    """Its examples have different numbers of targets."""

    def __init__(self, dropout=0.2, size=21):
        self.dropout, self.size = dropout, size

    def build_model(self):
        return Words(self.dropout)

    def dataset(self, split):
        size = self.size if split == "train" else 9
        return torch.randint(WORDS, (size, 5), generator=torch.Generator().manual_seed(size))

    def count(self, batch):
        return int((batch[:, 1:] != 0).sum())

    def loss(self, model, batch):
        logits = model(batch[:, :-1]).float()
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=0)


def plain_loop(recipe, make_optimizer, steps, batch_size, micro_batch_size, clip_norm, batches_per_step=1):
    """The trained model, and the gradient's norm in each step."""
    seed_generators(0)
    model = recipe.build_model()
    optimizer, data = make_optimizer([p for p in model.parameters() if p.requires_grad]), recipe.dataset("train")
    starts = [(epoch, start) for epoch in range(steps * batches_per_step) for start in range(0, len(data), batch_size)]
    norms = []
    for step in range(steps):
        micro_batches = [
            (epoch, offset, data[offset : min(offset + micro_batch_size, start + batch_size)])
            for epoch, start in starts[step * batches_per_step : (step + 1) * batches_per_step]
            for offset in range(start, min(start + batch_size, len(data)), micro_batch_size)
        ]
        total = sum(recipe.count(batch) for *_, batch in micro_batches)
        optimizer.zero_grad()
        for epoch, offset, batch in micro_batches:
            seed_generators(derive_seed(0, "train", "forward", epoch, offset))
            (recipe.loss(model, batch) * recipe.count(batch) / total).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip_norm)))
        optimizer.step()
    return model, norms


def largest_difference(a, b):
    assert a.keys() == b.keys()
    return max(float((a[name].cpu().double() - b[name].cpu().double()).abs().max()) for name in a)


def plain_loss(recipe, model):
    """The validation loss."""
    batches = recipe.dataset("validation").split(2)
    return sum(recipe.loss(model.eval(), b).item() * recipe.count(b) for b in batches) / sum(map(recipe.count, batches))
