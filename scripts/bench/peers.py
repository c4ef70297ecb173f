"""The same job on this launcher and on its peers, alternating and repeated."""

import argparse
import itertools
from collections.abc import Iterator

from launcher.launch.cores import threads_per_slot
from scripts.bench.measure import ONLY_PASSES, RECIPES, Measured, batch_shape, command, measure, print_table, spread

# The jobs of the table in docs/project/benchmarks.md.
_JOBS = [("mnist", 8, "fp32"), ("mnist", 8, "fp16"), ("gpt", 1, "fp32"), ("gpt", 2, "fp32"), ("pretrained", 1, "fp32")]
_PRETRAINED_BATCHES_ON_CPU = 20


def peers(flags: argparse.Namespace) -> None:
    """times, memory, loss and real dtype beside torchrun + DDP, Accelerate, Lightning and Transformers' Trainer"""
    header = ["job", "slots", "asked", "tool", "ran", "whole, s", "first step, s", "examples or tokens/s", "peak GiB"]
    print_table([*header, "loss", *(["peak GPU GiB"] if flags.device != "cpu" else [])], _rows(flags))


def _rows(flags: argparse.Namespace) -> Iterator[list[object]]:
    jobs = _JOBS
    if flags.recipes or flags.slots or flags.dtypes or flags.device != "cpu":
        default_dtype = "fp32" if flags.device == "cpu" else "fp16"
        jobs = list(itertools.product(flags.recipes or RECIPES, flags.slots or [1], flags.dtypes or [default_dtype]))
    for recipe, slots, dtype in jobs:
        runs: dict[str, list[Measured]] = {tool: [] for tool in flags.tools}
        is_slow = recipe == "pretrained" and flags.device != "cuda"
        batches = min(flags.batches, _PRETRAINED_BATCHES_ON_CPU) if is_slow else flags.batches
        for _, tool in itertools.product(range(flags.repeats), flags.tools):
            # Left alone, torchrun would give each worker one thread and Lightning all of them.
            threads = 1 if tool == "floor" else threads_per_slot(slots)
            runs[tool].append(measure(command(tool, recipe, slots, dtype, batches, flags.device), threads))
        examples, tokens = batch_shape(recipe, slots, flags.device)
        for tool, own in runs.items():
            speed = spread((run.step and examples * tokens / run.step for run in own), 0)
            cells = [spread(run.whole for run in own), spread(run.first_step for run in own), speed]
            cells += [spread((max(run.memory) for run in own), 2), spread((run.loss for run in own), 2)]
            cells = ["", "", speed, "", ""] if tool in ONLY_PASSES else cells
            cells += [spread((run.gpu_memory for run in own), 2)] if flags.device != "cpu" else []
            yield [recipe, slots, dtype, tool, own[0].dtype or "", *cells]
