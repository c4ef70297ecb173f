"""Several nodes: on loopback, and in two network namespaces joined by a link that can be cut."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.launch.shared_folder import check_marker, write_marker
from tests.toys import Net, free_port, records, summary, target, until

JOB = ("recipe.dropout=0.2", "global_batch_size=8", "micro_batch_size=2", "reproducible=true", "report=false")


def starts(folder="run"):
    return [event["world_size"] for event in records(folder, "events.jsonl") if event["kind"] == "start"]


def on_nodes(run, *jobs):
    """Each job's result or refusal, with the first as the host."""
    place = {"nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}", "run_dir": "run", "slots": 1}

    def node(job):
        try:
            return run(*job, **place)
        except Refusal as error:
            return error

    with ThreadPoolExecutor(len(jobs)) as pool:
        host = pool.submit(node, jobs[0])
        until(Path("run/config.yaml").exists)
        return [*(future.result() for future in [host, *(pool.submit(node, job) for job in jobs[1:])])]


def test_nodes_with_different_configs_are_refused_by_the_key(run):
    for error in on_nodes(run, (Net(), "seed=1"), (Net(), "seed=2")):
        assert "seed=2 on" in str(error) and "has seed=1" in str(error)
    assert not Path("run").exists()


def test_all_nodes_report_the_rank_at_fault(run):
    results = on_nodes(run, *[(Net(fault="raise"), "global_batch_size=8")] * 2)
    assert [result.error.partition("\n")[0] for result in results] == ["Rank 1 failed:"] * 2


@pytest.mark.long
def test_a_hang_on_one_node_restarts_both(run, train):
    job = (Net(fault="sleep", at_call=5, once="once"), "global_batch_size=8", "checkpoint.every=2")
    results = on_nodes(run, *[(*job, "timeout=2", "max_restarts=1")] * 2)
    assert [(result.status, result.summary["restarts"]) for result in results] == [("completed", 1)] * 2
    assert records("run", "events.jsonl")[1]["reason"].startswith("Rank 1 is behind")
    assert summary("run")["checksum"] == train(*job, exchange="ddp").summary["checksum"]


def test_a_folder_that_a_node_cannot_see_is_refused(tmp_path):
    (tmp_path / "private").mkdir()
    token = write_marker(tmp_path)
    check_marker(tmp_path, token)
    with pytest.raises(Refusal, match="a disk that all nodes share"):
        check_marker(tmp_path / "private", token)


@pytest.mark.long
def test_training_goes_on_as_a_node_joins_leaves_and_is_lost(cli, train):
    place = ("nodes=1..2", f"rendezvous=127.0.0.1:{free_port()}", "slots=1", "checkpoint.every=5")
    words = (target("Net"), *JOB, *place, "recipe.pause=0.02", "max_length.steps=100000")
    host = cli.start(*words, "run_dir=run")

    def trains_on(*sizes):
        until(lambda: starts() == list(sizes))
        step = len(records("run"))
        until(lambda: len(records("run")) > step + 6)

    trains_on(1)
    guest = cli.start(*words)
    trains_on(1, 2)
    guest.terminate()
    assert cli.finish(guest)[0] == 143
    trains_on(1, 2, 1)
    guest = cli.start(*words)
    trains_on(1, 2, 1, 2)
    guest.kill()
    trains_on(1, 2, 1, 2, 1)
    host.send_signal(signal.SIGUSR1)
    assert cli.finish(host)[0] == 128 + signal.SIGUSR1 and not cli.leftovers()
    length = f"max_length.steps={summary('run')['steps'] + 1}"
    resumed, unbroken = train(length, "recipe.pause=0.02", resume="run"), train(target("Net"), *JOB, length)
    assert resumed.summary["checksum"] == unbroken.summary["checksum"]


ACROSS = (target("Net"), *JOB, "nodes=2", "rendezvous=10.77.0.1:29400", "slots=2", "run_dir=run")


@pytest.mark.long
def test_two_hosts_match_one(cli, train, two_hosts):
    nodes = [cli.start(*ACROSS, "max_length.epochs=2", prefix=host) for host in reversed(two_hosts)]
    assert [cli.finish(node)[0] for node in nodes] == [0, 0] and summary("run")["world_size"] == 4
    assert summary("run")["checksum"] == train(target("Net"), *JOB, "max_length.epochs=2").summary["checksum"]


@pytest.mark.long
def test_a_lost_node_costs_one_step(cli, train, two_hosts, toys_on_path):
    """The guest's launcher is killed with its workers while they are in step 6."""
    job = (f"recipe={Path(__file__).parents[1]}/training/test_last_step.py:Hooks", *JOB[1:], "max_length.steps=12")
    place = ("nodes=2", "rendezvous=10.77.0.1:29400", "slots=1", "run_dir=run", "max_restarts=1")
    words = (*job, *place, "+recipe.fault=sleep", "+recipe.place=before_step")
    host, guest = (cli.start(*words, prefix=each) for each in two_hosts)
    until(lambda: Path("failed").exists() and len(records("run")) == 5)
    guest.kill()
    until(lambda: len(records("run", "events.jsonl")) > 1)
    guest = cli.start(*words, prefix=two_hosts[1])
    (code, output), (other, _) = cli.finish(host), cli.finish(guest)
    assert (code, other) == (0, 0) and "Lost the node" in output
    assert [event["step"] for event in records("run", "events.jsonl") if event["kind"] == "start"] == [0, 5]
    assert summary("run")["checksum"] == train(*job).summary["checksum"]


@pytest.mark.long
def test_a_cut_link_ends_in_a_clear_error_on_both_hosts(cli, two_hosts):
    nodes = [cli.start(*ACROSS, "max_length.steps=1000000", "timeout=3", prefix=host) for host in two_hosts]
    until(lambda: len(records("run")) > 2)
    subprocess.run([*two_hosts[1], "ip", "link", "set", "link0", "down"], check=True)
    (first, host), (second, guest) = map(cli.finish, nodes)
    assert (first, second) == (1, 1) and not cli.leftovers()
    assert "the network to it is down" in host and "Lost the connection to the rendezvous at 10.77.0.1:29400" in guest


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize("survivor", ["never hears of it", "is aborted"])
def test_a_node_that_is_lost_under_nccl_is_named_and_the_job_shrinks(cli, survivor):
    place = ("nodes=1..2", f"rendezvous=127.0.0.1:{free_port()}", "slots=1", "checkpoint.every=5", "device=simulated")
    words = (target("Net"), *JOB, *place, "recipe.pause=0.02", "max_length.steps=100000", "run_dir=run")
    host = cli.start(*words)
    until(Path("run/config.yaml").exists)
    guest = cli.start(*words)
    until(lambda: starts()[-1:] == [2])
    step = len(records("run"))
    until(lambda: len(records("run")) > step + 6)
    guest.kill()
    if survivor == "is aborted":
        next(each for each in cli.processes() if each.name() == "rank-0").send_signal(signal.SIGABRT)
    until(lambda: starts()[-1] == 1)
    host.terminate()
    code, output = cli.finish(host)
    assert code == 143 and "Lost the node" in output and "SIGABRT" not in output and summary("run")["restarts"] == 0
