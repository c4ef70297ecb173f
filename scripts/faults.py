"""Hits one run with faults at random moments, and checks that it ends as the unbroken run does.

python -m scripts.faults --faults 100 --launches 200 --seed 0
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.runs.report.records import read_records

KINDS = ("kill a worker", "kill the launcher", "SIGTERM to the launcher", "SIGTERM to a worker", "freeze a worker")
JOB = (
    *("recipe.n_filters1=4", "recipe.n_filters2=4", "slots=3", "device=cpu", "amp.level=O1", "aggregation_frequency=2"),
    *("global_batch_size=16", "amp.growth_interval=20", "loader.workers=1", "ema.decay=0.9", "validate.every=200"),
    *("checkpoint.every=5", "report=false", "timeout=3", "max_restarts=1000"),
)
MARK = uuid.uuid4().hex


def launch(*overrides: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "launcher", *overrides]
    with tempfile.TemporaryFile() as output:
        return subprocess.Popen(
            command, env={**os.environ, "FAULTS_MARK": MARK}, text=True, stdout=output, stderr=output
        )


def finish(launcher: subprocess.Popen[str], *codes: int, patience: float = 1800) -> None:
    try:
        code = launcher.wait(patience)
    finally:
        launcher.kill()
    if code not in codes:
        sys.exit(f"{launcher.args!r} exited with {code}, not {codes}.")
    deadline = time.monotonic() + 10
    while left := ours():
        if time.monotonic() > deadline:
            sys.exit(f"Processes were left: {left}")
        time.sleep(0.05)


def ours() -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("FAULTS_MARK") == MARK and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def workers() -> list[psutil.Process]:
    """A loader process has its worker's name, and that worker for a parent."""
    found = []
    for process in ours():
        with suppress(psutil.Error):
            if process.name().startswith("rank-") and not psutil.Process(process.ppid()).name().startswith("rank-"):
                found.append(process)
    return found


def starts(folder: Path) -> int:
    return sum(event["kind"] == "start" for event in read_records(folder / "events.jsonl"))


def wait_for_moment(
    launcher: subprocess.Popen[str], folder: Path, before: int, moment: str, dice: random.Random
) -> None:
    def until(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if launcher.poll() is not None or time.monotonic() > deadline:
                launcher.kill()
                sys.exit(f"The run in {folder} ended or hung by itself, with status {launcher.poll()}.")
            time.sleep(0.001)

    if moment == "while starting":
        until(workers)
        return
    until(lambda: starts(folder) > before)
    time.sleep(dice.uniform(0, 0.6))
    if moment == "while saving":
        until(lambda: any(folder.glob("checkpoints/.partial-*")))


def hit_repeatedly(faults: int, folder: Path, dice: random.Random) -> None:
    endless = (*JOB, f"run_dir={folder}", "resume=auto", "max_length.steps=100000000")
    launcher, done, before = launch(*endless), Counter[str](), 0
    while done.total() < faults:
        kind, moment = (
            dice.choice(KINDS),
            dice.choice(["while starting", "in a step", "in a step", *["while saving"] * 2]),
        )
        wait_for_moment(launcher, folder, before, moment, dice)
        victims = workers() if "worker" in kind else [psutil.Process(launcher.pid)]
        number = signal.SIGKILL if "kill" in kind else signal.SIGTERM if "TERM" in kind else signal.SIGSTOP
        victim = dice.choice(victims)
        victim.send_signal(number)
        done[f"{kind} {moment}"] += 1
        if "launcher" in kind or number == signal.SIGTERM:
            finish(launcher, -signal.SIGKILL, 128 + signal.SIGTERM, patience=120)
            launcher = launch(*endless)
        elif psutil.wait_procs(victims, 60)[1]:
            launcher.kill()
            sys.exit(f"The workers were not replaced after this: {kind} {moment}.")
        before = starts(folder)
    wait_for_moment(launcher, folder, before, "in a step", dice)
    launcher.terminate()
    finish(launcher, 128 + signal.SIGTERM, patience=120)
    for what, times in sorted(done.items()):
        print(f"{times:4} x {what}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--launches", type=int, default=200, help="clean launches in a row, which must all exit 0")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    shared_memory = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as scratch:
        hit, unbroken = Path(scratch, "hit"), Path(scratch, "unbroken")
        if flags.faults:
            hit_repeatedly(flags.faults, hit, random.Random(flags.seed))
            steps = json.loads((hit / "summary.json").read_text())["steps"] + 5
            for folder in (hit, unbroken):
                finish(launch(*JOB, f"run_dir={folder}", "resume=auto", f"max_length.steps={steps}"), 0)
            for name in ("model.safetensors", "metrics.jsonl"):
                if (hit / name).read_bytes() != (unbroken / name).read_bytes():
                    sys.exit(f"After the faults, {name} is not the unbroken run's.")
            print(f"After {flags.faults} faults in {steps} steps, the weights and metrics are the unbroken run's.")
        for number in range(flags.launches):
            small = (*JOB[:5], "slots=2", "max_length.steps=2", "report=false", f"run_dir={scratch}/{number}")
            finish(launch(*small), 0, patience=120)
        print(f"{flags.launches} launches in a row exited 0.")
    if left := set(os.listdir("/dev/shm")) - shared_memory:
        sys.exit(f"Shared memory was left: {sorted(left)}")
    print("No process or shared memory was left.")


if __name__ == "__main__":
    main()
