"""Switches that must not change a result. Equal results would also come from a switch that does nothing."""

import pytest
import torch

from tests.toys import Net, Toy, column, printed, records

long = pytest.mark.long


class CountsWorkers(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        return worker.num_workers if worker else 0


@pytest.mark.parametrize("workers", [pytest.param(0, marks=long), 2])
def test_the_data_are_read_by_so_many_loader_workers(toy, workers):
    assert column(toy(Toy(CountsWorkers()), f"loader.workers={workers}", slots=1), "x") == [workers]


@pytest.mark.parametrize(("exchange", "used"), [pytest.param("auto", "shared memory", marks=long), ("ddp", "DDP")])
def test_exchange_chooses_what_sums_the_gradients(toy, exchange, used):
    assert records(toy(Toy(), exchange=exchange).run_dir, "events.jsonl")[0]["exchange"] == used


class ShowsState(Net):
    """Its model has 6 * 4096 + 4096 + 4096 + 1 = 32,769 weights."""

    def __init__(self):
        super().__init__(width=4096)

    def after_step(self, model, result):
        states = self.progress.optimizers["main"].state.values()
        print("momenta", sum(state["momentum_buffer"].numel() for state in states))


@pytest.mark.parametrize(("is_sharded", "most"), [pytest.param(True, 0.55, marks=long), (False, 1)])
def test_with_shard_optimizer_a_rank_keeps_half_of_the_state(toy, is_sharded, most):
    run = toy(ShowsState(), "optimizer.momentum=0.9", shard_optimizer=is_sharded)
    kept = [int(line.split()[1]) for line in printed(run).splitlines() if line.startswith("momenta")]
    assert sum(kept) == 32_769 * (1 if is_sharded else 2) and max(kept) <= most * 32_769


class ShowsCompiling(Toy):
    def loss(self, model, batch):
        return model(batch).mean() + 100 * torch.compiler.is_compiling()


@long
def test_compile_compiles_the_loss(toy):
    assert column(toy(ShowsCompiling(), compile=True, slots=1), "loss") == [100]


@pytest.mark.parametrize("report", [pytest.param(True, marks=long), False])
def test_report_decides_whether_the_page_is_written(toy, report):
    assert (toy(Toy(), report=report, slots=1).run_dir / "report.html").exists() == report
