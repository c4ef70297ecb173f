"""What users often do keeps the graphs, and the bits."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from launcher import Callback
from tests.engine.graphs.recipes import Regression, passes
from tests.toys import records, same_weights

pytestmark = [pytest.mark.gpus(1), pytest.mark.long]
OFTEN = "validate.every=3 checkpoint.every=2"


class Counting(Callback):
    def __init__(self):
        self.losses = []

    def after_step(self, model, result):
        self.losses.append(result.loss)
        self.progress.log("seen", len(self.losses))


class Holding(Regression):
    def dataset(self, split):
        self.log, data = logging.getLogger("holding"), super().dataset(split)
        setattr(self, split, data)
        return data

    def after_step(self, model, result):
        self.log.warning("step %d", self.progress.step)


class Making(Regression):
    def make_batch(self, model, batch):
        return batch[0] + torch.randn_like(batch[0]), batch[1] + 0.1 * model.eval()(batch[0])


class TiedImages(Regression):
    def build_model(self):
        first, second = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        second.weight = first.weight
        return nn.Sequential(first, nn.BatchNorm2d(6), second).to(memory_format=torch.channels_last)

    def loss(self, model, batch):
        images = (batch[0][:, :, None, None] * batch[0][:, None, :4].view(-1, 1, 2, 2)).tanh()
        errors = model(images.contiguous(memory_format=torch.channels_last)).square().mean((0, 2, 3))
        return errors[:1], {"calls": model[1].num_batches_tracked > 0, "bias": model[0].bias[0]}


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Described:
    pair: Pair
    unit: str
    weights: np.ndarray


class WithClasses(Regression):
    def collate(self, examples):
        return Described(Pair(*super().collate(examples)), "metres", np.array([0.5, 2.0]))

    def count(self, batch):
        return len(batch.pair.x)

    def loss(self, model, batch):
        return super().loss(model, batch.pair)[0] * batch.weights[1]


class GradientPenalty(Regression):
    """It changes its inputs in place, and not only their values. The last weight's gradient has other strides."""

    def loss(self, model, batch):
        x, y = batch[0].requires_grad_(), batch[1].squeeze_(1)
        with torch.enable_grad():
            output = model(x)[:, 0]
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return (output - y).square().mean() + slope.square().mean()


class Meddling(Regression):
    def after_step(self, model, result):
        if self.progress.step % 3 == 0:
            model[0].weight.grad.zero_()
            model[4].weight.data.clamp_(-0.1, 0.1)
            self.progress.optimizers["main"].state.clear()


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (Holding, f"{OFTEN} ema.decay=0.9 amp.level=O2 amp.init_scale=64"),
        (Making, f"{OFTEN} micro_batch_size=4"),
        (TiedImages, "micro_batch_size=4 amp=bf16"),
        pytest.param(TiedImages, f"{OFTEN} micro_batch_size=2 slots=2", marks=pytest.mark.gpus(2)),
        (WithClasses, ""),
        (GradientPenalty, ""),
        (GradientPenalty, "amp.level=O2 amp.dtype=bf16"),
        (Meddling, ""),
    ],
)
def test_only_the_first_step_is_eager(both_ways, recipe, options):
    run = both_ways(recipe(), "optimizer=adamw", *options.split(), callbacks=[Counting] if recipe is Holding else [])
    replayed, eager = passes(run)
    assert replayed == 9 * eager, run.summary["cuda_graphs"]


class ReadingGradients(GradientPenalty):
    def after_step(self, model, result):
        self.progress.log("seen", torch.stack([each.grad.norm() for each in model.parameters()]).norm().item())


def test_a_hook_sees_a_clipped_gradient_whatever_its_strides(both_ways):
    run = both_ways(ReadingGradients(), "optimizer=adamw", "clip_norm=0.01")
    seen = [record["numbers"]["seen"] for record in records(run.run_dir, "logged.jsonl")]
    assert seen == pytest.approx([0.01] * 10, rel=1e-4)


class ManyShapes(Regression):
    def dataset(self, split):
        return [torch.randn(1 + index // 2 % 70, 6) for index in range(420)] if split == "train" else None

    def loss(self, model, batch):
        return model(batch.flatten(0, 1)).square().mean()


def test_shapes_beyond_the_limit_run_eagerly(both_ways):
    run = both_ways(ManyShapes(), "global_batch_size=2", "shuffle=false", "max_length.steps=210", "optimizer=adamw")
    assert passes(run) == (128, 82)


class OneRankWaits(Regression):
    def factor(self, model, x):
        return 1.0 if torch.distributed.get_rank() == 0 else 1 + x.mean().item() ** 2


@pytest.mark.gpus(2)
def test_one_rank_may_stay_eager_while_another_replays(both_ways):
    run = both_ways(OneRankWaits(), "optimizer=adamw", "micro_batch_size=2", "bucket_mb=0.0001", slots=2)
    assert passes(run) == (18, 2) and "without CUDA graphs" in (run.run_dir / "logs/rank-1.log").read_text()


class Images(Regression):
    def build_model(self):
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).to(memory_format=torch.channels_last)

    def dataset(self, split):
        return torch.randn(80, 3, 32, 32) if split == "train" else None

    def loss(self, model, batch):
        return model(batch).tanh().square().mean()


@pytest.mark.simulated
def test_loader_workers_leave_the_backward_pass_its_threads(both_ways, on_gpus, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # BatchNorm's sums are rounded by the number of threads.
    run = both_ways(Images(), "loader.workers=1")
    assert passes(run) == (9, 1) and same_weights(run, on_gpus(Images(), "loader.workers=0"))
