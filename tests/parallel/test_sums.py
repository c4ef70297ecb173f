"""A step's gradient does not depend on how its batch is cut, or on who sums it."""

import pytest
import torch
from torch import nn

from tests.toys import Toy, Weight, column, weight

O3 = ("amp.level=O3", "amp.dynamic_loss_scaling=false", "amp.init_scale=1")


@pytest.mark.parametrize(
    "overrides",
    [
        "slots=1",
        "slots=2 shard_optimizer=true",
        "exchange=ddp",
        pytest.param("slots=4", marks=pytest.mark.long),
        "slots=1 reproducible=true",
        pytest.param("device=cuda exchange=buffers", marks=pytest.mark.gpus(2)),
    ],
)
def test_many_bf16_gradients_add_up(toy, overrides):
    run = toy(Toy([1.0] * 1024), *O3, "amp.dtype=bf16", *overrides.split(), global_batch_size=1024, micro_batch_size=1)
    assert column(run, "grad_norm") == [1] and weight(run) == -1  # Added in bf16, one slot's sum stops at 0.25.


def test_a_sum_that_does_not_fit_fp16_is_an_overflow(toy):
    class Doubled(Toy):
        def loss(self, model, batch):
            return 2 * model(batch).mean()

    run = toy(Doubled([50000.0, 50000.0, 1.0, 1.0]), *O3, "amp.dtype=fp16", global_batch_size=2)
    assert column(run, "skipped") == [True, False] and weight(run) == -2


@pytest.mark.parametrize("exchange", ["ddp", "buffers"])
def test_a_weight_can_be_frozen_during_the_run(toy, exchange):
    class Freezing(Toy):
        def build_model(self):
            return nn.ModuleList([Weight(), Weight()])

        def loss(self, model, batch):
            model[1].requires_grad_(bool(batch[0] < 10))
            return (model[0](batch) + model[1](batch)).mean()

    run = toy(Freezing([1.0, 3.0, 10.0, 30.0, 2.0, 4.0]), global_batch_size=2, exchange=exchange)
    assert torch.stack(list(run.state_dict().values())).tolist() == [-25, -5]
