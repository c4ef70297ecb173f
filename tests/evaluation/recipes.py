"""Recipes for `evaluate` and `predict`. They are in a file of their own, so that a command can import them."""

import math
import os
import signal

import torch
from torch import nn

from launcher import Recipe

SIZES = {"train": 24, "validation": 13, "test": 150}


def examples(split):
    x = torch.randn(SIZES[split], 3, generator=torch.Generator().manual_seed(len(split)))
    return [{"id": index, "x": row, "y": row.sum(0, keepdim=True)} for index, row in enumerate(x)]


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Sums(Recipe):
    """A regression. With `trained`, it fails if anything for training is built."""

    def __init__(self, trained: bool = False, labels: bool = True, form="list", fault=None):
        self.trained, self.labels, self.form, self.fault = trained, labels, form, fault

    def build_model(self):
        return make_model()

    def param_groups(self, model):
        assert not self.trained
        return super().param_groups(model)

    def dataset(self, split):
        assert not (self.trained and split == "train")
        items = [{k: v for k, v in each.items() if self.labels or k != "y"} for each in examples(split)]
        return {"list": items, "stream": Stream(items), "sets": {"a": items[:5], "b": items[5:7]}}[self.form]

    def count(self, batch):
        return len(batch["y"])

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch["x"]), batch["y"]), {"at": self.progress.step}

    def predict(self, model, batch):
        ids = batch["id"].tolist()
        if self.fault and 140 in ids:
            if self.fault == "interrupt":
                os.kill(int(os.environ["LAUNCHER_PID"]), signal.SIGINT)
                signal.pause()
            return {"id": batch["id"][:1]} if self.fault == "rows" else 1 / 0
        return {
            "id": batch["id"],
            "y": model(batch["x"])[:, 0],
            "word": [f"Größe 数 {index}" for index in ids],
            "ragged": [torch.arange(index % 3) for index in ids],
            "odd": torch.tensor([[math.nan, math.inf, 0.5]] * len(ids)),
        }

    def summarize(self, means, predictions):
        return {"words": len(set(predictions["word"])), "longest": max(map(len, predictions["ragged"]))}
