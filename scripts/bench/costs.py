"""What the launcher's other promises cost."""

import argparse
import contextlib
import io
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import launcher
from launcher.build.settings import resolve_settings
from launcher.checkpoint.manager import Checkpoints
from launcher.config.schema import Config
from launcher.data.loader import internal_of
from launcher.distributed.team import context_of
from launcher.engine.engine import Engine, PhaseSpec
from launcher.engine.saving import checkpoint_state
from launcher.precision.levels import Precision
from launcher.recipes.gpt import Gpt
from launcher.recipes.mnist import Mnist
from launcher.reporting.page import write_report
from launcher.reporting.records import read_records
from scripts.bench.measure import command, measure, print_table, spread


def quiet_train(*arguments: Any, **settings: Any) -> launcher.Result:
    with contextlib.redirect_stdout(io.StringIO()):
        return launcher.train(*arguments, report=False, **settings)


def sweep(flags: argparse.Namespace) -> None:
    """8 short 2-slot jobs as a shell loop over torchrun, as a sweep, and as a sweep that also validates each"""
    theirs = command("ddp", "mnist", 2, "fp32", 5)
    validating = [*command("launcher", "mnist", 2, "fp32", 5), "-m", "seed=range(0,8)"]
    same = [word.replace(":ProbedMnist", ":UnvalidatedMnist") for word in validating]
    rounds = [
        (sum(measure(theirs).whole for _ in range(8)), measure(same).whole, measure(validating).whole)
        for _ in range(flags.repeats)
    ]
    header = ["loop over torchrun, s", "sweep, s", "sweep with validation, s"]
    print_table(header, [[spread(column) for column in zip(*rounds, strict=True)]])


def start(flags: argparse.Namespace) -> None:
    """the whole command for one batch, by slots, and beside torchrun at 8"""
    cases = [("launcher", slots) for slots in (1, 2, 4, 8, 16, 32)] + [("ddp", 8)]
    rounds = [
        [measure(command(tool, "mnist", slots, "fp32", 1)).whole for tool, slots in cases] for _ in range(flags.repeats)
    ]
    columns = zip(cases, zip(*rounds, strict=True), strict=True)
    print_table(["tool", "slots", "one batch, s"], ([*case, spread(times)] for case, times in columns))


class Wide(launcher.Recipe):
    """Cheap steps, so that whatever grows with the data or the steps would show."""

    def __init__(self, examples: int = 100_000) -> None:
        self.examples = examples

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Linear(8, 8)

    def dataset(self, split: str) -> Any:
        return torch.randn(self.examples, 8) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch).square().mean()


def growth(flags: argparse.Namespace) -> None:
    """memory and time per step with ten times the steps or the data"""

    def row(steps: int, examples: int) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            words = [f"recipe={__name__}:Wide", f"recipe.examples={examples}", f"max_length.steps={steps}", "slots=2"]
            memory = measure(
                [sys.executable, "-m", "launcher", *words, "checkpoint.every=500", f"run_dir={folder}"]
            ).memory
            lines = read_records(Path(folder, "timing.jsonl"))[1:]
        seconds = sum(line["seconds"] for line in lines) / sum(line["steps"] for line in lines)
        return [f"{steps:,}", f"{examples:,}", f"{1000 * seconds:.3f}", f"{1024 * max(memory):.0f}"]

    cases = ((2_000, 100_000), (20_000, 100_000), (20_000, 1_000_000))
    print_table(["steps", "examples", "ms per step", "peak MiB"], (row(*case) for case in cases))


