"""Costs that must grow only with the work, and not with the size of what lies beside it."""

import argparse
import sys
import time
import tracemalloc
from collections import deque
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch

import launcher
from launcher.data.by_length import cut_by_length, deal
from launcher.data.plan import ComputedOrder, plan_epoch
from scripts.bench.measure import measure, print_table, spread
from scripts.bench.own_parts import milliseconds_per_step


class Lookup(launcher.Recipe):
    """An embedding and a linear layer, with `buffer_mb` of constant buffers beside them."""

    def __init__(self, rows: int = 100, sparse: bool = False, buffer_mb: int = 0) -> None:
        self.rows, self.sparse, self.buffer_mb = rows, sparse, buffer_mb

    def build_model(self) -> torch.nn.Module:
        model = torch.nn.Sequential(torch.nn.Embedding(self.rows, 64, sparse=self.sparse), torch.nn.Linear(64, 1))
        for number in range(self.buffer_mb // 20):
            model.register_buffer(f"table{number}", torch.ones(5_000_000))
        return model

    def dataset(self, split: str) -> Any:
        return torch.randint(self.rows, (65_536, 8)) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch).square().mean()


def large_parts(flags: argparse.Namespace) -> None:
    """ms per step of a small model, with 200 MB of constant buffers, and with a sparse embedding of a million rows"""
    job = (f"recipe={__name__}:Lookup", "optimizer=sgd", "optimizer.lr=0.01")
    cases = [job, (*job, "recipe.buffer_mb=200"), (*job, "recipe.rows=1000000", "recipe.sparse=true")]

    def row(slots: int) -> list[object]:
        rounds = [[milliseconds_per_step(slots, 4000, flags.device, c) for c in cases] for _ in range(flags.repeats)]
        return [slots, *(spread(column, 2) for column in zip(*rounds, strict=True))]

    print_table(["slots", "alone", "with buffers", "with a sparse table"], map(row, flags.slots or [1, 2]))


def shuffle(flags: argparse.Namespace) -> None:
    """the memory and time for the first 10,000 batches of a shuffled epoch of 100 million examples"""

    def read() -> None:
        batches = plan_epoch(ComputedOrder(10**8, 0, 0), 0, 0, 10**8, 256, 256)
        for _ in islice(batches, 10_000):
            pass

    started = time.perf_counter()
    read()
    seconds = time.perf_counter() - started
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print_table(["peak MiB", "seconds"], [[f"{peak / 2**20:.1f}", f"{seconds:.2f}"]])


def plan(flags: argparse.Namespace) -> None:
    """the time to shuffle 10 million examples, cut their batches of 64 by length, and deal the parts to 8 ranks"""
    lengths = np.random.default_rng(0).lognormal(3.2, 1.2, size := 10**7).clip(1, 512).astype(np.int64)
    seconds = []
    for _ in range(flags.repeats):
        started = time.perf_counter()
        batches = cut_by_length(plan_epoch(ComputedOrder(size, 0, 0), 0, 0, size, 64, 64), lengths, 1024)
        deque(deal(batches, 8, False, repeat(True)), maxlen=0)
        seconds.append(time.perf_counter() - started)
    print_table(["seconds"], [[spread(seconds)]])


def check(flags: argparse.Namespace) -> None:
    """`check -m` of one job, and of 1,000"""
    words = [sys.executable, "-m", "launcher", "check", "-m"]
    grids = [["seed=0"], ["seed=range(50)", "optimizer.lr=1,2,3,4,5", "amp.level=O0,O1", "slots=1,2"]]
    rounds = [[measure([*words, *grid]).whole for grid in grids] for _ in range(flags.repeats)]
    print_table(["1 job, s", "1,000 jobs, s"], [[*map(spread, zip(*rounds, strict=True))]])


PARTS = (large_parts, shuffle, plan, check)
