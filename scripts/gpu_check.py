"""The checks of `scripts/gpu`. Each has a time limit, and a failure does not stop the others."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from launcher.launch.cores import usable_cores
from scripts.bench.measure import describe_replays, process_tree

# These run side by side. The timed parts follow, each with the machine to itself.
_CHECKS = ("doctor", "main", "ranks", "tests")
_TIMED = {
    "benchmark": "gpu --columns plain accelerate lightning trainer launcher graphs",
    "compiled": "gpu --columns reduce-overhead graphs-compile",
    "recipes": "peers --recipes mnist gpt --tools launcher ddp floor --repeats 1",
}
_DEFAULT_PARTS = (*_CHECKS, "benchmark")
_ENDING_SECONDS = 10
_ACCURACY = 0.92
_SHARED_STEPS = 10


@dataclass(frozen=True)
class Outcome:
    """One row of the table."""

    name: str
    passed: bool
    seconds: float
    detail: str


class CheckFailed(Exception):
    """Its text goes into the table."""


def run_check(name: str, words: list[str], deadline: float, log: Path, judge: Callable[[], str]) -> Outcome:
    """Runs `python WORDS`. `judge` reads its results and returns the row's text, or raises."""
    started = time.time()
    print(f"{name}: running, with its output in {log}", flush=True)
    with log.open("w") as output:
        process = psutil.Popen([sys.executable, *words], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            code = process.wait(max(0.0, deadline - started))
        except psutil.TimeoutExpired:
            code = None
        finally:
            _end(process)
    lines = [line.strip("= ") for line in log.read_text(errors="replace").splitlines() if line.strip()]
    if code != 0:
        reason = "out of time" if code is None else f"exit status {int(code)}"
        return Outcome(name, False, time.time() - started, f"{reason}: {lines[-1][:300] if lines else 'no output'}")
    try:
        return Outcome(name, True, time.time() - started, judge())
    except (CheckFailed, OSError, LookupError, ValueError) as error:
        return Outcome(name, False, time.time() - started, str(error))


def _end(process: psutil.Popen) -> None:
    """An interrupt comes first, at which pytest and the benchmark print what they have so far."""
    tree = process_tree(process)
    if process.poll() is None:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGINT)
            process.wait(_ENDING_SECONDS)
    for each in (*process_tree(process), *tree):
        with suppress(psutil.Error):
            each.kill()


@dataclass(frozen=True)
class Checks:
    """The parts, for real or simulated GPUs. Their logs go to `reports`."""

    simulated: bool
    reports: Path
    runs: Path
    deadline: float

    def log(self, name: str) -> Path:
        return self.reports / f"{name}.txt"

    def _run(self, name: str, words: list[str], judge: Callable[[], str]) -> Outcome:
        return run_check(name, words, self.deadline, self.log(name), judge)

    def _train(self, name: str, overrides: str, judge: Callable[[], str]) -> Outcome:
        words = ["-m", "launcher", *overrides.split(), *["device=simulated"] * self.simulated]
        return self._run(name, [*words, f"run_dir={self.runs / name}"], judge)

    def _summary(self, name: str) -> dict[str, Any]:
        summary = json.loads((self.runs / name / "summary.json").read_text())
        if summary["device"] == "cpu":
            raise CheckFailed("it ran on the CPU")
        return summary

    def doctor(self) -> Outcome:
        def judge() -> str:
            rows = [line for line in self.log("doctor").read_text().splitlines() if line.startswith("cuda")]
            if not rows[0].startswith("cuda:0"):
                raise CheckFailed(rows[0].removeprefix("cuda").strip())
            return f"{len(rows)} x {rows[0].removeprefix('cuda:0').strip()}"

        return self._run("doctor", ["-m", "launcher", "doctor", *["--simulated"] * self.simulated], judge)

    def main(self) -> Outcome:
        def judge() -> str:
            summary = self._summary("main")
            accuracy = summary["validation"]["accuracy"]
            text = f"accuracy {accuracy:.3f} in {summary['dtype']} on {summary['device']}"
            if accuracy < _ACCURACY:
                raise CheckFailed(f"{text}, below {_ACCURACY}")
            return f"{text}; passes: {describe_replays(summary)}"

        return self._train("main", "slots=8 amp.level=O1", judge)

    def ranks(self) -> Outcome:
        """Two workers share a GPU over NCCL. With the micro-batches of `main`, that is the same run."""

        def losses(run: str) -> list[float]:
            records = map(json.loads, (self.runs / run / "metrics.jsonl").read_text().splitlines())
            return [record["loss"] for record in records if record["kind"] == "train"][:_SHARED_STEPS]

        def judge() -> str:
            if (workers := self._summary("ranks")["workers"]) != 2:
                raise CheckFailed(f"it had {workers} workers, not 2")
            error = max(abs(two / one - 1) for one, two in zip(losses("main"), losses("ranks"), strict=True))
            text = f"2 workers on one GPU: the losses of {_SHARED_STEPS} steps are within {error:.1e} of main's"
            if not error < 0.02:
                raise CheckFailed(f"{text}, which is too far")
            return text

        overrides = f"slots=2 slots_per_gpu=2 micro_batch_size=8 amp.level=O1 max_length.steps={_SHARED_STEPS}"
        return self._train("ranks", overrides, judge)

    def tests(self) -> Outcome:
        junit = self.reports / "tests.xml"

        def judge() -> str:
            suite = ElementTree.parse(junit).getroot()[0].attrib
            passed = int(suite["tests"]) - int(suite["skipped"])
            if not passed:
                raise CheckFailed("every test was skipped")
            return f"{passed} passed, {suite['skipped']} skipped"

        # The project's own options would put simulated GPUs in the place of missing real ones.
        words = ["-m", "pytest", "-o", "addopts=--import-mode=importlib", "-m", "gpus", "--share-gpus"]
        words += ["--simulate-gpus" if self.simulated else "--long", f"--numprocesses={min(6, usable_cores())}"]
        words += ["--dist=worksteal", "--continue-on-collection-errors", "-v", "-rsfE", f"--junitxml={junit}"]
        return self._run("tests", words, judge)

    def timed(self, name: str, more: list[str]) -> Outcome:
        words = ["-m", "scripts.bench", *_TIMED[name].split(), "--device"]
        words += ["simulated", "--batches", "15"] if self.simulated else ["cuda"]
        text = "the times are not a GPU's" if self.simulated else "the times are above"
        outcome = self._run(name, [*words, *more], lambda: text)
        print(self.log(name).read_text(errors="replace"), flush=True)
        return outcome


