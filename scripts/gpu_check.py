"""The checks of `scripts/gpu`. Each has a time limit, and a failure does not stop the others."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

LIMIT_SECONDS = 8 * 60
# The other checks must end this early, so that the benchmark has the machine to itself.
_BENCHMARK_SECONDS = 130
_TABLE_SECONDS = 10
_ACCURACY = 0.92
_SHARED_STEPS = 10
# The micro-batch size of two slots, which makes one slot the same run.
_MAIN_JOB = ("amp.level=O1", "micro_batch_size=32", "report=false")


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
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    if code != 0:
        reason = "out of time" if code is None else f"exit status {int(code)}"
        return Outcome(name, False, time.time() - started, f"{reason}: {lines[-1][:160] if lines else 'no output'}")
    try:
        return Outcome(name, True, time.time() - started, judge())
    except (CheckFailed, OSError, LookupError, ValueError) as error:
        return Outcome(name, False, time.time() - started, str(error))


def _end(process: psutil.Popen) -> None:
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                each.kill()


class Checks:
    """The five checks, for real or simulated GPUs. Their logs go to `reports`."""

    def __init__(self, simulated: bool, reports: Path, runs: Path, deadline: float) -> None:
        self._simulated, self._device = simulated, "simulated" if simulated else "cuda"
        self._reports, self._runs, self._deadline = reports, runs, deadline - _TABLE_SECONDS

    def _run(self, name: str, words: list[str], limit: float, judge: Callable[[], str]) -> Outcome:
        end = self._deadline - (0 if name == "benchmark" else _BENCHMARK_SECONDS)
        return run_check(name, words, min(end, time.time() + limit), self._log(name), judge)

    def _log(self, name: str) -> Path:
        return self._reports / f"{name.replace(' ', '-').lower()}.txt"

    def doctor(self) -> Outcome:
        def judge() -> str:
            rows = [line for line in self._log("doctor").read_text().splitlines() if line.startswith("cuda")]
            if not rows[0].startswith("cuda:0"):
                raise CheckFailed(rows[0].removeprefix("cuda").strip())
            return f"{len(rows)} x {rows[0].removeprefix('cuda:0').strip()}"

        return self._run("doctor", ["-m", "launcher", "doctor", *["--simulated"] * self._simulated], 120, judge)

    def main_job(self) -> Outcome:
        def judge() -> str:
            summary = json.loads((self._runs / "one" / "summary.json").read_text())
            text = f"accuracy {summary['validation']['accuracy']:.3f} in {summary['dtype']} on {summary['device']}"
            if summary["validation"]["accuracy"] < _ACCURACY:
                raise CheckFailed(f"{text}, below {_ACCURACY}")
            return text

        words = ["-m", "launcher", "slots=1", f"device={self._device}", *_MAIN_JOB, f"run_dir={self._runs / 'one'}"]
        return self._run("main job", words, 150, judge)

    def cuda_tests(self) -> Outcome:
        junit = self._reports / "cuda.xml"

        def judge() -> str:
            suite = ElementTree.parse(junit).getroot()[0].attrib
            passed = int(suite["tests"]) - int(suite["skipped"])
            if not passed:
                raise CheckFailed("every test was skipped")
            return f"{passed} passed, {suite['skipped']} skipped"

        # The project's own options would put simulated GPUs in the place of missing real ones.
        options = f"--import-mode=importlib{' --simulate-gpus' * self._simulated}"
        words = ["-m", "pytest", "-q", "-rfEs", "-o", f"addopts={options}", "-m", "gpus", f"--junitxml={junit}"]
        return self._run("CUDA tests", words, math.inf, judge)

    def shared_gpu(self) -> Outcome:
        def losses(run: str) -> list[float]:
            records = map(json.loads, (self._runs / run / "metrics.jsonl").read_text().splitlines())
            return [record["loss"] for record in records if record["kind"] == "train"][:_SHARED_STEPS]

        def judge() -> str:
            error = max(abs(two / one - 1) for one, two in zip(losses("one"), losses("two"), strict=True))
            text = f"the losses of {_SHARED_STEPS} steps are within {error:.1e} of one slot's"
            if not error < 0.02:
                raise CheckFailed(f"{text}, which is too far")
            return text

        words = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        words += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        words += [*["-m", "launcher.simulated"] * self._simulated, str(Path(__file__).with_name("shared_gpu.py"))]
        words += [f"device={self._device}", *_MAIN_JOB, f"max_length.steps={_SHARED_STEPS}"]
        return self._run("two ranks on one GPU", [*words, f"run_dir={self._runs / 'two'}"], 120, judge)

    def benchmark(self, more: list[str]) -> Outcome:
        def judge() -> str:
            rows = [line.split(" | ") for line in self._log("benchmark").read_text().splitlines() if " | " in line][1:]
            if self._simulated:
                return f"{len(rows)} runs; their times are not a GPU's"
            return "examples or tokens/s: " + "; ".join(f"{row[0][2:]} {row[2]} {row[3]} {row[7]}" for row in rows)

        words = ["-m", "scripts.bench", "peers", "--device", self._device, "--slots", "1", "--repeats", "1"]
        # The pretrained model has to be downloaded, and a GPU machine may have no network.
        words += ["--recipes", "mnist", "gpt"]
        words += [
            "--dtypes",
            "fp16",
            "--tools",
            "launcher",
            "ddp",
            "floor",
            "--batches",
            "15" if self._simulated else "200",
        ]
        return self._run("benchmark", [*words, *more], math.inf, judge)


def table(outcomes: list[Outcome], simulated: bool, seconds: float) -> str:
    where = "a simulated GPU" if simulated else "this machine's GPU"
    lines = [f"| Check on {where} | Result | Seconds | |", "|---|---|---|---|"]
    for each in outcomes:
        detail = each.detail.replace("|", "/")
        lines.append(f"| {each.name} | {'ok' if each.passed else 'FAILED'} | {each.seconds:.0f} | {detail} |")
    result = "ok" if all(each.passed for each in outcomes) else "FAILED"
    return "\n".join([*lines, f"| all, with the set-up | {result} | {seconds:.0f} | the limit is {LIMIT_SECONDS} |"])


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__, epilog="Other arguments go to the benchmark.")
    parser.add_argument("--simulated", action="store_true", help="rehearse on one simulated GPU")
    flags, more = parser.parse_known_args()
    started = float(os.environ.get("GPU_CHECK_STARTED", time.time()))
    if flags.simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reports = Path("reports/gpu").absolute()
    reports.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as runs, ThreadPoolExecutor(1) as background:
        checks = Checks(flags.simulated, reports, Path(runs), started + LIMIT_SECONDS)
        doctor = checks.doctor()
        # The tests take longest, and most of that is the start of workers, so two other checks run beside them.
        tests = background.submit(checks.cuda_tests)
        main_job, shared = checks.main_job(), checks.shared_gpu()
        outcomes = [doctor, main_job, tests.result(), shared, checks.benchmark(more)]
    text = table(outcomes, flags.simulated, time.time() - started)
    (reports / "table.md").write_text(f"{text}\n")
    print(f"\n{text}")
    return int(not all(each.passed for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
