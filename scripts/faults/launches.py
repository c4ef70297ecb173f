"""Starting real commands, and finding their processes."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.reporting.records import read_records

_WAIT_SECONDS = 180


class BrokenPromise(Exception):
    """The launcher did something that it must not do."""


class Launch:
    """One `python -m launcher`. All its processes carry a mark in their environment, by which leftovers are found."""

    def __init__(self, folder: Path, *overrides: str) -> None:
        self.folder, self._mark = folder, uuid.uuid4().hex
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "launcher", *overrides, f"run_dir={folder}", "resume=auto"]
        # The number of threads changes the rounding, and would follow the slots.
        environment = {**os.environ, "FAULTS_MARK": self._mark, "OMP_NUM_THREADS": "1"}
        self.process = psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output
        )

    def starts(self) -> int:
        """How often the workers of this run have started to train."""
        return sum(event["kind"] == "start" for event in read_records(self.folder / "events.jsonl"))

    def workers(self) -> list[psutil.Process]:
        """A DataLoader's process has its worker's name, and that worker as its parent."""
        found = []
        with suppress(psutil.Error):
            for process in self.process.children(recursive=True):
                with suppress(psutil.Error):
                    is_rank = process.name().startswith("rank-") and process.status() != psutil.STATUS_ZOMBIE
                    if is_rank and not psutil.Process(process.ppid()).name().startswith("rank-"):
                        found.append(process)
        return found

    def wait_until(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("ended or hung by itself")
            time.sleep(pause)

    def finish(self, *codes: int) -> None:
        """Waits for one of these exit statuses, and for all processes to be gone."""
        with suppress(psutil.TimeoutExpired):
            self.process.wait(_WAIT_SECONDS)
        if self.process.returncode not in codes:
            raise self.failure(f"should have exited with one of {codes}")
        deadline = time.monotonic() + 10
        while left := self._marked():
            if time.monotonic() > deadline:
                raise self.failure(f"left the processes {left}")
            time.sleep(0.1)
        self._output.close()

    def failure(self, what: str) -> BrokenPromise:
        status = self.process.poll()
        self.kill()
        self._output.seek(0)
        return BrokenPromise(
            f"The launcher {what}. Its status is {status}, and it printed:\n{self._output.read()[-3000:]}"
        )

    def kill(self) -> None:
        for process in self._marked():
            with suppress(psutil.Error):
                process.kill()

    def _marked(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FAULTS_MARK") == self._mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found
