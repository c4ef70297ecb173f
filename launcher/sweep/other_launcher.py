"""Running a sweep's jobs through another Hydra launcher, such as submitit."""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn

from launcher.config.cluster import read_cluster
from launcher.config.compose.composer import Request, compose, parse_overrides
from launcher.config.compose.quoting import path_override
from launcher.config.compose.sweep import HydraSweep, overrides_of_job
from launcher.config.hydra.job import SweepCallbacks
from launcher.config.schema import Prune
from launcher.launch.plan import Plan
from launcher.launch.start import run_scheduled
from launcher.redaction import redact
from launcher.reporting.terminal import Display, count
from launcher.runs import folder as files
from launcher.sweep.pool import RunnableJob


@dataclass(frozen=True)
class _RemoteJob:
    """The function that another Hydra launcher, such as submitit, calls for each job on the job's own node."""

    request: Request
    callbacks: SweepCallbacks
    numbers: dict[str, int]  # of the jobs, by their `run_dir=` overrides
    names: dict[str, str | None]  # of their subfolders, likewise
    arguments: dict[str, tuple[Any, ...]]  # of their plans, likewise

    def __call__(self, _: Any) -> None:
        *overrides, folder = overrides_of_job()
        cluster = read_cluster(os.environ)
        request = replace(self.request, overrides=overrides, cluster=cluster, job_number=self.numbers[folder])
        layer = {"run_dir": parse_overrides([folder])[0].value(), "resume": "auto"}
        composed = compose(replace(request, layers=[layer], job_folder=self.names[folder]))
        plan = Plan(replace(composed.config, prune=Prune()), arguments=self.arguments[folder])
        run_scheduled(plan, cluster, composed.callbacks(self.callbacks))


def hand_over(
    runnables: list[RunnableJob], request: Request, hydra: HydraSweep, display: Display, first_number: int
) -> Iterator[RunnableJob]:
    """Waits until all the jobs have ended. Then it yields each one, with its result in its record."""
    folders = [path_override("run_dir", str(runnable.plan.config.run_dir)) for runnable in runnables]
    numbers = {folder: runnable.number for folder, runnable in zip(folders, runnables, strict=True)}
    names = {folder: runnable.record.folder for folder, runnable in zip(folders, runnables, strict=True)}
    arguments = {folder: runnable.plan.arguments for folder, runnable in zip(folders, runnables, strict=True)}
    task = _RemoteJob(request, hydra.callbacks, numbers, names, arguments)
    launcher = hydra.other_launcher(task)
    display.line(f"Handing {count(len(runnables), 'job')} to {type(launcher).__name__}, and waiting.")
    overrides = [[*each.record.overrides, folder] for each, folder in zip(runnables, folders, strict=True)]
    for runnable in runnables:
        # If the job is lost before it starts, the result at its last rung must not count for the next one.
        if runnable.record.rungs:
            Path(str(runnable.plan.config.run_dir), files.SUMMARY).unlink(missing_ok=True)
    errors: list[Any]
    try:
        returns = launcher.launch(overrides, first_number)
        errors = [_error_of(each) for each in returns]
    except Exception as error:
        # The plugin raises if a single job is lost. The other jobs' results are still in their folders.
        errors = [error] * len(runnables)
    for runnable, cause in zip(runnables, errors, strict=True):
        summary = files.read_json(Path(str(runnable.plan.config.run_dir)) / files.SUMMARY)
        runnable.record.read_summary(summary or {"error": redact(str(cause or "The job left no summary."))})
        yield runnable


def _error_of(returned: JobReturn) -> Exception | None:
    try:
        # Hydra raises a failed job's error here, and prints a line about it.
        with redirect_stderr(io.StringIO()):
            _ = returned.return_value
    except Exception as error:
        return error
    return None
