"""`shard_model`, held against one plain process."""

import pytest
import torch

from tests.parallel.sharded_toys import Language, largest_difference, plain_loop
from tests.toys import column

BOTH_DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(3))])
# Batches of 8, 8 and 5 examples in micro-batches of 2, so some of 3 slots are idle in each.
JOB = [
    "global_batch_size=8",
    "micro_batch_size=2",
    "shuffle=false",
    "clip_norm=0.5",
    "max_length.steps=5",
    "optimizer.lr=0.01",
]


def test_three_shards_equal_one_process(train, one_thread):
    run = train(Language(), *JOB, "optimizer=adamw", "aggregation_frequency=2", slots=3, shard_model=True)
    model, norms = plain_loop(Language(), lambda p: torch.optim.AdamW(p, 0.01), 5, 8, 2, 0.5, batches_per_step=2)
    assert largest_difference(run.state_dict(), model.state_dict()) < 1e-5
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5) and max(norms) > 0.5
    recipe, batches = Language(), Language().dataset("validation").split(2)
    loss = sum(recipe.loss(model.eval(), b).item() * recipe.count(b) for b in batches) / sum(map(recipe.count, batches))
    assert column(run, "loss", "validation") == [pytest.approx(loss, rel=1e-5)]
