import os

import torch

import launcher


class Batches(launcher.Recipe):
    def build_model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return torch.arange(8.0)[:, None] if split == "train" else None

    def order(self, dataset, epoch):
        return [[7, 1]] if epoch != 1 or "STORED_LATER" in os.environ else [[0, 2], [1, 3, 5, 7], [4, 6]]

    def loss(self, model, batch):
        return model(batch).mean(), {"rows": len(batch)}
