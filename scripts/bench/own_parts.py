"""The launcher's own parts beside the ones that torch offers for the same job."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import launcher
from launcher.reporting.records import read_records
from scripts.bench.costs import quiet_train
from scripts.bench.measure import print_table, spread

_ZERO = "recipe.zero=true"
CASES = {
    "torch's DDP": ("exchange=ddp", "shard_optimizer=false"),
    "flat reducer": ("exchange=buffers", "shard_optimizer=false"),
    "flat reducer, torch's ZeroRedundancyOptimizer": ("exchange=buffers", "shard_optimizer=false", _ZERO),
    "flat reducer, our slices": ("exchange=buffers", "shard_optimizer=true"),
}


class Mlp(launcher.Recipe):
    """1.2 million parameters with AdamW. As in the MNIST model, one weight has most of them."""

    def __init__(self, zero: bool = False) -> None:
        self.zero = zero

    def build_model(self) -> torch.nn.Module:
        layers = (torch.nn.Linear(*sizes) for sizes in ((64, 1024), (1024, 1024), (1024, 64)))
        return torch.nn.Sequential(*(module for layer in layers for module in (layer, torch.nn.Tanh())))

    def dataset(self, split: str) -> Any:
        return torch.randn(4096, 64) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return (model(batch) - batch).square().mean()

    def phases(self, model: Any) -> list[launcher.Phase]:
        optimizer: Any = torch.optim.AdamW
        if self.zero:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        return [launcher.Phase("main", model, self.loss, optimizer=optimizer)]


def milliseconds_per_step(slots: int, steps: int, device: str, overrides: tuple[str, ...]) -> float:
    """The recipe is `Mlp`, unless the overrides name another."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = [] if any(each.startswith("recipe=") for each in overrides) else [f"recipe={__name__}:Mlp"]
        job = (*recipe, f"max_length.steps={steps + 1}", *overrides)
        quiet_train(*job, slots=slots, device=device, run_dir=folder)
        # The first record is the first step, which is not typical.
        records = read_records(Path(folder, "timing.jsonl"))[1:]
    return 1000 * sum(record["seconds"] for record in records) / sum(record["steps"] for record in records)


def own_parts(flags: argparse.Namespace) -> None:
    """ms per step with the flat reducer beside DDP, and with the optimizer's slices beside torch's ZeRO"""

    def rows() -> Iterator[list[object]]:
        for slots in (slots for slots in flags.slots or [2, 8] if slots > 1):
            rounds = [
                [milliseconds_per_step(slots, flags.batches, flags.device, case) for case in CASES.values()]
                for _ in range(flags.repeats)
            ]
            yield [slots, *map(spread, zip(*rounds, strict=True))]

    print_table(["slots", *CASES], rows())
