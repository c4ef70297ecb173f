"""A metric is recorded with the value that `loss` gave it."""

import numpy as np
import pytest
import torch

from launcher.engine.metrics import MetricSums
from tests.toys import Toy, column

VALUES = {"long": 2**24 + 1, "int": 2**31 - 1, "half": 0.5, "bfloat16": 2.0**100, "double": 0.1, "bool": True}


class EveryDtype(Toy):
    def loss(self, model, batch):
        metrics = {name: batch.new_full((), value, dtype=getattr(torch, name)) for name, value in VALUES.items()}
        return model(batch).mean(), metrics


@pytest.mark.simulated
def test_every_dtype_is_exact_with_one_host_sync(toy):
    run = toy(EveryDtype([1] * 8, [1] * 2), device="simulated", global_batch_size=2)
    for name, value in VALUES.items():
        assert column(run, name) == [value] * 4 and run.validation[name] == value
    assert run.summary["device_calls"]["syncs"] == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def test_a_tensor_that_changes_later_counts_with_the_value_it_had(device):
    sums, counter = MetricSums(), torch.zeros((), device=device)
    for _ in range(3):
        sums.add(torch.zeros((), device=device), {"calls": counter.add_(1), "a": np.array(2), "b": np.True_}, 1)
    sums.fetch()
    assert sums.totals == {"loss": [0, 3], "calls": [1 + 2 + 3, 3], "a": [6, 3], "b": [3, 3]}
