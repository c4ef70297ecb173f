"""The recipe of the run beside this file. A resume changed its batch size, and it has skipped a loss spike."""

import torch

from launcher import Recipe


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([1e6 if place in (10, 14) else 1.0]) for place in range(18))


class Stored(Recipe):
    def build_model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return Numbers() if split == "train" else None

    def count(self, batch):
        return len(batch)

    def loss(self, model, batch):
        return model(batch).mean()
