"""Hits runs with faults at random moments, and checks that each ends with the bits of an uninterrupted run."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from launcher.reporting.records import read_records
from launcher.simulated.build import unsuitable_torch
from scripts.faults.launches import BrokenPromise, Launch
from scripts.faults.options import Options, draw_options

FAULTS = {
    "kill a worker": signal.SIGKILL,
    "SIGTERM to a worker": signal.SIGTERM,
    "freeze a worker": signal.SIGSTOP,
    "kill the launcher": signal.SIGKILL,
    "SIGTERM to the launcher": signal.SIGTERM,
}
MOMENTS = ("while starting", "in a step", "in a step", "while saving", "while saving")
STOPPED = 128 + signal.SIGTERM


def wait_for_moment(launch: Launch, moment: str, earlier_starts: int, dice: random.Random) -> None:
    if moment == "while starting":
        launch.wait_until(launch.workers)
        return
    launch.wait_until(lambda: launch.starts() > earlier_starts)
    time.sleep(dice.uniform(0, 0.4))
    if moment == "while saving":
        launch.wait_until(lambda: any(launch.folder.glob("checkpoints/.partial-*")), pause=0.001)


def hit_repeatedly(options: Options, faults: int, folder: Path, dice: random.Random) -> Counter[str]:
    """Leaves a stopped run in `folder`. Returns how often each fault hit it at each moment."""

    def start(slots: int) -> Launch:
        return Launch(folder, *options.overrides(slots), "max_length.steps=100000000")

    launch, done, earlier_starts = start(options.first_slots), Counter[str](), 0
    try:
        while done.total() < faults:
            (fault, number), moment = dice.choice(list(FAULTS.items())), dice.choice(MOMENTS)
            wait_for_moment(launch, moment, earlier_starts, dice)
            victims = launch.workers() if "worker" in fault else [launch.process]
            try:
                dice.choice(victims).send_signal(number)
            except (IndexError, psutil.NoSuchProcess):
                continue  # On a busy machine, the short timeout may have restarted the workers just now.
            done[f"{fault} {moment}"] += 1
            if "launcher" in fault or number == signal.SIGTERM:
                launch.finish(-signal.SIGKILL if number == signal.SIGKILL else STOPPED)
                launch = start(options.slots_to_resume_on(dice))
            elif psutil.wait_procs(victims, 60)[1]:
                raise launch.failure(f"did not replace its workers after this fault: {fault} {moment}")
            earlier_starts = launch.starts()
        wait_for_moment(launch, "in a step", earlier_starts, dice)
        launch.process.terminate()
        launch.finish(STOPPED)
    finally:
        launch.kill()
    return done


def check_run(options: Options, faults: int, folder: Path, dice: random.Random) -> Counter[str]:
    hit, uninterrupted = folder / "hit", folder / "uninterrupted"
    done = hit_repeatedly(options, faults, hit, dice)
    steps = json.loads((hit / "summary.json").read_text())["steps"] + 5
    for run, slots in ((hit, options.slots_to_resume_on(dice)), (uninterrupted, options.first_slots)):
        Launch(run, *options.overrides(slots), f"max_length.steps={steps}").finish(0)

    def metrics(run: Path) -> object:
        if not options.changes_slots:
            return (run / "metrics.jsonl").read_bytes()
        # The record of an overflow names ranks, and so follows the slot count.
        records = [json.dumps(record) for record in read_records(run / "metrics.jsonl")]
        return [json.loads(record, object_hook=lambda fields: fields | {"overflow": None}) for record in records]

    if (hit / "model.safetensors").read_bytes() != (uninterrupted / "model.safetensors").read_bytes():
        raise BrokenPromise("The weights are not those of the uninterrupted run.")
    if metrics(hit) != metrics(uninterrupted):
        raise BrokenPromise("The metrics are not those of the uninterrupted run.")
    print(f"Same bits after {faults} faults in {steps} steps: {' '.join(options.drawn)}", flush=True)
    return done


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="in all")
    parser.add_argument("--per-run", type=int, default=10, help="faults per run; each run draws its own options")
    parser.add_argument("--launches", type=int, default=20, help="launches without a fault, which must all exit 0")
    parser.add_argument("--jobs", type=int, default=2, help="runs at the same time")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    shared_memory, scratch = set(os.listdir("/dev/shm")), Path(tempfile.mkdtemp(prefix="faults-"))
    if unsuitable := unsuitable_torch():
        print(f"No run uses simulated GPUs. {unsuitable.problems[0].why}")
    dice = random.Random(flags.seed)
    counts = [min(flags.per_run, flags.faults - before) for before in range(0, flags.faults, flags.per_run)]
    runs = [draw_options(dice, not unsuitable) for _ in counts]
    clean = [draw_options(dice, not unsuitable) for _ in range(flags.launches)]

    def with_faults(number: int) -> Counter[str] | None:
        try:
            return check_run(
                runs[number], counts[number], scratch / str(number), random.Random(f"{flags.seed}/{number}")
            )
        except BrokenPromise as error:
            print(f"FAILED in {scratch / str(number)}: {' '.join(runs[number].drawn)}\n{error}", flush=True)
            return None

    def without_faults(number: int) -> None:
        Launch(scratch / f"clean-{number}", *clean[number].overrides(2), "max_length.steps=20").finish(0)

    with ThreadPoolExecutor(flags.jobs) as pool:
        results = list(pool.map(with_faults, range(len(runs))))
        list(pool.map(without_faults, range(len(clean))))
    done = sum(filter(None, results), Counter[str]())
    for what, times in sorted(done.items()):
        print(f"{times:4} x {what}")
    print(
        f"{done.total()} of {flags.faults} faults left the same bits. {len(clean)} launches without a fault exited 0."
    )
    if left := set(os.listdir("/dev/shm")) - shared_memory:
        print(f"Shared memory was left: {sorted(left)}")
    if left or None in results:
        return 1
    shutil.rmtree(scratch)
    print("No process or shared memory was left.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
