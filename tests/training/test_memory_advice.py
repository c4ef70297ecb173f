"""What a job is told when one example does not fit."""

import re

import pytest
import torch

from tests.toys import Toy, column

pytestmark = pytest.mark.simulated

JOB = {"device": "simulated", "global_batch_size": 2}
ADAM = ("optimizer=adamw", "ema.decay=0.9")


class Wide(Toy):
    """1 MiB of weights. An example has `rows` rows. Pass number `fail_at` runs out of memory, and so do later ones."""

    def __init__(self, rows=1, fail_at=100):
        super().__init__([1.0] * 6)
        self.rows, self.fail_at, self.calls = rows, fail_at, 0

    def build_model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(16)))

    def loss(self, model, batch):
        self.calls += 1
        if self.calls >= self.fail_at:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        peak = torch.cuda.max_memory_allocated() / 2**20
        return model(batch[:, None].expand(self.rows, 128)).square().mean(), {"peak": peak}


def advised(run):
    assert run.status == "failed"
    return re.findall(r"^    (\S+=\w+),", run.error, re.MULTILINE)


@pytest.mark.parametrize("size", [1, "auto"])
def test_the_advice_has_the_sizes_of_this_job(run, size):
    failed = run(Wide(fail_at=2), *ADAM, "amp.level=O1", micro_batch_size=size, **JOB)
    assert advised(failed) == ["shard_optimizer=true", "ema.decay=null", "amp.level=O3"]
    assert "saves 1 MiB of optimizer state" in failed.error and "This one holds 2 MiB" in failed.error


def test_what_is_on_already_or_holds_nothing_yet_is_not_advised(run):
    sharded = run(Wide(fail_at=2), "optimizer=adamw", "amp.level=O3", "shard_optimizer=true", **JOB)
    assert advised(sharded) == [] and "More slots, which divide 0.5 MiB" in sharded.error
    # The weights and their gradients alone do not fit, and the optimizer has no state yet.
    first = run(Wide(), "optimizer=adamw", "aggregation_frequency=2", simulated_memory_gb=2.5 / 1024, **JOB)
    assert advised(first) == [] and "Activation" not in first.error and "optimizer" not in first.error
    assert "A smaller model" in first.error


@pytest.mark.long
@pytest.mark.parametrize("setting", ["reproducible=true", "micro_batch_size=auto"])
def test_each_advised_setting_lowers_the_peak(run, train, setting):
    job = {**JOB, "simulated_memory_gb": 16 / 1024}
    words = (*ADAM, "amp.level=O0", "amp.dtype=bf16", "micro_batch_size=1", setting)
    advice = advised(run(Wide(rows=512, fail_at=2), *words, **job))
    assert {"shard_optimizer=true", "ema.decay=null", "amp.level=O1", "amp.level=O3"} <= set(advice)
    before, *after = (column(train(Wide(rows=512), *words, *more, **JOB), "peak")[-1] for more in [[], *zip(advice)])
    assert all(peak < before - 0.5 for peak in after), (before, advice, after)
