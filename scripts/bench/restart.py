"""The time from killing a worker to the next new step."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.reporting.records import read_records
from scripts.bench.measure import kill_tree, print_table, process_tree, spread, start, under_torchrun

_SLOTS, _STEPS_BETWEEN_KILLS, _LIMIT_SECONDS = 2, 10, 120


def restart(flags: argparse.Namespace) -> None:
    """Seconds from a SIGKILL to the next new step on MNIST, against torchrun with a checkpoint in every step."""
    kills = 2 * flags.repeats
    ours = [sys.executable, "-m", "launcher", "recipe=mnist", f"slots={_SLOTS}", "device=cpu", "amp=none"]
    ours += [f"max_restarts={kills}", "max_length.batches=1000000", "validate.every=null", "run_dir=run"]
    theirs = under_torchrun(
        [f"--max-restarts={kills}", str(Path(__file__).with_name("peer_restart.py"))], _SLOTS, "cpu"
    )
    seconds = {
        "launcher, default checkpoints": _seconds_after_kills(ours, "run/metrics.jsonl", kills),
        "torchrun, a checkpoint in every step": _seconds_after_kills(theirs, "metrics.jsonl", kills),
    }
    print_table(["Tool", "Seconds to the next new step"], [(name, spread(each, 2)) for name, each in seconds.items()])
    first, second = map(statistics.median, seconds.values())
    print(f"\nThe launcher takes {first / second:.2f} of torchrun's time. The target is at most 0.33.")


def _seconds_after_kills(words: list[str], records: str, kills: int) -> list[float]:
    """Kills the ranks in turn, each at a random moment. A step is new if no worker had recorded it before the kill."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        process, path, seconds = start(words, folder, 1, output), Path(folder, records), []

        def last_step() -> int:
            return max((record["step"] for record in read_records(path)), default=0)

        def wait_for(step: int) -> None:
            deadline = time.monotonic() + _LIMIT_SECONDS
            while last_step() < step:
                if process.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    sys.exit(f"{' '.join(words)} did not get to step {step}:\n{output.read()[-3000:]}")
                time.sleep(0.01)

        try:
            for kill in range(kills):
                wait_for(last_step() + _STEPS_BETWEEN_KILLS)
                workers = _workers(process)
                time.sleep(random.Random(kill).uniform(0, 0.1))
                workers[kill % _SLOTS].kill()
                killed, done = time.monotonic(), 0
                while any(map(psutil.Process.is_running, workers.values())):  # The other may finish its step.
                    done = max(done, last_step())
                    time.sleep(0.01)
                wait_for(max(done, last_step()) + 1)
                seconds.append(time.monotonic() - killed)
        finally:
            kill_tree(process)
    return seconds


def _workers(root: psutil.Process) -> dict[int, psutil.Process]:
    """By rank. A forked worker shows it in its name, and one of torchrun in its environment."""
    found = {}
    for process in process_tree(root):
        with suppress(psutil.Error, KeyError):
            name = process.name()
            found[int(name.removeprefix("rank-") if name.startswith("rank-") else process.environ()["RANK"])] = process
    return found
