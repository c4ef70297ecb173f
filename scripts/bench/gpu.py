"""Five jobs on one GPU: the time of a steady step in each tool, and the ratios that the project aims for."""

import argparse
import itertools
import os
import statistics
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch

from launcher.launch.cores import usable_cores
from scripts.bench.gpu_jobs import GPU_JOBS
from scripts.bench.measure import describe_replays, on_device, print_table, spread
from scripts.bench.turns import Command, Outcome, run_in_turns

# Each peer's script, and the packages that it needs.
_PEERS = {
    "plain": ("ddp", ()),
    "accelerate": ("accelerate", ("accelerate",)),
    "lightning": ("lightning", ("lightning",)),
    "trainer": ("trainer", ("transformers", "accelerate")),
    "reduce-overhead": ("ddp", ()),
}
_OURS = {"launcher": [], "graphs": ["cuda_graphs=true"], "graphs-compile": ["cuda_graphs=true", "compile=true"]}
_EAGER_PEERS = ("plain", "accelerate", "lightning", "trainer")
COLUMNS = (*_EAGER_PEERS, "launcher", "graphs", "reduce-overhead", "graphs-compile")

# How many times as fast as the fastest of some peers a column should be.
_TARGETS = [
    ("launcher", ("plain",), dict.fromkeys(GPU_JOBS, 1 / 1.05)),
    ("graphs", _EAGER_PEERS, {"mnist": 3, "bert": 2.7, "lora": 6, "resnet": 1.25, "gpt2": 1}),
    ("graphs-compile", ("reduce-overhead",), dict.fromkeys(GPU_JOBS, 1) | {"bert": 1.5, "lora": 1.5}),
]
# Dropout draws other numbers in each tool. A last loss may differ from the job's median by this share of its fall.
_LOSS_TOLERANCE = 0.25
_USABLE_MEMORY = 0.85
_FAILED, _NOT_REACHED = "failed", "out of time"

Cells = Mapping[str, Mapping[str, Outcome | str]]  # by job and column


def gpu(flags: argparse.Namespace) -> None:
    """ms per step of five jobs on one GPU, beside the peers; tiny ones on a simulated GPU unless --device cuda"""
    device = "cuda" if flags.device == "cuda" else "simulated"
    # With several GPUs, Transformers' Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0"
    cells: dict[str, dict[str, Outcome | str]] = {job: {} for job in flags.jobs}
    commands = []
    for job, column in itertools.product(flags.jobs, flags.columns):
        needed = [*GPU_JOBS[job].packages, *(_PEERS[column][1] if column in _PEERS else ())]
        missing = next((name for name in needed if not find_spec(name)), None)
        cells[job][column] = f"{missing} is not installed" if missing else _NOT_REACHED
        commands += [] if missing else [command(job, column, device, flags.repeats)]
    commands.sort(key=lambda each: each.name[0] != "lora")  # It takes longest to compile.
    turns = run_in_turns(commands, usable_cores(), _usable_gib(device))
    try:
        with closing(turns):
            for each, outcome in turns:
                job, column = each.name
                if outcome != cells[job][column]:
                    text = f"failed. {outcome}" if isinstance(outcome, str) else _describe(outcome)
                    print(f"{job}, {column}: {text}", flush=True)
                cells[job][column] = _FAILED if isinstance(outcome, str) else outcome
    except KeyboardInterrupt:
        sys.exit("\nThe benchmark was interrupted. Its tables have what was measured until then.")
    finally:
        print_tables(cells)
    if wrong := list(problems(cells)):
        sys.exit(f"\n{'; '.join(wrong)}")


