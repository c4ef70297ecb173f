"""Reading a live run's records and logs as they are written."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher.runs.folder import EVENTS, METRICS, TIMING, Record

# A log is not echoed from the first mark to the second: the launcher shows one failure, not every rank's.
FAILURE_MARK, START_MARK = "---- failure ----", "---- next start ----"

_CHUNK = 1 << 22


class Tail:
    """The whole lines that a file gains. `source` is its path, which need not exist yet, or a descriptor."""

    def __init__(self, source: Path | int, from_end: bool = False) -> None:
        self._source, self.offset = source, 0
        with suppress(FileNotFoundError):
            self.offset = os.stat(source).st_size if from_end else 0

    def lines(self, final: bool = False) -> Iterator[bytes]:
        """With `final`, also a last line that has no end."""
        with suppress(FileNotFoundError), open(self._source, "rb", 0, closefd=isinstance(self._source, Path)) as file:
            # Up to the size that it has now, so that a fast writer cannot keep the reader here.
            size = os.fstat(file.fileno()).st_size
            while data := os.pread(file.fileno(), max(0, min(_CHUNK, size - self.offset)), self.offset):
                end = data.rfind(b"\n") + 1 or (len(data) if final or len(data) == _CHUNK else 0)
                if not end:
                    return
                self.offset += end
                yield from data[:end].removesuffix(b"\n").split(b"\n")


class LogReader:
    """A log's new lines, as a terminal would leave them."""

    def __init__(self, source: Path | int, prefix: str = "") -> None:
        self._tail, self._prefix = Tail(source, from_end=True), prefix
        self._muted = self._blank = False

    def lines(self, final: bool = False) -> Iterator[str]:
        for raw in self._tail.lines(final):
            line = raw.decode(errors="replace").rstrip("\r").rpartition("\r")[2]
            if line in (FAILURE_MARK, START_MARK):
                self._muted, self._blank = line == FAILURE_MARK, False
            elif not self._muted:
                # A mark comes after a blank line of its own.
                if self._blank:
                    yield self._prefix.rstrip()
                self._blank = not line
                if line:
                    yield self._prefix + line


def last_lines(path: Path, count: int = 25) -> str:
    """The end of a log, from its latest start."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16384))
        lines = file.read().decode(errors="replace").rpartition(START_MARK)[2].strip().splitlines()
        return "\n".join(f"  {line[:300]}" for line in lines[-count:])
    return ""


class Follower:
    """Where a run stands, from what is added to its folder from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events, self._timing = Tail(folder / EVENTS, from_end=True), Tail(folder / TIMING, from_end=True)
        self._metrics: Tail | None = None
        self.start: Record = {}
        self.step: Record = {}
        self.validation: Record | None = None
        self.timing: Record = {}
        self.skipped = 0

    def update(self, on_news: Callable[[Record], None], on_record: Callable[[Record], None] | None = None) -> None:
        """`on_news` gets starts and validations. `on_record` gets every new record, at the cost of parsing them all."""
        for event in map(_parse, self._events.lines()):
            if event.get("kind") == "start":
                # A start cuts the records back to its checkpoint.
                self._metrics, self._timing = Tail(self._folder / METRICS), Tail(self._folder / TIMING)
                self.start, self.step, self.validation, self.skipped = event, {}, None, 0
                on_news(event)
        if self._metrics is None:
            return
        latest = None
        for line in self._metrics.lines():
            is_step = line.startswith(b'{"kind": "train"')
            if is_step:
                latest = line
                self.skipped += b'"skipped": true' in line
            if (on_record or not is_step) and (record := _parse(line)):
                self.validation = self.validation if is_step else record
                is_new = record.get("step", 0) + (not is_step and not self.start.get("validated")) > self.start["step"]
                if is_new and on_record:
                    on_record(record)
                if is_new and not is_step:
                    self.step = _parse(latest) if latest else self.step
                    on_news(record)
        self.step = _parse(latest) if latest else self.step
        for line in list(self._timing.lines())[-1:]:
            self.timing = _parse(line)

    def summary(self) -> Record:
        """The fields of a summary, for a run whose workers could not give them."""
        return {
            **{key: self.start[key] for key in ("world_size", "device", "dtype") if key in self.start},
            "batches": self.step.get("batches", 0),
            "steps": self.step.get("step", 0),
            "skipped": self.skipped,
            "loss_scale": self.step.get("loss_scale"),
            "validation": self.validation,
            "objective": None,
        }


def _parse(line: bytes) -> Record:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
