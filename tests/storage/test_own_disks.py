"""Nodes that do not see the run folder. Here they are on loopback, and each has another `run_dir`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from launcher.checkpoint import transfer
from launcher.runs import checkpoints
from tests.toys import Net, distance, free_port, summary, target, until

# All validations have the same count, so the first stays the best.
JOB = ("global_batch_size=8", "micro_batch_size=2", "optimizer=adamw", "validate.every=2", "objective.metric=count")


def on_two_disks(run, *job, slots=1):
    place = {"nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}", "upload_to": Path("store").absolute()}
    with ThreadPoolExecutor(2) as pool:
        host = pool.submit(run, *job, "resume=auto", run_dir="host", slots=slots, **place)
        until(lambda: Path("host/.shared").exists() or host.done())
        guest = pool.submit(run, *job, "resume=auto", run_dir="guest", slots=slots, **place)
        return host.result(), guest.result()


class InSmallChunks(Net):
    def build_model(self):
        vars(transfer)["_CHUNK_BYTES"] = 10_000
        return super().build_model()


@pytest.mark.parametrize(
    "switches",
    [
        "shard_optimizer=true",
        pytest.param("shard_model=true device=simulated", marks=[pytest.mark.long, pytest.mark.simulated]),
    ],
)
@pytest.mark.long
def test_the_run_folder_gets_the_files_of_all_ranks_and_a_resume_brings_them_back(run, train, switches):
    job = (InSmallChunks(width=4096), *JOB, *switches.split())
    assert [result.status for result in on_two_disks(run, *job, "max_length.steps=5")] == ["completed"] * 2
    assert checkpoints.find_damage(Path("store/checkpoints/step-5")) is None
    (folder,) = Path("guest/this-node").iterdir()
    assert [str(path.relative_to(folder)) for path in folder.glob("[!.]*/*")] == ["logs/rank-1.log"]

    # Without the best weights, the resume needs the checkpoint of the best step too.
    best = Path("store/best.safetensors").read_bytes()
    Path("store/best.safetensors").unlink()
    shutil.rmtree("host")
    (host, guest), unbroken = on_two_disks(run, *job, "max_length.steps=6"), train(*job, "max_length.steps=6")
    assert host.best_step == 2 and Path("store/best.safetensors").read_bytes() == best
    assert distance(host.state_dict(), unbroken.state_dict()) < 1e-6 and guest.validation == host.validation


class DiesWhileSending(InSmallChunks):
    """Once, the rank `victim` exits after the first chunk of a file."""

    def __init__(self, victim):
        super().__init__(width=4096)
        self.victim = victim

    def on_start(self, model):
        name = "send_object_list" if self.victim else "recv_object_list"
        call = getattr(dist, name)

        def then_exit(*arguments):
            call(*arguments)
            Path("died").touch()
            os._exit(1)

        if self.progress.rank == self.victim and not Path("died").exists():
            setattr(dist, name, then_exit)


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_during_a_transfer_costs_one_restart(run, train, victim):
    job = (*JOB, "shard_optimizer=true", "checkpoint.every=2", "max_length.steps=4")
    host, guest = on_two_disks(run, DiesWhileSending(victim), *job, "max_restarts=1")
    assert (host.status, guest.status, host.summary["restarts"]) == ("completed", "completed", 1)
    assert distance(host.state_dict(), train(Net(width=4096), *job).state_dict()) < 1e-6


class FullDisk(Net):
    """The rank `writer` cannot write the state file of the rank `owner`."""

    def __init__(self, writer, owner):
        super().__init__(width=4096)
        self.writer, self.owner = writer, owner

    def on_start(self, model):
        def state_name(rank):
            checkpoints.state_name = ordinary
            (folder := self.progress.run_dir / "checkpoints/.partial-full").mkdir(parents=True)
            (folder / ordinary(self.owner)).symlink_to("/dev/full")
            return ordinary(rank)

        ordinary, checkpoints.partial_name = checkpoints.state_name, lambda step: ".partial-full"
        if self.progress.rank == self.writer:
            checkpoints.state_name = state_name
            # A remote node would first empty its folder.
            transfer.FileTransfer.drop_copies = lambda self: None


@pytest.mark.long
@pytest.mark.parametrize(
    ("writer", "owner", "place"), [(0, 1, "On the node of rank 0"), (0, 0, "host/"), (1, 1, "guest/")]
)
def test_a_full_disk_on_either_node_is_named(run, writer, owner, place):
    for result in on_two_disks(run, FullDisk(writer, owner), *JOB, "max_length.steps=2"):
        assert place in result.error and "No space left" in result.error
    assert not any(Path("host/checkpoints").iterdir())


@pytest.mark.long
def test_two_torchrun_agents_need_no_shared_disk(cli, train):
    job = (target("Net"), *JOB, "reproducible=true", "shard_optimizer=true", "device=cpu", "report=false")
    for steps, slots, logs in [(2, 1, ["rank-1.log"]), (4, 2, ["rank-2.log", "rank-3.log"])]:
        place = ("--nnodes=2", f"--nproc-per-node={slots}", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        words = ("-m", "launcher", *job, f"max_length.steps={steps}", "resume=auto", f"upload_to={Path.cwd()}/store")
        agents = [
            cli.start(*place, f"--node-rank={node}", *words, f"run_dir=disk-{node}", module="torch.distributed.run")
            for node in (0, 1)
        ]
        assert [cli.finish(agent, 240)[0] for agent in agents] == [0, 0]
        assert sorted(path.name for path in Path("disk-1").rglob("*.log")) == logs
        for node in (0, 1):
            shutil.rmtree(f"disk-{node}")
    assert summary("store")["checksum"] == train(*job, "max_length.steps=4").summary["checksum"]
