"""Small recipes whose right results can be worked out by hand, and helpers for looking at runs."""

import json
import math
import os
import random
import signal
import socket
import textwrap
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from launcher import Recipe

INF = math.inf
HUGE = 1e38  # As an example of a `Toy`, it gives a finite loss, and a gradient that overflows once it is scaled.


def target(name):
    return f"recipe={Path(__file__)}:{name}"


def rank():
    return int(os.environ.get("RANK", 0))


class Weight(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start))

    def forward(self, x):
        return self.w * x


class Toy(Recipe):
    """One weight with item loss `w * x`, so the gradient is the mean of `x`. An example is one `x` or a list."""

    def __init__(self, train=(1.0,) * 8, validation=None, start=0.0):
        self.data, self.start = {"train": train, "validation": validation}, start

    def build_model(self):
        return Weight(self.start)

    def dataset(self, split):
        return self.data[split]

    def collate(self, examples):
        return torch.tensor([x for each in examples for x in (each if isinstance(each, list) else [each])]).float()

    def count(self, batch):
        return len(batch)

    def loss(self, model, batch):
        return model(batch).mean(), {"x": batch.mean()}


class Alone(Toy):
    """It fails if another job computes at the same time."""

    def loss(self, model, batch):
        Path("busy").mkdir()
        time.sleep(0.1)
        Path("busy").rmdir()
        return super().loss(model, batch)


def weight(result):
    return result.state_dict()["w"].item()


def column(result, name, kind="train"):
    return [record[name] for record in result.metrics(kind)]


class Points(torch.utils.data.Dataset):
    def __init__(self, size, noise):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.randn(6) + np.random.randn() + random.random()
        return self.x[index] + self.noise * jitter, self.x[index].sum().tanh()[None]


class Net(Recipe):
    """A regression. `fault` is what `at_rank` does in its `at_call`-th training pass, once if `once` names a file."""

    def __init__(
        self,
        size=50,
        width=8,
        dropout=0.0,
        noise=0.0,
        norm=False,
        pause=0.0,
        fault=None,
        at_rank=1,
        at_call=3,
        once=None,
    ):
        self.size, self.width, self.dropout, self.noise, self.norm, self.pause = (
            size,
            width,
            dropout,
            noise,
            norm,
            pause,
        )
        self.fault, self.at_rank, self.at_call, self.once = fault, at_rank, at_call, once
        self.calls = 0

    def build_model(self):
        middle = [nn.BatchNorm1d(self.width)] if self.norm else []
        return nn.Sequential(
            nn.Linear(6, self.width), *middle, nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(self.width, 1)
        )

    def dataset(self, split):
        return Points(self.size, self.noise) if split == "train" else Points(13, 0.0)

    def loss(self, model, batch):
        if model.training:
            self.calls += 1
            time.sleep(self.pause)
            is_due = self.fault and self.calls == self.at_call and self.at_rank in (rank(), "all")
            if is_due and not (self.once and os.path.exists(self.once)):
                if self.once:
                    Path(self.once).touch()
                self.misbehave(model)
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def misbehave(self, model):
        if self.fault == "raise":
            raise KeyError("planted")
        if self.fault == "sleep":
            time.sleep(1000)
        elif self.fault == "drift":
            model[0].bias.data += 1
        else:
            os.kill(os.getpid(), getattr(signal, self.fault))


def same_weights(a, b):
    a, b = (each.state_dict() for each in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def distance(a, b):
    return math.sqrt(sum(float((a[name].double() - b[name].double()).square().sum()) for name in a))


def until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def records(folder, name="metrics.jsonl"):
    path = Path(folder, name)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def printed(run):
    return "".join(log.read_text() for log in (run.run_dir / "logs").iterdir())


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_files(files):
    """Writes each text, without its indentation, to its path."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
