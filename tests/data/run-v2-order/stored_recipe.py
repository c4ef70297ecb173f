"""The recipe of the run beside this file. It has its own order, a mean over labels, and a hook that is not saved."""

import torch
from torch.nn.functional import cross_entropy

from launcher import Recipe


def halve(module, inputs, output):
    return output / 2


class Stored(Recipe):
    def __init__(self, name):
        self.name, self.shift = name, 0

    def build_model(self):
        model = torch.nn.Linear(1, 2, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        labels = [torch.tensor([n % 2] * (n % 3 + 1) + [-100] * (2 - n % 3)) for n in range(8)]
        examples = [{"x": torch.full((3, 1), n / 4), "labels": each} for n, each in enumerate(labels)]
        return examples if split == "train" else None

    def order(self, dataset, epoch):
        return [(7 - n + self.shift) % 8 for n in range(8)]

    def loss(self, model, batch):
        return cross_entropy(model(batch["x"]).flatten(0, 1), batch["labels"].flatten())

    def on_start(self, model):
        if self.progress.step >= 1:
            model.register_forward_hook(halve)

    def after_step(self, model, result):
        self.shift += 1
        if self.progress.step == 1:
            model.register_forward_hook(halve)

    def export(self, model, folder):
        (folder / "steps.txt").write_text(f"{self.progress.step}\n")
