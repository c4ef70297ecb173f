"""With `shard_model`, ranks that repeat a pass announce only its start, and ranks that do not stay right."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher import Recipe
from tests.parallel.fsdp.sharded_toys import largest_difference
from tests.toys import column, free_port, rank, records, until

pytestmark = pytest.mark.usefixtures("one_thread")
long = pytest.mark.long

BLOCKS = 8
JOB = ("global_batch_size=4", "micro_batch_size=1", "shuffle=false", "optimizer=sgd", "optimizer.lr=0.1")
ON_GPUS = pytest.param("cuda", marks=[pytest.mark.gpus(2), long])


class Chain(Recipe):
    """`sums` counts the sums for requests since the start of the last pass. The last batch has one example."""

    sums = 0

    def build_model(self):
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(BLOCKS)))

    def dataset(self, split):
        return torch.randn(49 if split == "train" else 9, 3, generator=torch.Generator().manual_seed(0))

    def on_start(self, model):
        from launcher.parallel.fsdp.requests import Requests

        def counted(*arguments, choose=Requests._choose):  # noqa: SLF001
            self.sums += 1
            return choose(*arguments)

        Requests._choose = counted  # noqa: SLF001

    def forward(self, model, states):
        for block in model:
            states = states + block(states).tanh()
        return states

    def loss(self, model, batch):
        sums, self.sums = self.sums, 0
        return self.forward(model, batch).square().mean(), {"sums": sums}


class Changing(Chain):
    """Its passes change on all ranks alike, each time after the ranks have come to expect the pass before."""

    def before_step(self, model):
        model[5].bias.requires_grad_(self.progress.step < 11)

    def forward(self, model, states):
        step = self.progress.step
        if not model.training:  # The examples run different blocks, in different orders.
            order = range(BLOCKS) if states[0, 0] > -0.9 else (5, 2, 2)
        else:
            order = (7, 1, 3) if step in (4, 5) else range(BLOCKS)
        for number in order:
            states = states + model[number](states).tanh()
            # The forward pass has the same blocks, so only the backward pass shows this.
            states = states.detach() if number == 3 and step == 8 else states
        return states


def assert_same_run(run, whole):
    assert largest_difference(run.state_dict(), whole.state_dict()) < 1e-5
    assert column(run, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)
    assert column(run, "loss", "validation") == pytest.approx(column(whole, "loss", "validation"), rel=1e-4)


@pytest.mark.parametrize("device", ["cpu", ON_GPUS])
def test_a_repeated_pass_needs_four_sums_whatever_its_blocks(train, device):
    run = train(Chain(), *JOB, shard_model=True, device=device)
    assert column(run, "sums")[0] > BLOCKS and 4 <= sorted(column(run, "sums"))[6] <= 5  # The step has sums too.
    assert_same_run(run, train(Chain(), *JOB, slots=1))


@pytest.mark.parametrize("device", ["cpu", ON_GPUS])
def test_passes_that_differ_from_the_expected_ones_give_the_same_run(train, device):
    job = (Changing(), *JOB, "validate.every=6", "optimizer.momentum=0.5", "optimizer.lr=0.01")
    assert_same_run(train(*job, shard_model=True, device=device), train(*job, slots=1))


def on_two_nodes(run, recipe, *job):
    place = {"nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}", "run_dir": "run", "shard_model": "node"}
    with ThreadPoolExecutor(2) as pool:
        host = pool.submit(run, recipe, *job, **place)
        until(Path("run/config.yaml").exists)
        pool.submit(run, recipe, *job, **place).result()
    return host.result()


@long
def test_the_nodes_of_a_hybrid_job_do_not_meet_for_each_block(run, train):
    job = (*JOB, "aggregation_frequency=2", "optimizer.lr=0.01", "max_length.steps=13", "drop_last=true")
    hybrid = on_two_nodes(run, Changing(), *job)
    assert hybrid.status == "completed", hybrid.error
    assert column(hybrid, "sums")[2] < BLOCKS
    assert_same_run(hybrid, train(Changing(), *job, slots=1))


class Unfit(Chain):
    """In step 3, the last rank leaves the expected pass."""

    def __init__(self, fault, last_rank=1):
        self.fault, self.last_rank = fault, last_rank

    def forward(self, model, states):
        fault = self.fault if self.progress.step == 3 and rank() >= self.last_rank else None
        for number, block in enumerate(model):
            if (fault, number) == ("memory", 4):
                raise torch.OutOfMemoryError("out of memory")
            states = states if (fault, number) == ("skips", 4) else states + block(states).tanh()
            states = states.detach() if (fault, number) == ("detaches", 4) else states
        return states


@long
@pytest.mark.parametrize(
    ("fault", "message"),
    [("skips", "ran different blocks"), ("detaches", "ran different blocks"), ("memory", "Out of memory on rank 1")],
)
def test_a_rank_that_leaves_the_expected_pass_alone_ends_the_run_with_the_cause(run, fault, message):
    failed = run(Unfit(fault), *JOB, shard_model=True)
    assert message in failed.error and failed.summary["steps"] == 2


@long
def test_so_does_a_whole_node(run):
    assert "ran different blocks" in on_two_nodes(run, Unfit("detaches", last_rank=2), *JOB).error


class SlowLink(Chain):
    """The GPU needs 50 ms for each of the `slow` collectives."""

    def __init__(self, slow):
        self.slow = slow

    def on_start(self, model):
        def gather(*arguments, original=torch.distributed.all_gather_single, **options):
            in_backward = torch._C._current_graph_task_id() != -1  # noqa: SLF001
            self.gathers = getattr(self, "gathers", 0) + 1 if in_backward else 0
            if self.slow == ("prefetched" if self.gathers > 1 else "awaited"):
                torch.cuda._sleep(10**8)  # noqa: SLF001
            return original(*arguments, **options)

        torch.distributed.all_gather_single = gather


@long
@pytest.mark.simulated
@pytest.mark.parametrize("slow", ["awaited", "prefetched"])
def test_a_gather_counts_as_waiting_only_if_the_compute_stream_needs_it_before_its_end(train, slow):
    job = (*JOB, "global_batch_size=2", "max_length.steps=4", "device=simulated")
    lines = records(train(SlowLink(slow), *job, shard_model=True).run_dir, "timing.jsonl")[1:]
    wait, compute = (sum(line[part][0] for line in lines) for part in ("wait", "compute"))
    assert (wait > compute) == (slow == "awaited")
