"""Threads, devices, ports, and being launched by torchrun or SLURM."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from launcher import Refusal
from launcher.launch.cores import usable_cores
from launcher.launch.forkserver import client
from launcher.launch.placement import count_workers, place
from launcher.launch.plan import Plan
from launcher.testing import load_config
from tests.toys import Net, Toy, column, free_port, records, summary, target, until

JOB = ("recipe.dropout=0.2", "amp.level=O1", "global_batch_size=8", "max_length.steps=6", "report=false")


class Threads(Toy):
    def loss(self, model, batch):
        return model(batch).mean(), {"threads": torch.get_num_threads()}


@pytest.mark.long
def test_threads_are_shared_out_unless_the_user_has_chosen(train, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [column(train(Threads(), slots=n), "threads") for n in (1, 2)] == [
        [usable_cores()],
        [usable_cores() // 2 or 1],
    ]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert column(train(Threads()), "threads") == [2]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000", "jobs/cpu.max": "250000 100000", "jobs/7/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {**files, "membership": "0::/jobs/7\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "membership") == cores


def test_slots_go_by_the_gpus_that_torch_can_see(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_simulated", False, raising=False)

    def workers(*overrides):
        placed = place(load_config(*overrides))
        return placed.device, placed.slots, count_workers(placed)

    assert workers("slots=auto") == ("cuda", 2, 2) and workers("slots=auto", "slots_per_gpu=3") == ("cuda", 6, 6)
    assert workers("slots=8") == ("cuda", 8, 2) and workers("slots=8", "slots_per_gpu=3") == ("cuda", 8, 6)
    assert workers("slots=3", "device=cpu") == ("cpu", 3, 3)
    assert workers("slots=3", "device=cuda", "slots_per_gpu=2") == ("cuda", 3, 3)
    Path("train.py").touch()
    for keys in ("device=cuda", "script=train.py", "sync_batchnorm=true drop_last=true", "loader.streams=per_slot"):
        with pytest.raises(Refusal, match=rf"(?s){keys.partition('=')[0]}=.*Use slots=2, .* slots_per_gpu=3\."):
            workers("slots=5", *keys.split())
    # A sweep and a comparison check a job before they start it.
    plan = Plan(load_config("slots=8"))
    assert count_workers(place(plan.checked(place(plan.config)).to_start().config)) == 2
    with pytest.raises(Refusal, match="Determined does not support"):
        place(load_config("slots=auto", "rules=determined", "amp.level=O1", "aggregation_frequency=2"))


@pytest.mark.parametrize("setting", ["device=cuda", "slots=auto", "sync_batchnorm=true drop_last=true"])
def test_without_a_gpu_nothing_falls_back(run, monkeypatch, setting):
    monkeypatch.setattr(client, "needs_simulator", lambda _: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refusal, match="GPU"):
        run(Toy(), "device=auto", *setting.split())


def test_two_launches_at_once_both_finish(train):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: train(Net(pause=0.1), run_dir=None, global_batch_size=8), range(2)))
    assert runs[0].run_dir != runs[1].run_dir and runs[0].summary["checksum"] == runs[1].summary["checksum"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rendezvous_port_in_use_is_refused_by_number(run, nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(Refusal, match=f"Port {port} is already in use"):
            run(Toy(), nodes=nodes, rendezvous=f"127.0.0.1:{port}")


@pytest.fixture
def expected(train, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return train(target("Net"), *JOB).summary["checksum"]


@pytest.mark.long
def test_torchrun_gives_the_same_weights_in_one_folder_through_its_own_restart(cli, expected):
    fault = ("recipe.fault=raise", "recipe.at_call=5", "recipe.once=once", "checkpoint.every=2")
    code, output = cli.finish(cli.torchrun(2, "--max-restarts=1", "-m", "launcher", target("Net"), *JOB, *fault))
    (folder,) = Path("outputs").glob("*/*")
    assert code == 0 and summary(folder)["checksum"] == expected and summary(folder)["world_size"] == 2, output
    assert output.count("KeyError: ") == 1 and "Rank 1 failed" in output and "Resuming from step" in output


def start_tasks(cli, *words):
    job = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    return [cli.start(*words, env=job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]


@pytest.mark.long
def test_slurms_tasks_stop_together_and_resume_by_the_job_id(cli, expected):
    words = (target("Net"), *JOB, "resume=auto", "recipe.fault=SIGUSR1", "recipe.once=once")
    assert [cli.finish(task)[0] for task in start_tasks(cli, *words)] == [128 + signal.SIGUSR1] * 2
    assert [cli.finish(task)[0] for task in start_tasks(cli, *words)] == [0, 0]
    assert summary("outputs/slurm-9")["checksum"] == expected


@pytest.mark.long
def test_without_an_agent_a_rank_that_hangs_names_itself(cli):
    tasks = start_tasks(cli, target("Net"), *JOB, "recipe.fault=sleep", "timeout=2", "run_dir=run")
    until(lambda: len(records("run")) == 2)
    (first, _), (second, output) = map(cli.finish, tasks)
    assert (first, second) == (1, 1) and "Rank 1 is behind" in output and "in misbehave" in output


def start_gpu_tasks(cli, gpus, *words):
    """As `srun --gpus-per-task=1` starts them: each task sees only the GPU that `gpus` gives it."""
    job = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    tasks = [
        {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "CUDA_VISIBLE_DEVICES": gpu}
        for rank, gpu in zip("01", gpus, strict=True)
    ]
    return [cli.start(target("Net"), *JOB, "device=simulated", "run_dir=run", *words, env=job | task) for task in tasks]


@pytest.mark.simulated
@pytest.mark.long
def test_slurms_tasks_with_one_gpu_each_train_and_all_end_when_one_raises(cli):
    # Rank 0 is left in a collective, which the simulated NCCL would not give up for hours.
    tasks = start_gpu_tasks(cli, "45", "recipe.fault=raise", "recipe.at_call=4")
    (first, waiting), (second, failing) = (cli.finish(task, 90) for task in tasks)
    assert (first, second) == (1, 1) and "KeyError: 'planted'" in failing and "another rank has failed" in waiting
    assert len(records("run")) == 3 and summary("run")["error"].startswith("Rank 1 failed")


@pytest.mark.long
@pytest.mark.simulated
def test_two_tasks_that_see_the_same_single_gpu_are_refused(cli):
    for code, output in map(cli.finish, start_gpu_tasks(cli, "44")):
        assert code == 2 and "ranks 0 and 1 on one GPU" in output and "--gpus-per-task=1" in output
