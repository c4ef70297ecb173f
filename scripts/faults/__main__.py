"""Hits runs with faults at random moments, and checks that each ends with the bits of an uninterrupted run.

It also counts the steps that each fault has cost.
"""

import argparse
import compileall
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import launcher
from launcher.launch.cores import usable_cores
from launcher.launch.forkserver.client import ForkServers
from launcher.reporting.records import read_records
from launcher.simulated.build import unsuitable_torch
from scripts.faults.costs import Hit, report, step_reached
from scripts.faults.launches import BrokenPromise, Launch
from scripts.faults.options import Options, draw_options

FAULTS = {
    "kill a worker": signal.SIGKILL,
    "SIGTERM to a worker": signal.SIGTERM,
    "freeze a worker": signal.SIGSTOP,
    "raise in a worker": 0,
    "kill the launcher": signal.SIGKILL,
    "SIGTERM to the launcher": signal.SIGTERM,
}
MOMENTS = ("while starting", "in a step", "in a step", "while saving", "while saving")
STOPPED = 128 + signal.SIGTERM


def wait_for_moment(launch: Launch, moment: str, earlier_starts: int, steps: int, dice: random.Random) -> None:
    if moment == "while starting":
        # With only some of them, the next fault could hit one of the others, which the restart is about to kill.
        launch.wait_until(lambda: len(launch.workers()) >= launch.slots)
        return
    launch.wait_until(lambda: len(launch.starts()) > earlier_starts)
    launch.wait_until((launch.folder / "metrics.jsonl").exists)
    # Count steps and not seconds, so that a run gets as far on a busy machine as on an idle one.
    records = launch.records() + steps
    launch.wait_until(lambda: launch.records() >= records)
    time.sleep(dice.uniform(0, 0.02))
    if moment == "while saving":
        launch.wait_until(lambda: any(launch.folder.glob("checkpoints/.partial-*")), pause=0.001)


def inject(launch: Launch, fault: str, options: Options, dice: random.Random) -> list[psutil.Process] | None:
    """Returns the workers that it ends. None if the short timeout has just restarted them, as on a busy machine."""
    workers = launch.workers()
    try:
        if FAULTS[fault]:
            (dice.choice(workers) if "worker" in fault else launch).send_signal(FAULTS[fault])
        else:
            launch.folder.with_name(f"raise-{dice.choice(workers).pid}-{options.place_to_raise(dice)}").touch()
    except (IndexError, psutil.NoSuchProcess):
        return None
    return workers


def hit_repeatedly(
    options: Options, faults: int, folder: Path, dice: random.Random, servers: ForkServers | None
) -> list[Hit]:
    """Leaves a stopped run in `folder`."""

    def start(slots: int) -> Launch:
        return Launch(folder, options.overrides(slots, 100_000_000), servers)

    launch, done, earlier_starts = start(options.first_slots), list[tuple[Hit, int]](), 0
    try:
        while len(done) < faults:
            (fault, number), moment = dice.choice(list(FAULTS.items())), dice.choice(MOMENTS)
            moment = moment if number else "in a step"
            wait_for_moment(launch, moment, earlier_starts, options.steps_to_a_fault(dice), dice)
            is_training, printed = moment != "while starting", len(launch.output())
            # Each start replaces the file, so this one keeps all that the workers have done.
            with (folder / "metrics.jsonl" if is_training else Path(os.devnull)).open("rb") as metrics:
                starts = len(launch.starts())
                if (workers := inject(launch, fault, options, dice)) is None:
                    continue
                if "launcher" in fault or number == signal.SIGTERM:
                    launch.finish(-signal.SIGKILL if number == signal.SIGKILL else STOPPED)
                    earlier_starts, why = len(launch.starts()), None
                    launch = start(options.slots_to_resume_on(dice))
                elif psutil.wait_procs(workers, 60)[1]:
                    raise launch.failure(f"did not replace its workers after this fault: {fault} {moment}")
                else:
                    earlier_starts = starts if is_training else len(launch.starts())
                    why = re.search(r"is not saved, because (.*?)\. The run", launch.output()[printed:])
                reached = step_reached(metrics) + (number != signal.SIGTERM) if is_training else None
            counts = is_training and "worker" in fault and number != signal.SIGTERM and not options.is_sharded
            done.append((Hit(fault, moment, reached, counts, why[1] if why else ""), earlier_starts))
        wait_for_moment(launch, "in a step", earlier_starts, options.steps_to_a_fault(dice), dice)
        launch.send_signal(signal.SIGTERM)
        launch.finish(STOPPED)
    finally:
        launch.kill()
    resumed_from = launch.starts()
    return [hit.after_resume(resumed_from[start]) for hit, start in done]


