"""A sweep: checking its cells, giving each a folder, running what is not finished, and ranking the results."""

import importlib
import io
import math
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from launcher.config.cluster import read_cluster
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.hydra_sweep import HydraSweep, overrides_of_job
from launcher.config.schema import Config, Objective, flatten
from launcher.config.yaml_file import read_yaml
from launcher.errors import Problem, Refusal, TrainingError, refusal
from launcher.launch.exit_status import ExitStatus, signal_name
from launcher.launch.forkserver.client import shared_servers
from launcher.launch.job import STOPPING, check_on_machine
from launcher.launch.plan import Plan
from launcher.launch.start import run_once
from launcher.lifetime import catching_stops
from launcher.runs import folder as files
from launcher.runs.progress import Display, count
from launcher.runs.resume import check_folder
from launcher.sweep.folder import SweepFolder
from launcher.sweep.pool import Entry, Pool
from launcher.sweep.results import Cell, label, table_text, write_results


class _Over(BaseException):
    """Ends the sweeper early, past its own handlers."""


@dataclass(frozen=True)
class _RemoteJob:
    """What another launcher plugin runs for each cell, wherever it runs it."""

    request: Request

    def __call__(self, _: Any) -> None:
        *overrides, folder = overrides_of_job()
        cluster = read_cluster(os.environ)
        request = replace(self.request, overrides=overrides, cluster=cluster)
        config = compose(replace(request, layers=[_in_folder(folder.partition("=")[2])])).config
        run_once(Plan(config), cluster)


def _in_folder(folder: str | Path) -> dict[str, str]:
    return {"run_dir": str(folder).replace("${", "\\${"), "resume": "auto"}


def run_sweep(request: Request, check_only: bool = False) -> int:
    if request.cluster.rank is not None:
        why = f"{request.cluster.name} has started several workers, and each would run the whole sweep."
        raise refusal("-m inside another launch", why, "Run `python -m launcher -m` by itself.")
    with ExitStack() as stack:
        return Sweep(request, check_only, stack).run()


