"""The same job on this launcher and on its peers, alternating and repeated."""

import argparse
import itertools
from collections.abc import Iterator

from launcher.launch.cores import threads_per_slot
from scripts.bench.measure import BATCH_SIZES, Measured, command, measure, print_table, spread


def peers(flags: argparse.Namespace) -> None:
    """times, memory, loss and real dtype beside torchrun + DDP, Accelerate and Lightning"""
    header = ["job", "slots", "asked", "tool", "ran", "whole, s", "first step, s", "examples/s", "peak GiB", "loss"]
    print_table(header, _rows(flags))


def _rows(flags: argparse.Namespace) -> Iterator[list[object]]:
    for recipe, slots, dtype in itertools.product(flags.recipes, flags.slots, flags.dtypes):
        runs: dict[str, list[Measured]] = {tool: [] for tool in flags.tools}
        for _, tool in itertools.product(range(flags.repeats), flags.tools):
            # Left alone, torchrun would give each worker one thread and Lightning all of them.
            threads = 1 if tool == "floor" else threads_per_slot(slots)
            runs[tool].append(measure(command(tool, recipe, slots, dtype, flags.batches, flags.device), threads))
        for tool, own in runs.items():
            speed = spread((run.step and BATCH_SIZES[recipe] / run.step for run in own), 0)
            cells = [spread(run.whole for run in own), spread(run.first_step for run in own), speed]
            cells += [spread((max(run.memory) for run in own), 2), spread((run.loss for run in own), 2)]
            yield [
                recipe,
                slots,
                dtype,
                tool,
                own[0].dtype or "",
                *(["", "", speed, "", ""] if tool == "floor" else cells),
            ]