def check_run(
    options: Options, faults: int, folder: Path, dice: random.Random, servers: ForkServers | None
) -> list[Hit]:
    """The uninterrupted run always comes from a new interpreter, so that forking can hide no difference."""
    hit, uninterrupted = folder / "hit", folder / "uninterrupted"
    done = hit_repeatedly(options, faults, hit, dice, servers)
    steps = json.loads((hit / "summary.json").read_text())["steps"] + 10
    Launch(hit, options.overrides(options.slots_to_resume_on(dice), steps), servers).finish(0)
    Launch(uninterrupted, options.overrides(options.first_slots, steps)).finish(0)
    for run in (hit, uninterrupted) if "cuda_graphs=true" in options.drawn else ():
        graphs = json.loads((run / "summary.json").read_text())["cuda_graphs"]
        if graphs["reason"] or not graphs["replayed"]:
            raise BrokenPromise(f"The run {run.name} should have replayed CUDA graphs: {graphs}")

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
    parser.add_argument("--per-run", type=int, default=20, help="faults per run; each run draws its own options")
    parser.add_argument("--launches", type=int, default=20, help="launches without a fault, which must all exit 0")
    # A run often waits, as for the timeout of a frozen worker.
    parser.add_argument("--jobs", type=int, default=2 * usable_cores(), help="runs at the same time")
    parser.add_argument("--cold", action="store_true", help="start each launch in a new interpreter, which is slow")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    shared_memory, scratch = set(os.listdir("/dev/shm")), Path(tempfile.mkdtemp(prefix="faults-"))
    if unsuitable := unsuitable_torch():
        print(f"No run uses simulated GPUs. {unsuitable.problems[0].why}")
    # Without bytecode, as under PYTHONDONTWRITEBYTECODE, each launch would compile the modules that it imports.
    compileall.compile_dir(Path(launcher.__file__).parent, quiet=1)
    dice, servers = random.Random(flags.seed), ForkServers({})
    counts = [min(flags.per_run, flags.faults - before) for before in range(0, flags.faults, flags.per_run)]
    runs = draw_options(len(counts), dice, not unsuitable)
    clean = draw_options(flags.launches, dice, not unsuitable)

    def with_faults(number: int) -> list[Hit] | None:
        folder, own_dice = scratch / str(number), random.Random(f"{flags.seed}/{number}")
        try:
            return check_run(runs[number], counts[number], folder, own_dice, None if flags.cold else servers)
        except BrokenPromise as error:
            print(f"FAILED in {folder}: {' '.join(runs[number].drawn)}\n{error}", flush=True)
            return None

    def without_faults(number: int) -> None:
        Launch(scratch / f"clean-{number}" / "run", clean[number].overrides(2, 20)).finish(0)

    with servers, ThreadPoolExecutor(flags.jobs) as pool:
        results = list(pool.map(with_faults, range(len(runs))))
        list(pool.map(without_faults, range(len(clean))))
    done = [hit for hits in results for hit in hits or ()]
    are_cheap = report(done)
    print(f"{len(done)} of {flags.faults} faults left the same bits. {len(clean)} launches without a fault exited 0.")
    if left := set(os.listdir("/dev/shm")) - shared_memory:
        print(f"Shared memory was left: {sorted(left)}")
    if left or None in results or not are_cheap:
        return 1
    shutil.rmtree(scratch)
    print("No process or shared memory was left.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
