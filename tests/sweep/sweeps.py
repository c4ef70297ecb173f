"""A recipe whose best learning rate is known, and helpers for looking at sweeps."""

import json
import time
from pathlib import Path

import torch

from launcher import Recipe

BOWL = (f"recipe={__file__}:Bowl", "optimizer=sgd", "global_batch_size=1", "device=cpu", "hydra.sweep.dir=sweep")


class Bowl(Recipe):
    """The loss is w * w / 2, from w = 1. After n steps of SGD it is (1 - lr) ** (2 * n) / 2."""

    def __init__(self, validates=True, pause=0.0, fails_at=None):
        self.validates, self.pause, self.fails_at = validates, pause, fails_at

    def build_model(self):
        return torch.nn.ParameterDict({"w": torch.ones(())})

    def dataset(self, split):
        return [0.0] if split == "train" or self.validates else None

    def loss(self, model, batch):
        if model.training:
            time.sleep(self.pause)
            assert self.progress.step != self.fails_at, "planted"
        return model["w"].square() / 2


def bowl_loss(lr, steps):
    return (1 - lr) ** (2 * steps) / 2


def jobs(field=None, folder="sweep"):
    found = json.loads(Path(folder, "sweep.json").read_text())["jobs"]
    return [job[field] for job in found] if field else found


def value_of(job, key="optimizer.lr"):
    return next(float(text.partition("=")[2]) for text in job["overrides"] if text.startswith(f"{key}="))
