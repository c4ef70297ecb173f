"""Nodes that come and go: broken, stale or too many. All nodes start from one fork server."""

import gc
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.config.cluster import Cluster
from launcher.config.compose.composer import compose
from launcher.distributed.heartbeat import Heartbeat
from launcher.launch.forkserver.client import ForkServers, warm_servers
from launcher.launch.job import Job
from launcher.launch.plan import Plan
from launcher.launch.start import make_request
from launcher.reporting.terminal import Silent
from tests.toys import Toy, column, free_port, records, summary, until

pytestmark = pytest.mark.long

RECIPE = """
import os
from tests.toys import Net, Points


class Elastic(Net):
    def dataset(self, split):
        if os.environ.get("FAULT") == "dataset":
            raise FileNotFoundError("no data on this node")
        return Points(60, 0.0) if os.environ.get("FAULT") == "stale" else super().dataset(split)

    def loss(self, model, batch):
        if os.environ.get("FAULT") == "loss":
            raise KeyError("a broken GPU")
        return super().loss(model, batch)
"""
JOB = (
    *("recipe=elastic_recipe.py:Elastic", "recipe.dropout=0.2", "recipe.pause=0.02", "checkpoint.every=5"),
    *("global_batch_size=8", "micro_batch_size=2", "reproducible=true", "report=false", "device=cpu"),
)
# Sets the clock of a process back by 120 seconds while a file exists.
CLOCK = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && access("clock-is-back", F_OK) == 0) time->tv_sec -= 120;
    return result;
}
"""


def starts():
    return [event["world_size"] for event in records("run", "events.jsonl") if event["kind"] == "start"]


class Node(Silent):
    """One launcher, with all that it has printed."""

    def __init__(self, words, servers, environment):
        super().__init__()
        self.output, self.result = "", None
        self.job = Job(Plan(compose(make_request(None, words, {}, Cluster())[0]).config), self)
        self.job.start(servers, environment)

    def line(self, text):
        self.output += f"{text}\n"

    warn = line

    def poll(self):
        try:
            self.result = self.result or self.job.poll()
        except Refusal as error:
            self.result = error


class ElasticJob:
    """A job on several nodes that trains until it is stopped."""

    def __init__(self):
        Path("elastic_recipe.py").write_text(RECIPE)
        self.words = (*JOB, f"rendezvous=127.0.0.1:{free_port()}", "max_length.steps=100000", "timeout=60")
        self.nodes, self.servers, self.sizes = [], warm_servers(), []

    def start(self, nodes="1..2", **environment):
        self.nodes.append(Node((*self.words, f"nodes={nodes}", "run_dir=run"), self.servers, environment))
        return self.nodes[-1]

    def until(self, condition):
        until(lambda: [node.poll() for node in self.nodes] and condition(), 180)

    def result_of(self, node):
        self.until(lambda: node.result)
        return node.result

    def trains_on(self, *sizes):
        """Waits for further starts with these numbers of slots, and for a few steps after them."""
        self.sizes += sizes
        host = self.nodes[0]
        self.until(lambda: host.result or len(starts()) >= len(self.sizes))
        assert host.result is None and starts() == self.sizes, host.output
        step = len(records("run"))
        self.until(lambda: len(records("run")) > step + 6)

    def assert_ends_as_an_unbroken_run(self, train):
        host = self.nodes[0]
        host.job.stop(signal.SIGUSR1)
        assert self.result_of(host).exit_code == 128 + signal.SIGUSR1 and summary("run")["restarts"] == 0
        self.close()
        length = f"max_length.steps={summary('run')['steps'] + 1}"
        resumed, unbroken = train(length, resume="run"), train(*JOB, length, "recipe.pause=0")
        assert resumed.summary["checksum"] == unbroken.summary["checksum"]
        assert [line["step"] for line in resumed.metrics()] == [line["step"] for line in unbroken.metrics()]

    def close(self):
        while self.nodes:
            self.nodes.pop().job.close()


@pytest.fixture
def job():
    job = ElasticJob()
    yield job
    job.close()


def test_a_joiner_that_is_broken_or_stale_is_turned_away(job, train):
    host = job.start()
    job.trains_on(1)
    for fault, words, starts in [
        ("dataset", "no data on this node", [1]),
        ("stale", "60 examples on the node", [1]),
        ("loss", "a broken GPU", [2, 1]),
    ]:
        result = job.result_of(job.start(FAULT=fault))
        error = str(result) if fault == "stale" else result.error
        assert "This node is turned away, and the others go on." in error and words in error
        job.trains_on(*starts)
        assert words in host.output
    # With other code, it is refused before the job is interrupted.
    Path("elastic_recipe.py").write_text(f"{RECIPE}# edited")
    assert "has other code" in str(job.result_of(job.start()))
    job.trains_on()
    job.assert_ends_as_an_unbroken_run(train)


def test_a_spare_takes_a_free_place_and_is_lost_after_the_clocks_step_back(job, train):
    if not shutil.which("cc"):
        pytest.skip("setting the clock back needs a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", "clock.so", "-"], input=CLOCK, text=True, check=True)
    with ForkServers({"LD_PRELOAD": os.path.abspath("clock.so"), "OMP_NUM_THREADS": "1"}) as job.servers:
        host = job.start()
        job.trains_on(1)
        guest = job.start()
        job.trains_on(2)
        spare = job.start()
        job.until(lambda: "is full: it has its 2 nodes. This node waits" in spare.output)
        guest.job.stop(signal.SIGTERM)
        assert job.result_of(guest).exit_code == 143
        assert "The other nodes go on. To rejoin" in guest.output and "To resume" not in guest.output
        # The host may start alone before the spare joins it.
        job.until(lambda: starts()[2:][-1:] == [2])
        job.trains_on(*starts()[2:])
        Path("clock-is-back").touch()
        job.nodes.remove(spare)
        spare.job.close()
        job.trains_on(1)
        times = [event["time"] for event in records("run", "events.jsonl")]
        assert "Lost the node" in host.output and times != sorted(times)
        job.assert_ends_as_an_unbroken_run(train)


def test_a_third_node_is_told_that_a_job_of_two_is_full(job):
    host, _ = job.start(nodes=2), job.start(nodes=2)
    job.trains_on(2)
    assert "is full: it has its 2 nodes" in str(job.result_of(job.start(nodes=2)))
    job.trains_on()
    host.job.stop(signal.SIGTERM)
    assert all(job.result_of(node).exit_code == 143 and "To resume" in node.output for node in job.nodes[:2])


class ShowsStatus(Toy):
    """Records whether the agent saw a step as finished before each pass."""

    def loss(self, model, batch):
        heartbeat = next(each for each in gc.get_objects() if type(each) is Heartbeat)
        return model(batch).mean(), {"stepped": heartbeat.status.stepped}


@pytest.mark.parametrize("examples, stepped", [(4, [0, 1, 1]), (2, [0, 0, 1])])
def test_a_short_batch_does_not_show_that_a_joiner_works(toy, examples, stepped):
    run = toy(ShowsStatus([1] * examples), "slots=2", "global_batch_size=4", "max_length.steps=3", "device=cpu")
    assert column(run, "stepped") == stepped
