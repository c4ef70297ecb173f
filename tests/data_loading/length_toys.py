"""Recipes whose examples differ in length."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from launcher import Recipe

# Like the lengths of real texts: the median is 23, and the mean about 50.
LENGTHS = np.random.RandomState(0).lognormal(np.log(23), 1.35, 6400).astype(int).clip(1, 512)


class Texts(Recipe):
    """A loss over the tokens that are not 0, with no `count`. Each text begins with its index plus one."""

    def __init__(self, dropout=0.0, norm=False, sizes=tuple(LENGTHS[:36] // 4 + 2)):
        self.dropout, self.norm, self.sizes = dropout, norm, sizes

    def build_model(self):
        norm = [nn.BatchNorm1d(4)] if self.norm else []
        return nn.Sequential(nn.Embedding(40, 4), nn.Dropout(self.dropout), *norm, nn.Tanh(), nn.Linear(4, 40))

    def dataset(self, split):
        sizes = self.sizes if split == "train" else self.sizes[:15]
        return [(index + torch.arange(size)) % 39 + 1 for index, size in enumerate(sizes)]

    def lengths(self, dataset):
        return list(map(len, dataset))

    def collate(self, examples):
        return pad_sequence(examples, batch_first=True)

    def loss(self, model, batch):
        losses = functional.cross_entropy(model(batch.flatten()), batch.flatten(), reduction="none")
        return losses[batch.flatten() != 0].mean()

    def predict(self, model, batch):
        return {"index": batch[:, 0] - 1, "name": [f"text\n{first - 1}" for first in batch[:, 0].tolist()]}

    def summarize(self, means, predictions):
        is_in_order = predictions["index"].tolist() == list(range(15))
        return {"in_order": float(is_in_order and predictions["name"] == [f"text\n{n}" for n in range(15)])}


class Counted(Texts):
    def count(self, batch):
        return batch.count_nonzero()

    def loss(self, model, batch):
        return functional.cross_entropy(model(batch.flatten()).float(), batch.flatten(), ignore_index=0)


class Neighbours(Texts):
    """Its loss depends on the order of the rows."""

    loss = Recipe.loss

    def encode(self, model, batch):
        return {"first": model(batch[:, 0])}

    def batch_loss(self, model, encoded):
        return (encoded["first"][1:] - 2 * encoded["first"][:-1]).square().mean()


class Made(Counted):
    def make_batch(self, model, batch):
        return batch.clone()
