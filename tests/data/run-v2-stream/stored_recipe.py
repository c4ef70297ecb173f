"""The recipe of the run beside this file. The run ended with the first epoch of its stream."""

import torch

from launcher import Recipe


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.tensor([[1.0], [2.0], [3.0], [4.0]]))


class Stored(Recipe):
    def build_model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return Numbers() if split == "train" else None

    def loss(self, model, batch):
        return model(batch).mean()
