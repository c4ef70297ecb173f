"""Jobs with more slots than GPUs, workers that share a GPU, and what the workers on a GPU start with."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_rank

import launcher
from launcher import Refusal
from launcher.compare import ModelComparer
from launcher.config.schema import Config
from launcher.config.yaml_file import read_yaml
from launcher.distributed.slots import ASKED_DEVICE
from launcher.training.run import with_asked_device
from tests.toys import Net, Toy, column, free_port, printed, records, summary, target, until, weight

pytestmark = pytest.mark.simulated
long = pytest.mark.long
NET = (target("Net"), "recipe.dropout=0.2", "recipe.norm=true", "amp.level=O1", "amp.init_scale=64")
JOB = (*NET, "global_batch_size=16", "recipe.size=48", "reproducible=true", "device=simulated", "max_length.steps=4")


@pytest.fixture
def gpus(monkeypatch):
    return lambda count: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))


def layouts(folder):
    starts = [event for event in records(folder, "events.jsonl") if event["kind"] == "start"]
    return [(event["slots"], event["workers"], event["gpus"]) for event in starts]


def test_fewer_gpus_than_slots_give_the_same_bits_and_resume_on_more(train, gpus):
    gpus(4)
    expected = train(*JOB, slots=4).summary["checksum"]
    gpus(1)
    first = train(*JOB, "max_length.steps=2", slots=4)
    assert (first.summary["world_size"], first.summary["workers"]) == (4, 1)
    saved = read_yaml(first.run_dir / "config.yaml")
    assert (saved["slots"], saved["micro_batch_size"]) == (4, 4)
    gpus(3)
    assert launcher.train(resume=first.run_dir, max_length={"steps": 4}).summary["checksum"] == expected
    assert layouts(first.run_dir) == [(4, 1, 1), (4, 3, 3)]


def test_a_run_whose_gpus_auto_has_found_is_saved_with_auto(monkeypatch):
    for asked in ("auto", "cuda"):
        monkeypatch.setenv(ASKED_DEVICE, asked)
        assert with_asked_device(Config(device="cuda")) == replace(Config(), device=asked)


@long
@pytest.mark.parametrize("switches", ["micro_batch_size=auto", "shard_model=true", "aggregation_frequency=2"])
def test_eight_slots_on_three_gpus_have_the_gradient_of_the_whole_batch(toy, gpus, switches):
    gpus(3)
    run = toy(Toy(range(32)), switches, device="simulated", slots=8, global_batch_size=16)
    assert weight(run) == (-15.5 if "aggregation" in switches else -7.5 - 23.5)
    assert layouts(run.run_dir) == [(8, 3, 3)]


@long
def test_a_restart_evaluate_and_compare_on_fewer_gpus(train, gpus):
    gpus(2)
    run = train(*JOB, "recipe.fault=raise", "recipe.once=once", "checkpoint.every=1", slots=4, max_restarts=1)
    assert layouts(run.run_dir) == [(4, 2, 2)] * 2
    gpus(1)
    assert run.summary["checksum"] == train(*JOB, slots=4).summary["checksum"]
    assert launcher.evaluate(run.run_dir)["loss"] == pytest.approx(run.validation["loss"])
    ModelComparer({"one": [*JOB, "slots=4"], "two": [*JOB, "slots=4", "slots_per_gpu=2"]}).compare()


@long
def test_nodes_may_have_different_numbers_of_gpus(train, cli, gpus):
    words = (*JOB, "slots=2", "nodes=2", f"rendezvous=127.0.0.1:{free_port()}", "run_dir=run", "report=false")
    host = cli.start(*words, env={"CUDA_VISIBLE_DEVICES": "0"})
    until(Path("run/config.yaml").exists)
    for code, output in map(cli.finish, [cli.start(*words, env={"CUDA_VISIBLE_DEVICES": "0,1"}), host]):
        assert code == 0, output
    gpus(1)
    assert layouts("run") == [(4, 3, 3)] and summary("run")["checksum"] == train(*JOB, slots=4).summary["checksum"]


class Where(Toy):
    def loss(self, model, batch):
        hosts = [None] * dist.get_world_size()
        dist.all_gather_object(hosts, os.environ["NCCL_HOSTID"])
        return model(batch).mean(), {"gpu": batch.device.index, "hosts": len(set(hosts))}


def test_workers_share_a_gpu_over_nccl(toy, gpus):
    gpus(2)
    run = toy(Where(range(6)), device="cuda", slots=3, slots_per_gpu=2, global_batch_size=6)
    assert weight(run) == -2.5 and layouts(run.run_dir) == [(3, 3, 2)]
    assert column(run, "gpu") == [pytest.approx(1 / 3)] and column(run, "hosts") == [3]


@long
def test_torchruns_workers_share_a_gpu(cli):
    words = ("-m", "launcher", *JOB, "slots_per_gpu=2", "run_dir=run")
    code, output = cli.finish(cli.torchrun(2, *words, env={"CUDA_VISIBLE_DEVICES": "0"}))
    assert code == 0 and layouts("run") == [(2, 2, 1)], output


SCRIPT = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(total := torch.ones(1, device="cuda"))
print("sum", total.item())
dist.destroy_process_group()
"""