def command(job: str, column: str, device: str, repeats: int) -> Command:
    tiny = device == "simulated"
    recipe = GPU_JOBS[job](tiny, repeats)
    if column in _PEERS:
        words = [str(Path(__file__).with_name(f"peer_{_PEERS[column][0]}.py")), "gpu", job, "tiny" if tiny else "full"]
        words = on_device(device, [*words, str(repeats), *([column] if column == "reduce-overhead" else [])])
    else:
        words = ["-m", "launcher", f"recipe={recipe.__module__}:{type(recipe).__name__}", f"recipe.tiny={tiny}"]
        words += [f"recipe.repeats={repeats}", "slots=1", f"device={device}", f"amp.dtype={recipe.dtype}", "tf32=false"]
        words += ["optimizer=adamw", f"optimizer.lr={recipe.lr}", "clip_norm=1", f"loader.workers={recipe.workers}"]
        words += [f"global_batch_size={recipe.batch_size}", "shuffle=false", "max_length.epochs=1", "run_dir=run"]
        words += _OURS[column]
    return Command((job, column), [sys.executable, *words], recipe.gib)


def _usable_gib(device: str) -> float:
    if device == "simulated":
        return float("inf")
    properties = torch.cuda.get_device_properties(0)
    print(f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB", flush=True)
    return _USABLE_MEMORY * properties.total_memory / 2**30


def _describe(outcome: Outcome) -> str:
    if outcome.summary:
        return f"{outcome.summary['skipped']} steps skipped, {describe_replays(outcome.summary)}"
    return f"{spread(outcome.milliseconds, 2)} ms, loss {_losses(outcome)}"


def _losses(outcome: Outcome) -> str:
    return f"{outcome.first_loss:.3f} → {outcome.last_loss:.3f}"


def _measured(row: Mapping[str, Outcome | str]) -> dict[str, Outcome]:
    return {column: cell for column, cell in row.items() if isinstance(cell, Outcome)}


def print_tables(cells: Cells) -> None:
    columns = list(next(iter(cells.values())))
    for title, show in ("ms per step", lambda cell: spread(cell.milliseconds, 2)), ("first → last loss", _losses):
        rows = (
            [job, *(cell if isinstance(cell, str) else show(cell) for cell in row.values())]
            for job, row in cells.items()
        )
        print_table([title, *columns], rows)
    print_table(["job", "column", "beside", "times as fast", "target", "", "passes"], _ratios(cells))


def _ratios(cells: Cells) -> Iterator[list[object]]:
    for (column, peers, targets), (job, row) in itertools.product(_TARGETS, cells.items()):
        measured = _measured(row)
        if column not in measured:
            continue
        times = {name: statistics.median(cell.milliseconds) for name, cell in measured.items()}
        known = [peer for peer in peers if peer in times]
        passes = describe_replays(measured[column].summary) if _OURS[column] else ""
        if not known:
            yield [job, column, "no peer", "", f"{targets[job]:.2f}", "", passes]
            continue
        best = min(known, key=times.__getitem__)
        ratio = times[best] / times[column]
        beside = best if len(known) == len(peers) else f"{best}, of only {len(known)} of the {len(peers)} peers"
        verdict = "met" if ratio >= targets[job] else "MISSED"
        yield [job, column, beside, f"{ratio:.2f}", f"{targets[job]:.2f}", verdict, passes]


def problems(cells: Cells) -> Iterator[str]:
    """What makes a time wrong or missing. A missed target is a result, and no problem of the measurement."""
    for job, row in cells.items():
        yield from (f"{job}, {column} failed" for column, cell in row.items() if cell == _FAILED)
        measured = _measured(row)
        for column, cell in measured.items():
            usual = statistics.median(each.last_loss for each in measured.values())
            if not abs(cell.last_loss - usual) < _LOSS_TOLERANCE * (cell.first_loss - usual):
                yield f"{job}, {column} does not train as the others do"
            graphs = (cell.summary or {}).get("cuda_graphs") or {"replayed": 0, "eager": 0}
            if _OURS.get(column) and graphs["replayed"] <= graphs["eager"]:
                yield f"{job}, {column} ran eagerly"
