"""The CUDA path. `scripts/gpu` runs these. Where torch has no CUDA, they run on simulated GPUs."""

import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import launcher
from launcher import Refusal
from launcher.compare import ModelComparer
from launcher.engine import metrics
from tests.toys import HUGE, Net, Toy, column, distance, same_weights, target, weight

on_one_and_two = pytest.mark.parametrize("slots", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 2)])
FP16 = ("amp.level=O1", "amp.init_scale=1024", "device=cuda")


@on_one_and_two
@pytest.mark.parametrize(
    "switch", ["amp.level=O1", "amp.level=O2", "shard_optimizer=true", "gradient_compression=bf16"]
)
def test_an_overflow_on_one_rank_makes_all_skip(toy, slots, switch):
    huge = 60_000 if "O2" in switch else HUGE  # At O2, the input itself must fit into fp16.
    recipe = Toy([1, 1, 1, huge, *[257 / 128] * 4])
    run = toy(recipe, *FP16, switch, slots=slots, global_batch_size=2, aggregation_frequency=2)
    assert column(run, "skipped") == [True, False] and column(run, "loss_scale") == [1024, 512]
    assert weight(run) == (-256 if "bf16" in switch and slots > 1 else -257) / 128  # bf16 has no 257


@on_one_and_two
def test_a_gpu_agrees_with_the_cpu(slots):
    job = (target("Net"), "global_batch_size=8", "max_length.steps=6")
    gpu = (*job, "device=cuda", f"slots={slots}")
    comparer = ModelComparer({"cpu": [*job, "device=cpu"], "fp32": gpu, "fp16": [*gpu, "amp.level=O1"]})
    comparer.compare()
    assert max(comparer.largest_errors["fp32"].values()) < 1e-3


@on_one_and_two
def test_a_resume_has_the_unbroken_runs_bits(train, slots):
    recipe, job = (
        Net(dropout=0.3, norm=True, size=56),
        (*FP16, f"slots={slots}", "global_batch_size=12", "loader.workers=1"),
    )
    first = train(recipe, *job, "max_length.steps=3")
    resumed = train(recipe, "max_length.steps=8", device="cuda", slots=slots, resume=first.run_dir)
    assert same_weights(resumed, train(recipe, *job, "max_length.steps=8"))


@pytest.mark.gpus(2)
def test_reproducible_on_one_gpu_and_two(train):
    job = (*FP16, "reproducible=true", "global_batch_size=12", "micro_batch_size=3")
    assert same_weights(*(train(Net(dropout=0.3, norm=True), *job, slots=slots) for slots in (1, 2)))


@pytest.mark.gpus(2)
def test_synchronised_batchnorm_is_one_slots_batchnorm(train):
    job = ("device=cuda", "optimizer=sgd", "global_batch_size=12", "drop_last=true")
    one, two = train(Net(norm=True), *job, slots=1), train(Net(norm=True), *job, sync_batchnorm=True)
    assert distance(one.state_dict(), two.state_dict()) < 1e-4


@pytest.mark.gpus(1)
def test_a_real_shortage_of_memory_shrinks_the_micro_batch(toy):
    class Hungry(Toy):
        def loss(self, model, batch):
            torch.empty(2**44 if len(batch) > 2 else 1, device=batch.device)
            return super().loss(model, batch)

    assert weight(toy(Hungry(), device="cuda", slots=1, micro_batch_size="auto", global_batch_size=8)) == -1


@pytest.mark.gpus(2, shared=False)
def test_visible_devices_are_numbered_from_zero(toy, monkeypatch):
    class Where(Toy):
        def loss(self, model, batch):
            return model(batch).mean(), {"index": batch.device.index}

    uuids = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in (1, 0)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(uuids))
    assert column(toy(Where(), device="cuda", slots="auto", global_batch_size=8), "index") == [0.5]
    with pytest.raises(Refusal, match="Use slots=2"):
        toy(Where(), device="cuda", slots=3)


@pytest.mark.gpus(1)
def test_a_step_waits_for_the_device_once(monkeypatch):
    recipe = Net(dropout=0.1, norm=True, size=64)
    with launcher.join("cuda") as team:
        model = recipe.build_model().to(team.device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        trainer = launcher.Trainer(model, optimizer, team, amp=launcher.AMPConfig.fp16_static(8), clip_norm=1)
        steps = iter(launcher.Loader(recipe.dataset("train"), team, global_batch_size=8, aggregation_frequency=2))
        trainer.step(next(steps), recipe.loss)
        # The debug mode warns of every wait but that for an event, which is how the step fetches its result.
        monkeypatch.setattr(metrics, "fetch", fetch := Mock(wraps=metrics.fetch))
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.step(next(steps), recipe.loss)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                trainer.close()
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 0 and fetch.call_count == 1


@pytest.mark.long
@pytest.mark.gpus(1)
def test_a_script_finds_its_shared_gpu_by_its_local_rank(train):
    Path("train.py").write_text("import os\nopen('gpu-' + os.environ['RANK'], 'w').write(os.environ['LOCAL_RANK'])")
    train("script=train.py", device="cuda", slots=2, slots_per_gpu=2)
    assert [Path(f"gpu-{rank}").read_text() for rank in (0, 1)] == ["0", "0"]