@long
def test_a_script_needs_slots_per_gpu_and_then_runs_unchanged(train, gpus):
    gpus(1)
    Path("train.py").write_text(SCRIPT)
    with pytest.raises(Refusal, match="slots_per_gpu=2"):
        train(script="train.py", device="simulated")
    run = train(script="train.py", device="simulated", slots_per_gpu=2)
    assert printed(run).count("sum 2.0") == run.summary["workers"] == 2


@long
def test_compare_also_compares_the_buffers_of_another_number_of_workers(gpus):
    gpus(1)
    job = [*JOB, "reproducible=false", "slots=2"]
    comparer = ModelComparer({"one": job, "two": [*job, "slots_per_gpu=2"]})
    comparer.compare()
    assert not any("Buffers are not compared" in note for note in comparer.notes)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, split_by):
        self.split_by, self.rank = split_by, get_rank()

    def __iter__(self):
        ranks = {"init": self.rank, "torch": dist.get_rank(), "environment": int(os.environ["RANK"]), None: 0}
        return iter(range(ranks[self.split_by], 8, dist.get_world_size() if self.split_by else 1))


class Streamed(Toy):
    def __init__(self, split_by):
        self.split_by, self.start = split_by, 0.0

    def dataset(self, split):
        return Stream(self.split_by) if split == "train" else None


@pytest.mark.parametrize(
    ("split_by", "count"), [("init", 1), ("torch", 1), ("environment", 1), pytest.param("torch", 2, marks=long)]
)
def test_a_stream_for_each_slot_is_found_and_refused(run, gpus, split_by, count):
    gpus(count)
    with pytest.raises(Refusal, match=r"(?s)gives each slot its own stream.*slots_per_gpu"):
        run(Streamed(split_by), device="simulated", slots=4, global_batch_size=8)


def test_a_shared_stream_trains_on_one_worker(toy, gpus):
    gpus(1)
    assert weight(toy(Streamed(None), device="simulated", slots=4, global_batch_size=8)) == -3.5


class OwnSyncBatchNorm(Net):
    def build_model(self):
        return torch.nn.SyncBatchNorm.convert_sync_batchnorm(super().build_model())


def test_a_models_own_sync_batchnorm_is_refused(run, gpus):
    gpus(1)
    with pytest.raises(Refusal, match=r"(?s)SyncBatchNorm.*slots_per_gpu"):
        run(OwnSyncBatchNorm(norm=True), device="simulated")


class Switches(Toy):
    def loss(self, model, batch):
        return model(batch).mean(), {
            "hub_kernels": int(os.environ["USE_HUB_KERNELS"]),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "fills": torch.utils.deterministic.fill_uninitialized_memory,
        }


def test_workers_ask_for_no_hub_kernels_and_reproducible_fills_no_new_tensor(toy, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    run = toy(Switches(), device="simulated", slots=1, reproducible=True)
    assert [column(run, name) for name in ("hub_kernels", "deterministic", "fills")] == [[0], [1], [0]]
