"""Running one command and measuring it from outside, the same way for every tool."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from launcher.launch.cores import usable_cores

CHECKOUT = Path(__file__).parents[2]
JOBS = Path(__file__).with_name("jobs.py")
RECIPES = ("mnist", "gpt", "pretrained")
RATES = {"gpt": 0.005, "pretrained": 5e-5}
ONLY_PASSES = ("passes", "floor")  # on the job's own slots, and with one process per core
TOOLS = ("launcher", "ddp", "accelerate", "lightning", "trainer", *ONLY_PASSES, "launcher-tuned", "ddp-tuned")

_WARM_UP_STEPS = 10
LIMIT_SECONDS = 1800


@dataclass(frozen=True)
class Measured:
    whole: float
    memory: list[float]  # samples of the process tree's summed PSS, in GiB
    first_step: float | None = None
    step: float | None = None
    loss: float | None = None
    dtype: str | None = None
    gpu_memory: float | None = None  # the most that one rank had allocated, in GiB


def batch_shape(recipe: str, slots: int, device: str) -> tuple[int, int]:
    """The examples of a batch, and the tokens of an example. The pretrained model's batch is sized for the device."""
    if recipe == "pretrained":
        return (16 * slots, 512) if device == "cuda" else (2 * slots, 64)
    return (64, 1) if recipe == "mnist" else (32, 64)


def command(tool: str, recipe: str, slots: int, dtype: str, batches: int, device: str = "cpu") -> list[str]:
    tool, _, tuned = tool.partition("-")
    if tool == "launcher":
        words = [
            f"recipe={JOBS}:Probed{recipe.title()}",
            f"slots={slots}",
            f"device={device}",
            f"max_length.batches={batches}",
        ]
        examples, tokens = batch_shape(recipe, slots, device)
        words += [f"recipe.context={tokens}"] if recipe == "pretrained" else []
        words += [f"global_batch_size={examples}", "amp=none" if dtype == "fp32" else f"amp.dtype={dtype}"]
        words += ["optimizer=adadelta"] if recipe == "mnist" else [f"optimizer.lr={RATES[recipe]}", "clip_norm=1"]
        words += ["recipe.channels_last=true"] if tuned and recipe == "mnist" else []
        return [sys.executable, "-m", "launcher", *words]
    shape = batch_shape(recipe, slots, device)
    slots = min(usable_cores(), shape[0]) if (tool, device) == ("floor", "cpu") else slots
    script = [str(JOBS.with_name("floor.py" if tool in ONLY_PASSES else f"peer_{tool}.py"))]
    script += [recipe, dtype, "cuda" if device == "simulated" else device]
    script += map(str, [slots, batches, int(bool(tuned)), *shape])
    if tool == "lightning":
        return [sys.executable, *on_device(device, script)]
    return under_torchrun(script, slots, device)


def on_device(device: str, script: list[str]) -> list[str]:
    return ["-m", "launcher.simulated", *script] if device == "simulated" else script


def under_torchrun(script: list[str], slots: int, device: str) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={slots}"]
    return [*torchrun, *on_device(device, script)]


def start(words: Sequence[str], folder: str, threads: int | None, output: IO[str]) -> psutil.Popen:
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "BENCHMARK_FOLDER": folder, "PYTHONPATH": path}
    environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return psutil.Popen(list(words), cwd=folder, env=environment, stdout=output, stderr=output)


@contextmanager
def running(words: Sequence[str], folder: str, threads: int | None) -> Iterator[psutil.Popen]:
    """Starts a command in `folder`. Afterwards it is killed if it still runs, and a failure ends the benchmark."""
    with tempfile.TemporaryFile("w+") as output:
        process = start(words, folder, threads, output)
        try:
            yield process
        finally:
            kill_tree(process)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{output.read()[-3000:]}")


def measure(words: Sequence[str], threads: int | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        started, memory = time.time(), []
        with running(words, folder, threads) as process:
            pause = 0.5
            while not _ends_within(process, pause):
                if time.time() - started > LIMIT_SECONDS:
                    sys.exit(f"{' '.join(words)} took more than {LIMIT_SECONDS} s. Lower --batches.")
                before = time.perf_counter()
                memory.append(_tree_memory(process))
                # Reading it takes time from the processes under test, so a large tree is read less often.
                pause = min(max(0.5, 50 * (time.perf_counter() - before)), 5.0)
        whole = time.time() - started
        probes = [json.loads(path.read_text()) for path in Path(folder).glob("probe-*.json")]
    if not probes or len(probes[0]["times"]) <= _WARM_UP_STEPS + 1:
        return Measured(whole, memory)
    times = probes[0]["times"]
    step = statistics.mean(
        (p["times"][-1] - p["times"][_WARM_UP_STEPS]) / (len(p["times"]) - 1 - _WARM_UP_STEPS) for p in probes
    )
    loss, gpu_memory = statistics.mean(p["loss"] for p in probes), max(p["gpu_memory"] for p in probes)
    return Measured(whole, memory, times[1] - started, step, loss, probes[0]["dtype"], gpu_memory or None)


def _ends_within(process: psutil.Popen, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return process.poll() is not None


def process_tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def kill_tree(root: psutil.Popen) -> None:
    """Lightning's workers can outlive a SIGTERM, and would then disturb the next measurement."""
    if root.poll() is None:
        for process in reversed(process_tree(root)):
            with suppress(psutil.Error):
                process.kill()
        root.wait()


def _tree_memory(root: psutil.Process) -> float:
    total = 0
    for process in process_tree(root):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**30


def spread(values: Iterable[float | None], digits: int = 1) -> str:
    """The median, and half the range."""
    known = [value for value in values if value is not None]
    if not known:
        return ""
    half = f" ± {(max(known) - min(known)) / 2:,.{digits}f}" if len(known) > 1 else ""
    return f"{statistics.median(known):,.{digits}f}{half}"


def describe_replays(summary: dict[str, Any] | None) -> str:
    """How many of a run's passes were replays of CUDA graphs, and why the others were not."""
    if summary is None:
        return "the run has not ended"
    graphs = summary.get("cuda_graphs") or {"replayed": 0, "eager": "all", "reason": None}
    reason = ": " + " ".join(graphs["reason"].replace("|", "/").split()) if graphs["reason"] else ""
    return f"{graphs['replayed']} replayed, {graphs['eager']} eager{reason}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