def checkpoint(flags: argparse.Namespace) -> None:
    """how long a save stalls training, for 100 million parameters with AdamW, beside torch.save"""
    model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(25)))
    optimizer = torch.optim.AdamW(model.parameters())
    stalls, plain = [], []
    with launcher.join("cpu") as team, tempfile.TemporaryDirectory() as folder:
        context = context_of(team)
        engine = Engine(model, [PhaseSpec("main", optimizer)], resolve_settings(Config(), context), context)
        loader = launcher.Loader(torch.randn(512, 2000), team, global_batch_size=512, steps=flags.repeats + 2)
        checkpoints = Checkpoints(Path(folder), context, keep=1)
        for step in loader:
            engine.train_phase("main", internal_of(step), lambda model, batch: model(batch).square().mean())
            if step.number == 1:
                # The loop does this after its first step, and trains on meanwhile.
                checkpoints.reserve(checkpoint_state(engine, {}))
                continue
            started = time.perf_counter()
            checkpoints.save(
                step.number, partial(checkpoint_state, engine, {"loader": loader.state_dict()}, step.number)
            )
            stalls.append(time.perf_counter() - started)
            checkpoints.wait()
            started = time.perf_counter()
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "plain.pt"))
            plain.append(time.perf_counter() - started)
            Path(folder, "plain.pt").unlink()
    print_table(
        ["first save, s", "later saves, s", "torch.save, s"],
        [[f"{stalls[0]:.2f}", spread(stalls[1:], 2), spread(plain, 2)]],
    )


def lists(flags: argparse.Namespace) -> None:
    """O1 on the op lists beside stock autocast, in bf16: one forward and backward pass"""
    torch.set_num_threads(1)

    def row(recipe: launcher.Recipe, size: int) -> list[object]:
        model, data = recipe.build_model(), recipe.dataset("train")
        batch = recipe.collate([data[index] for index in range(size)])  # type: ignore[index]
        times: dict[bool, list[float]] = {False: [], True: []}
        for ours in (False, True) * 5 * flags.repeats:
            precision = Precision(launcher.AMPConfig.bf16() if ours else launcher.AMPConfig(), torch.device("cpu"))
            precision.apply(model)
            for _ in range(8):
                started = time.perf_counter()
                with precision.forward() if ours else torch.autocast("cpu", torch.bfloat16):
                    result = recipe.loss(model, batch)
                (result[0] if isinstance(result, tuple) else result).backward()
                times[ours].append(1000 * (time.perf_counter() - started))
            precision.close()
        stock, listed = map(statistics.median, times.values())
        return [type(recipe).__name__, f"{stock:.2f}", f"{listed:.2f}", f"{listed / stock:.3f}"]

    print_table(
        ["recipe", "stock autocast, ms", "op lists, ms", "ratio"], (row(*case) for case in ((Mnist(), 64), (Gpt(), 32)))
    )


def reproducible(flags: argparse.Namespace) -> None:
    """the cost of reproducible=true for MNIST with micro-batches of 8"""

    def rows() -> Iterator[list[object]]:
        for slots in flags.slots or [1, 2, 8]:
            words = [*command("launcher", "mnist", slots, "fp32", 40), "micro_batch_size=8"]
            pairs = [
                [measure([*words, f"reproducible={on}"]).step or 0 for on in (False, True)]
                for _ in range(flags.repeats)
            ]
            yield [
                slots,
                *(spread(1000 * step * -(-8 // slots) for step in steps) for steps in zip(*pairs, strict=True)),
            ]

    print_table(["slots", "ms per step", "with reproducible=true"], rows())


def report(flags: argparse.Namespace) -> None:
    """the report of a run of 200 steps, and of a million"""

    def row(steps: int) -> list[object]:
        with tempfile.TemporaryDirectory() as name, Path(name, "metrics.jsonl").open("w") as file:
            dice, out = random.Random(0), Path(name, "report.html")
            for step in range(1, steps + 1):
                values = {"loss": dice.random() / step**0.2, "count": 64, "lr": 1 / step, "grad_norm": dice.random()}
                scale = {"loss_scale": 2.0 ** (10 + step // 2000 % 4), "skipped": step % 2000 == 0}
                print(
                    json.dumps({"kind": "train", "step": step, "batches": step, "epoch": 0, **values, **scale}),
                    file=file,
                )
            file.flush()
            started = time.perf_counter()
            write_report([Path(name)], out)
            return [f"{steps:,}", f"{time.perf_counter() - started:.2f}", f"{out.stat().st_size / 1e6:.2f}"]

    print_table(["steps", "seconds", "MB"], map(row, (200, 1_000_000)))