class Sweep:
    def __init__(self, request: Request, check_only: bool, stack: ExitStack) -> None:
        self._request, self._check_only = request, check_only
        self._hydra, self._display = HydraSweep(request), Display()
        self._servers = stack.enter_context(shared_servers())
        self._cells: list[Cell] = []
        self._problems: list[Problem] = []
        self._caught: list[int] = []
        self._told: set[str] = set()
        self._ended, self._report, self._late_refusals = 0, True, 0
        self._goal = self._first_goal()
        asked = self._hydra.folder or (stack.enter_context(TemporaryDirectory()) if check_only else None)
        self._folders = stack.enter_context(closing(SweepFolder(asked)))
        self._folder = self._folders.path

    def _first_goal(self) -> Objective:
        with suppress(Refusal):
            return compose(
                replace(self._request, overrides=self._hydra.fixed_overrides()), check=False
            ).config.objective
        return Objective()

    def run(self) -> int:
        with suppress(_Over):
            self._hydra.run(str(self._folder), self, self._goal.mode)
        if self._check_only:
            return 0
        self._write_results()
        self._display.line(f"\n{table_text(self._cells, self._goal)}")
        if self._report:
            from launcher.runs.report.page import write_report

            write_report([self._folder], self._folder / files.REPORT)
        self._display.line(f"Sweep folder: {self._folder}")
        statuses = {cell.status for cell in self._cells}
        if self._caught or "stopped" in statuses:
            how = f" by {signal_name(self._caught[0])}" if self._caught else ""
            self._display.line(f"Stopped{how}. To go on, run the same command with hydra.sweep.dir={self._folder}")
        if self._caught:
            return 128 + self._caught[0]
        if "failed" in statuses or self._late_refusals:
            return 1
        return 128 + signal.SIGTERM if "stopped" in statuses else 0 if "completed" in statuses else 2

    def __call__(self, _: Any) -> None:
        raise TypeError("A sweep's jobs are started by its launcher plugin.")

    def launch(self, batch: Sequence[Sequence[str]], max_jobs: int | None, fail_fast: bool) -> list[JobReturn]:
        if not (max_jobs is None or (type(max_jobs) is int and max_jobs > 0)) or not isinstance(fail_fast, bool):
            what = f"hydra.launcher.max_jobs={max_jobs} with fail_fast={fail_fast}"
            raise refusal(
                what, "That is out of range.", "Give max_jobs a whole number from 1, and fail_fast true or false."
            )
        # Sweepers escape a colon, which needs none and would show in every table.
        cells = [Cell([*self._hydra.shared, *(text.replace("\\:", ":") for text in texts)]) for texts in batch]
        before, self._cells = len(self._cells), self._cells + cells
        entries = [entry for number, cell in enumerate(cells, before) if (entry := self._check(cell, number))]
        if entries and self._hydra.uses_pool:
            if self._report:
                # While the server imports torch, this process has time to spare.
                importlib.import_module("launcher.runs.report.page")
            entries = [entry for entry in entries if self._place(entry)]
        refused = [cell for cell in cells if cell.status == "refused"]
        # A search may draw refused values at first, but not a mistake that no value mends.
        hopeless = not (self._hydra.searches and all(problem.rule for problem in self._problems))
        if not before and len(refused) == len(cells) and hopeless:
            raise Refusal(*dict.fromkeys(self._problems))
        done = sum(cell.status == "completed" for cell in cells)
        facts = [f"{len(entries)} to run", *([f"{done} finished before"] if done else []), f"{len(refused)} refused"]
        self._display.line(f"{count(len(cells), 'cell')}: {', '.join(facts)}.")
        for cell in refused:
            self._display.line(f"Skipping {label(cell, self._cells)}\n  " + str(cell.error).replace("\n", "\n  "))
        if self._check_only:
            raise _Over
        self._ended += len(cells) - len(entries)
        self._folders.save()
        self._write_results()
        if entries and self._hydra.uses_pool:
            self._run_here(entries, max_jobs, fail_fast)
        elif entries:
            self._run_elsewhere(entries)
        return [self._as_return(cell) for cell in cells]

    def _check(self, cell: Cell, number: int) -> Entry | None:
        """The cell's entry if there is work to do on it."""
        name = self._folders.propose(cell.overrides, lambda: self._hydra.subfolder(number, cell.overrides))
        try:
            layers = [_in_folder(self._folder / name)]
            composed = compose(replace(self._request, overrides=cell.overrides, layers=layers))
            plan = Plan(composed.config)
            if any(text.lstrip("+").startswith("resume=") and text != "resume=auto" for text in cell.overrides):
                raise refusal(
                    "resume= in a sweep", "A sweep resumes its own jobs.", "Use init_from=, or hydra.sweep.dir=."
                )
            kept = check_folder(plan.config, self._tell_once)
            if self._hydra.uses_pool and plan.config.node_range[1] > 1:
                why = "The slot pool runs its jobs on this node."
                raise refusal(f"nodes={plan.config.nodes} in a sweep", why, "Use hydra/launcher=submitit_slurm.")
            summary = files.read_json(self._folder / name / files.SUMMARY)
            is_finished = summary.get("status") == "completed" and _has_same_length(kept)
        except (Refusal, TrainingError) as error:
            self._reject(cell, error)
            return None
        for note in composed.notes:
            self._tell_once(note)
        self._folders.assign(name, cell.overrides)
        cell.folder, self._report = name, plan.config.report
        self._goal = self._goal if self._hydra.searches else plan.config.objective
        if is_finished:
            cell.take(summary)
            return None
        if self._hydra.uses_pool:
            # The server imports torch while the other cells are composed. `_place` reports a refusal.
            with suppress(Refusal):
                self._servers.for_device(plan.config.device)
        return Entry(cell, plan)

    def _place(self, entry: Entry) -> bool:
        """Whether the cell passes the checks that need its recipe's class or the devices."""
        try:
            entry.plan = check_on_machine(entry.plan, self._servers)
        except (Refusal, TrainingError) as error:
            self._reject(entry.cell, error)
            return False
        return True

    def _reject(self, cell: Cell, error: Refusal | TrainingError) -> None:
        cell.status, cell.error, cell.folder = "refused" if isinstance(error, Refusal) else "failed", str(error), None
        if isinstance(error, Refusal):
            self._problems += error.problems
        else:
            self._display.warn(f"{label(cell, self._cells)} failed.\n{error}")

    def _run_here(self, entries: list[Entry], max_jobs: int | None, fail_fast: bool) -> None:
        on_gpus = any(entry.plan.config.device == "cuda" for entry in entries)
        gpus = self._servers.for_device("cuda").call("launcher.launch.worker:count_gpus") if on_gpus else 0
        pool = Pool(self._servers, gpus, max_jobs, fail_fast)

        def receive(number: int) -> None:
            if not self._caught:
                os.write(2, f"{STOPPING}\n".encode())
            self._caught.append(number)

        with catching_stops(receive):
            pool.run(entries, self._caught, self._on_end)
        if pool.is_stopping or self._caught:
            raise _Over

    def _run_elsewhere(self, entries: list[Entry]) -> None:
        launcher = self._hydra.other_launcher(_RemoteJob(self._request))
        self._display.line(f"Handing {count(len(entries), 'job')} to {type(launcher).__name__}, and waiting.")
        jobs = [[*entry.cell.overrides, f"run_dir={entry.plan.config.run_dir}"] for entry in entries]
        errors: list[Any]
        try:
            returns = launcher.launch(jobs, self._ended)
            errors = [_error_of(each) for each in returns]
        except Exception as error:
            # The plugin gives up on all when one job is lost. The others' folders still tell how they did.
            errors = [error] * len(entries)
        for entry, cause in zip(entries, errors, strict=True):
            summary = files.read_json(Path(str(entry.plan.config.run_dir)) / files.SUMMARY)
            entry.cell.take(summary or {"error": str(cause or "The job left no summary.")})
            self._on_end(entry)

    def _on_end(self, entry: Entry) -> None:
        cell = entry.cell
        self._ended += 1
        self._late_refusals += cell.status == "refused"
        for warning in entry.display.warnings:
            self._tell_once(warning)
        value = "" if cell.objective is None else f", {self._goal.metric} {cell.objective:.5g}"
        error = f"\n  {ExitStatus.failure('', cell.error).headline}" if cell.error else ""
        self._display.line(
            f"[{self._ended}/{len(self._cells)}] {label(cell, self._cells)}: {cell.status}{value}{error}"
        )
        self._write_results()

    def _as_return(self, cell: Cell) -> JobReturn:
        """A cell without a result counts as the worst, which steers a search away from it."""
        value = cell.objective if cell.status == "completed" else None
        worst = -math.inf if self._goal.mode == "max" else math.inf
        return JobReturn(cell.overrides, status=JobStatus.COMPLETED, _return_value=worst if value is None else value)

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._display.warn(text)

    def _write_results(self) -> None:
        write_results(self._folder, self._cells, self._goal)


def _error_of(job: JobReturn) -> Exception | None:
    try:
        # Hydra raises a failed job's error here, and prints a line about it.
        with redirect_stderr(io.StringIO()):
            _ = job.return_value
    except Exception as error:
        return error
    return None


def _has_same_length(config: Config) -> bool:
    saved = read_yaml(Path(str(config.run_dir)) / files.CONFIG)
    return flatten(saved.get("max_length") or {}) == vars(config.max_length)
