"""Many commands on one GPU. They import, build and compile side by side, and then each is timed alone."""

import json
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from launcher.launch.cores import threads_per_slot
from scripts.bench.clock import GO, READY, RESULT
from scripts.bench.measure import LIMIT_SECONDS, kill_tree, process_tree, start

_TURN_SECONDS = 120


@dataclass(frozen=True)
class Command:
    """A program that uses a `Clock`. A launcher's command has `run_dir=run`."""

    name: tuple[str, str]
    words: list[str]
    gib: float


@dataclass(frozen=True)
class Outcome:
    """What a command's clock wrote. `summary` is a launcher's, once it has ended."""

    milliseconds: list[float]
    first_loss: float
    last_loss: float
    summary: dict[str, Any] | None = None


class _Running:
    def __init__(self, command: Command, stack: ExitStack) -> None:
        self.command, self.deadline = command, time.monotonic() + LIMIT_SECONDS
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with (self.folder / "output").open("w") as output:
            self.process = start(command.words, str(self.folder), threads_per_slot(1), output)
        stack.callback(kill_tree, self.process)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())

    def is_over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.deadline

    def take_turn(self) -> None:
        self.deadline = time.monotonic() + _TURN_SECONDS
        (self.folder / GO).touch()
        while not self.has(RESULT) and not self.is_over():
            time.sleep(0.05)
        if self.has(RESULT):
            self.deadline = time.monotonic() + LIMIT_SECONDS

    def outcome(self) -> Outcome | str:
        code = self.process.poll()
        kill_tree(self.process)
        if code != 0 or not self.has(RESULT):
            reason = "It took too long." if code is None else f"Its exit status is {int(code)}."
            return f"{reason}\n{(self.folder / 'output').read_text(errors='replace')[-3000:]}"
        return Outcome(**self.read(RESULT), summary=self.read("run/summary.json") if self.has("run") else None)


def run_in_turns(
    commands: Sequence[Command], at_once: int, gib: float
) -> Generator[tuple[Command, Outcome | str], None, None]:
    """Yields each command when it has been timed, and again when it has ended. A failure is a text.

    At most `at_once` commands run together, and only as many as fit into `gib` of GPU memory.
    """
    waiting, running = list(commands), list[_Running]()
    with ExitStack() as stack:
        while waiting or running:
            for command in list(waiting):
                needed = command.gib + sum(each.command.gib for each in running)
                if not running or (len(running) < at_once and needed <= gib):
                    waiting.remove(command)
                    running.append(_Running(command, stack))
            for each in [each for each in running if each.is_over()]:
                running.remove(each)
                yield each.command, each.outcome()
            if ready := next((each for each in running if each.has(READY) and not each.has(GO)), None):
                with _suspended([each.process for each in running if each is not ready]):
                    ready.take_turn()
                if ready.has(RESULT):
                    yield ready.command, Outcome(**ready.read(RESULT))
            time.sleep(0.05)


@contextmanager
def _suspended(roots: Sequence[psutil.Process]) -> Iterator[None]:
    stopped = list[psutil.Process]()
    try:
        # The loop ends when no process has started another one meanwhile.
        while new := [each for root in roots for each in process_tree(root) if each not in stopped]:
            for process in new:
                stopped.append(process)
                with suppress(psutil.Error):
                    process.suspend()
        yield
    finally:
        for process in reversed(stopped):
            with suppress(psutil.Error):
                process.resume()
