"""Callbacks and `Progress` on real workers."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from launcher import Callback, Recipe
from tests.toys import HUGE, Toy


class Diary(Callback):
    """Writes down each call on each rank. The entries are its state, so they go on through a resume."""

    def __init__(self):
        self.entries = []

    def add(self, *entry):
        progress = self.progress
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        self.entries.append([progress.step, progress.epoch, *entry, draws])

    def on_start(self, model):
        self.add("start", self.progress.total_steps, type(self.progress.optimizers["main"]).__name__)

    def before_step(self, model):
        self.add("before", model.w.item())

    def after_step(self, model, result):
        assert self.progress.results == {"main": result}
        self.add("after", model.w.item(), result.skipped)

    def after_validation(self, model, metrics):
        self.add("validated", metrics["loss"])

    def on_end(self, model):
        self.add("end", self.progress.full_weights()["w"].item())
        (self.progress.run_dir / f"diary-{self.progress.rank}.json").write_text(json.dumps(self.entries))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


def diary(run, rank=0):
    return json.loads((run.run_dir / f"diary-{rank}.json").read_text())


class Doubling(Toy):
    """Its loss grows with the step, and its hook doubles the weight after the first."""

    def loss(self, model, batch):
        return model(batch).mean() * self.progress.step

    def after_step(self, model, result):
        if self.progress.step == 1:
            model.w.data *= 2


def test_hooks_run_once_per_step_on_every_rank_and_go_on_through_a_resume_on_other_slots(toy):
    recipe = Doubling([1] * 4 + [HUGE] * 4, [10])
    keys = {"global_batch_size": 2, "aggregation_frequency": 2, "micro_batch_size": 1, "callbacks": [Diary]}
    overrides = ("amp=fp16", "amp.init_scale=8", "validate.every=3")
    whole = toy(recipe, *overrides, "max_length.steps=5", slots=3, **keys)
    assert [entry[:-1] for entry in diary(whole)] == [
        [0, 0, "start", 5, "SGD"],
        *([1, 0, "before", 0], [1, 0, "after", -2, False]),  # The recipe's hook ran first.
        *([2, 0, "before", -2], [2, 0, "after", -2, True]),
        *([3, 1, "before", -2], [3, 1, "after", -5, False], [3, 1, "validated", -150]),
        *([4, 1, "before", -5], [4, 1, "after", -5, True]),
        *([5, 2, "before", -5], [5, 2, "after", -10, False], [5, 2, "validated", -500]),
        [5, 2, "end", -10],
    ]
    assert diary(whole, 1) == diary(whole, 2) == diary(whole)
    assert len({tuple(entry[-1]) for entry in diary(whole)}) == len(diary(whole))

    part = toy(recipe, *overrides, "max_length.steps=3", slots=1, **keys)
    resumed = diary(toy(recipe, *overrides, "max_length.steps=5", slots=2, resume=part.run_dir, **keys), rank=1)
    assert resumed.pop(8)[:-1] == [3, 1, "start", 5, "SGD"]
    assert resumed[1:] == diary(whole)[1:]


class MomentumTeacher(Recipe):
    """With lr=0 the student stays at 2, so after 20 steps the teacher is 2 - 0.999**20."""

    def __init__(self, examples=160):
        self.examples = examples

    def build_model(self):
        model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("student", "teacher")})
        nn.init.constant_(model["student"].weight, 2.0)
        nn.init.constant_(model["teacher"].weight, 1.0).requires_grad_(False)
        return model

    def dataset(self, split):
        return TensorDataset(torch.randn(self.examples, 1)) if split == "train" else None

    def loss(self, model, batch):
        return F.mse_loss(model["student"](batch[0]), model["teacher"](batch[0]))

    @torch.no_grad()
    def after_step(self, model, result):
        model["teacher"].weight.lerp_(model["student"].weight, 0.001)


@pytest.mark.parametrize(
    "overrides",
    [
        "slots=3 amp.level=O2 amp.dtype=bf16 shard_optimizer=true",
        pytest.param("slots=1 micro_batch_size=4 reproducible=true", marks=pytest.mark.long),
        pytest.param("slots=2 micro_batch_size=4 reproducible=true", marks=pytest.mark.long),
        pytest.param("slots=2 recipe.examples=156", marks=pytest.mark.long),
        pytest.param("slots=2 device=simulated amp.level=O2", marks=[pytest.mark.long, pytest.mark.simulated]),
    ],
)
def test_a_momentum_teacher_moves_once_per_step(train, overrides):
    run = train(MomentumTeacher, "global_batch_size=8", "optimizer=sgd", "optimizer.lr=0", *overrides.split())
    assert run.state_dict()["teacher.weight"].item() == pytest.approx(1.01981, abs=1e-5)
