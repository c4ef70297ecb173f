"""The whole `status` command, on many runs with long records."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launcher
from scripts.bench.measure import print_table, spread

_RUNS, _STEPS = 1000, 100_000


def status(flags: argparse.Namespace) -> None:
    """`status` of 1,000 runs of 100,000 steps each, finished or killed"""
    with tempfile.TemporaryDirectory() as name:
        run = launcher.train(
            run_dir=f"{name}/run", slots=1, device="cpu", report=False, max_length={"steps": 2}
        ).run_dir
        step, *_, validation = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        timing = json.loads((run / "timing.jsonl").read_text().splitlines()[-1])
        with (run / "metrics.jsonl").open("a") as metrics, (run / "timing.jsonl").open("a") as timings:
            for number in range(3, _STEPS + 1):
                for record in (step, validation) if number % 100 == 0 else (step,):
                    print(json.dumps(record | {"step": number}), file=metrics)
                if number % 10 == 0:
                    print(json.dumps(timing | {"step": number}), file=timings)
        rows = [
            [state, spread(_seconds(_copies(run, Path(name, state), lacks), flags.repeats), 2)]
            for state, lacks in (("finished", ""), ("killed", "summary.json"))
        ]
    print_table(["runs", "seconds"], rows)


def _copies(run: Path, root: Path, lacks: str) -> Path:
    for number in range(_RUNS):
        (root / str(number)).mkdir(parents=True)
        for file in run.iterdir():
            if file.is_file() and file.name != lacks:
                os.link(file, root / str(number) / file.name)
    return root


def _seconds(root: Path, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        lines = subprocess.check_output([sys.executable, "-m", "launcher", "status", root]).splitlines()
        times.append(time.perf_counter() - started)
        assert len(lines) == _RUNS + 1
    return times
