"""Hooks on a parameter's gradient have their effect under every layout."""

import pytest
import torch
from torch import nn

from launcher import Recipe

long = pytest.mark.long


def keep_odd(gradient):
    return gradient * (torch.arange(4, device=gradient.device) % 2)


def clear_first(parameter):
    parameter.grad[:, 0] = 0


class Zeros(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


class Masked(Recipe):
    """Without the hooks, each gradient is the batch's mean: 2, and then 5 in a batch that leaves a rank idle."""

    def __init__(self, device="cpu"):
        self.device = device

    def build_model(self):
        names = ("before", "after", "late", "unused")
        model = nn.ModuleDict({name: Zeros(4, 2, bias=False, device=self.device) for name in names})
        model["before"].weight.register_hook(keep_odd)
        model["after"].weight.register_post_accumulate_grad_hook(clear_first)
        model["unused"].weight.register_hook(keep_odd)
        model["unused"].weight.register_post_accumulate_grad_hook(clear_first)
        return model

    def on_start(self, model):
        model["late"].weight.register_hook(keep_odd)

    def dataset(self, split):
        return torch.tensor([1.0, 3, 5])[:, None].repeat(1, 4) if split == "train" else None

    def loss(self, model, batch):
        return sum(model[name](batch).float().sum(1).mean() for name in ("before", "after", "late"))


@pytest.mark.parametrize(
    "options",
    [
        "slots=2 exchange=ddp",
        "slots=2 shard_model=true",
        pytest.param("slots=1 recipe.device=meta", marks=long),
        pytest.param("slots=2 amp.level=O2 amp.dtype=bf16", marks=long),
        pytest.param("slots=2 shard_model=true recipe.device=meta amp.level=O2 amp.dtype=bf16", marks=long),
        pytest.param("slots=2 device=cuda", marks=[long, pytest.mark.gpus(2)]),
        pytest.param("slots=2 device=cuda cuda_graphs=true", marks=[long, pytest.mark.gpus(2)]),
    ],
)
def test_hooks_mask_the_gradient(train, options):
    job = ("global_batch_size=2", "shuffle=false", "optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0")
    weights = train(Masked, *job, *options.split()).state_dict()
    assert {name: weight[1].tolist() for name, weight in weights.items()} == {
        "before.weight": [0, -7, 0, -7],
        "after.weight": [0, -7, -7, -7],
        "late.weight": [0, -7, 0, -7],
        "unused.weight": [0, 0, 0, 0],
    }
