"""The forward pass of a job with more slots than GPUs."""

import pytest
import torch
import torch.distributed as dist

from launcher import Refusal
from tests.toys import Net, Toy, distance, records

pytestmark = pytest.mark.simulated
long = pytest.mark.long


class Gathers(Toy):
    """From that step on, as contrastive losses do it: only if there are other ranks."""

    def __init__(self, from_step):
        super().__init__()
        self.from_step = from_step

    def loss(self, model, batch):
        if self.progress.step >= self.from_step and dist.get_world_size() > 1:
            if self.from_step == 1:
                dist.all_gather([torch.empty_like(batch) for _ in range(dist.get_world_size())], batch)
            dist.all_reduce(batch)
        return super().loss(model, batch)


@pytest.mark.parametrize(("gpus", "from_step"), [("0", 1), ("0", 2), pytest.param("0,1", 1, marks=long)])
def test_a_collective_is_refused(run, monkeypatch, gpus, from_step):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    with pytest.raises(Refusal, match=r"(?s)calls a collective.*slots_per_gpu"):
        run(Gathers(from_step), device="simulated", slots=3, global_batch_size=3)


@long
@pytest.mark.parametrize("gpus", ["0", "0,1,2"])
@pytest.mark.parametrize("switch", ["micro_batch_size=auto", "shard_model=true", "exchange=ddp"])
def test_the_micro_batches_are_those_of_all_slots(train, monkeypatch, gpus, switch):
    job = (Net(dropout=0.2), switch, "device=simulated", "slots=4", "global_batch_size=16", "optimizer=sgd")
    expected = train(*job).state_dict()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    run = train(*job)
    assert records(run.run_dir, "events.jsonl")[0]["micro_batch_size"] == 4
    assert distance(run.state_dict(), expected) < 1e-6