def run_parts(parts: list[str], checks: Checks, more: list[str]) -> list[Outcome]:
    """If a timed part follows, the other checks get half of the time."""
    timed = [part for part in parts if part in _TIMED]
    early = replace(checks, deadline=(time.time() + checks.deadline) / 2) if timed else checks
    with ThreadPoolExecutor(1) as background:
        tests = background.submit(early.tests) if "tests" in parts else None
        outcomes = [early.doctor()] if "doctor" in parts else []
        outcomes += [early.main()] if {"main", "ranks"} & {*parts} else []
        outcomes += [early.ranks()] if "ranks" in parts else []
        outcomes += [tests.result()] if tests else []
    return outcomes + [checks.timed(part, more) for part in timed]


def table(outcomes: list[Outcome], simulated: bool, seconds: float, limit: float) -> str:
    where = "a simulated GPU" if simulated else "this machine's GPU"
    lines = [f"| Check on {where} | Result | Seconds | |", "|---|---|---|---|"]
    for each in outcomes:
        detail = each.detail.replace("|", "/")
        lines.append(f"| {each.name} | {'ok' if each.passed else 'FAILED'} | {each.seconds:.0f} | {detail} |")
    result = "ok" if all(each.passed for each in outcomes) else "FAILED"
    return "\n".join([*lines, f"| all, with the set-up | {result} | {seconds:.0f} | the limit is {limit:.0f} |"])


def main() -> int:
    names = [*_CHECKS, *_TIMED]
    listing = f"The parts are: {', '.join(names)}. The default is: {' '.join(_DEFAULT_PARTS)}."
    epilog = f"{listing} Other flags go to the benchmark."
    parser = argparse.ArgumentParser("scripts/gpu [PART...]", description=__doc__, epilog=epilog)
    parser.add_argument("--simulated", action="store_true", help="rehearse on one simulated GPU")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--reports", type=Path, default="reports/gpu", help="the folder for the logs and the table")
    # A positional argument would also take the values of the benchmark's flags.
    parts = [word for word in sys.argv[1:] if word in names]
    flags, more = parser.parse_known_args([word for word in sys.argv[1:] if word not in names])
    if more and not more[0].startswith("-"):
        parser.error(f"there is no part {more[0]}. {listing}")
    started, limit = float(os.environ.get("GPU_CHECK_STARTED", time.time())), 60 * flags.minutes
    if flags.simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    os.environ["PYTHONUNBUFFERED"] = "1"
    # A background job of a shell ignores SIGINT, and would pass that on to the checks.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    flags.reports.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as runs:
        checks = Checks(flags.simulated, flags.reports.absolute(), Path(runs), started + limit - _ENDING_SECONDS)
        outcomes = run_parts(parts or list(_DEFAULT_PARTS), checks, more)
    text = table(outcomes, flags.simulated, time.time() - started, limit)
    (flags.reports / "table.md").write_text(f"{text}\n")
    print(f"\n{text}")
    return int(not all(each.passed for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
