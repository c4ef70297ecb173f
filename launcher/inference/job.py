"""A job that runs a trained model. Its run folder is a temporary one, so the trained run's folder is only read."""

import json
import signal
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from launcher.config.hydra.job import job_environment
from launcher.config.schema import Config
from launcher.errors import TrainingError
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import warm_servers
from launcher.launch.job import Job
from launcher.launch.monitor import Result, RunMonitor
from launcher.launch.plan import Plan
from launcher.reporting.follow import Tail
from launcher.reporting.terminal import Hardware, Silent, describe_hardware
from launcher.runs.folder import TIMING


class InferenceMonitor(RunMonitor):
    """Shows the output of rank 0 and the progress that it records. It writes no summary and no report."""

    _records: Tail | None = None

    def announce(self, config: Config, hardware: Hardware, world_size: int = 1) -> None:
        self.config = config
        self._display.line(f"Running on {describe_hardware(config, hardware)}.")

    def update(self, final: bool = False) -> None:
        super().update(final)
        self._records = self._records or Tail(self.folder / TIMING)
        for line in list(self._records.lines())[-1:]:
            self._display.show_examples(json.loads(line), final)

    def finish(self, exit_status: ExitStatus) -> Result:
        self.update(final=True)
        self._display.close()
        summary = exit_status.fields | {"error": exit_status.error, "seconds": time.monotonic() - self._started}
        return Result(exit_status.status, self.folder, summary, 128 + (exit_status.signal or signal.SIGTERM))


class InferenceJob(Job):
    """A job without checkpoints, which therefore stops at once."""

    monitor_class = InferenceMonitor
    stopping_message = "Stopping. Nothing is written."


def run_task(plan: Plan, name: str, display: Silent) -> tuple[Result, list[int]]:
    """Returns the result, and the stop signals that this process got. A failure's message starts with `name`."""
    with tempfile.TemporaryDirectory(prefix="amp-launcher-", ignore_cleanup_errors=True) as scratch:
        plan = replace(plan, config=replace(plan.config, run_dir=str(Path(scratch, "job"))))
        with job_environment(plan.config), closing(InferenceJob(plan, display)) as job:
            result = job.run(warm_servers())
    if result.status == "failed":
        raise TrainingError(str(result.error).replace("Training failed:", f"{name} failed:", 1))
    return result, job.caught_signals
