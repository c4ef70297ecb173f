"""Starting commands, and finding their processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.launch.forkserver.client import Child, ForkServers
from launcher.reporting.records import read_records

_WAIT_SECONDS = 180
# The number of threads changes the rounding, and would follow the slots.
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class BrokenPromise(Exception):
    """The launcher did something that it must not do."""


class Launch:
    """One `python -m launcher`. With `servers`, it is forked from one of them, which is much quicker.

    All its processes work in the parent of its run folder, by which they are found. No other launch may run there.
    """

    def __init__(self, folder: Path, overrides: list[str], servers: ForkServers | None = None) -> None:
        self.folder, self._home = folder, str(folder.parent.resolve())
        self.slots = int(dict(word.split("=", 1) for word in overrides)["slots"])
        folder.parent.mkdir(exist_ok=True)
        self._output = output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        words = [*overrides, f"run_dir={folder}", "resume=auto"]
        self.status: Callable[[], int | None]
        self.send_signal: Callable[[int], None]
        if servers:
            simulated = "device=simulated" in words
            requests = servers.for_device("simulated" if simulated else "cpu", _ONE_THREAD).requests
            entry, arguments = "scripts.faults.forked:run_command", (words, self._home, simulated)
            child = Child(requests, entry, arguments, output.fileno(), environment=_ONE_THREAD)
            self.status, self.send_signal = lambda: child.exit_code, child.signal
        else:
            command, environment = [sys.executable, "-m", "launcher", *words], os.environ | _ONE_THREAD
            process = subprocess.Popen(
                command, cwd=self._home, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            self.status, self.send_signal = process.poll, process.send_signal

    def starts(self) -> list[int]:
        """The step from which the workers of this run have started to train, each time."""
        return [event["step"] for event in read_records(self.folder / "events.jsonl") if event["kind"] == "start"]

    def output(self) -> str:
        return os.pread(self._output.fileno(), 1 << 26, 0).decode(errors="replace")

    def records(self) -> int:
        """How many steps and validations the run has recorded."""
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def workers(self) -> list[psutil.Process]:
        """A DataLoader's process has its worker's name, and may outlive it for a moment, but leads no session."""
        found = []
        for process in self._processes():
            with suppress(OSError, psutil.Error):
                if process.name().startswith("rank-") and os.getsid(process.pid) == process.pid:
                    found.append(process)
        return found

    def wait_until(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if self.status() is not None or time.monotonic() > deadline:
                raise self.failure("ended or hung by itself")
            time.sleep(pause)

    def finish(self, *codes: int) -> None:
        """Waits for one of these exit statuses, and for all processes to be gone."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while self.status() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        if self.status() not in codes:
            raise self.failure(f"should have exited with one of {codes}")
        deadline = time.monotonic() + 10
        while left := self._processes():
            if time.monotonic() > deadline:
                raise self.failure(f"left the processes {left}")
            time.sleep(0.05)
        self._output.close()

    def failure(self, what: str) -> BrokenPromise:
        status = self.status()
        self.kill()
        return BrokenPromise(f"The launcher {what}. Its status is {status}, and it printed:\n{self.output()[-3000:]}")

    def kill(self) -> None:
        for process in self._processes():
            with suppress(psutil.Error):
                process.kill()

    def _processes(self) -> list[psutil.Process]:
        """Those that have not ended: a zombie has no working folder."""
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{pid}/cwd") == self._home:
                    found.append(psutil.Process(pid))
        return found
