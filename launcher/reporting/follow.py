"""Reading a live run's records and logs as they are written."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher.reporting.limits import TimeSpent
from launcher.runs.folder import EVENTS, LOGGED, METRICS, TIMING, Record

# Log lines between these two marks are not shown, so that the user sees one failure and not every rank's.
FAILURE_MARK, START_MARK = "---- failure ----", "---- next start ----"

_CHUNK = 1 << 22

# When a peer is lost, torch's C++ code writes pages of these. They stay in the log, and the launcher names the cause.
_FRAMES = re.compile(r"(\[rank\d+\]: ?)?(frame #\d+: .*\(0x|Exception raised from .*\(most recent call first\))")
_NCCL_DUMP = re.compile(
    r"(\[rank\d+\]: ?)?\[([EF]\d+ \S+ (ProcessGroupNCCL|NCCLUtils|FlightRecorder\w*|TraceUtils)|"
    r"[WE]\d+ \S+ TCPStore|W\d+ \S+ ProcessGroupNCCL(?=.*TCPStore))\.\w+:\d+\]"
    r"|terminate called after throwing an instance of 'c10::Dist| +what\(\): .*(Process group watchdog|NCCL)"
)
# The further lines of such a message. NCCL's own words follow the last of these, on a line of their own.
_REST_OF_DUMP = re.compile(r"nccl\w+Error: |Last error:$")


class Tail:
    """Reads the lines that are added to a file. `source` is its path, which need not exist yet, or a descriptor."""

    def __init__(self, source: Path | int, from_end: bool = False) -> None:
        self.source, self.offset = source, 0
        with suppress(FileNotFoundError):
            self.offset = os.stat(source).st_size if from_end else 0

    def lines(self, final: bool = False) -> Iterator[bytes]:
        """The new complete lines. With `final`, also a last line that has no newline."""
        with suppress(FileNotFoundError), open(self.source, "rb", 0, closefd=isinstance(self.source, Path)) as file:
            # Read only up to the current size, or a fast writer could keep this loop running forever.
            size = os.fstat(file.fileno()).st_size
            while data := os.pread(file.fileno(), max(0, min(_CHUNK, size - self.offset)), self.offset):
                end = data.rfind(b"\n") + 1 or (len(data) if final or len(data) == _CHUNK else 0)
                if not end:
                    return
                self.offset += end
                yield from data[:end].removesuffix(b"\n").split(b"\n")


class LogReader:
    """Reads a log's new lines as text. As on a terminal, a carriage return overwrites the start of its line."""

    def __init__(self, source: Path | int, prefix: str = "") -> None:
        self._tail, self._prefix = Tail(source, from_end=True), prefix
        self._muted = self._blank = False
        self._hidden = ""  # the line before, if that was a part of NCCL's dump

    def move_to(self, path: Path) -> None:
        self._tail.source = path

    def lines(self, final: bool = False) -> Iterator[str]:
        for raw in self._tail.lines(final):
            line = raw.decode(errors="replace").rstrip("\r").rpartition("\r")[2]
            if line in (FAILURE_MARK, START_MARK):
                self._muted, self._blank = line == FAILURE_MARK, False
            elif self._is_dump(line):
                self._hidden, self._blank = line or self._hidden, False
            elif not self._muted:
                self._hidden = ""
                # A blank line is written before each mark, so show one only when ordinary text follows it.
                if self._blank:
                    yield self._prefix.rstrip()
                self._blank = not line
                if line:
                    yield self._prefix + line

    def _is_dump(self, line: str) -> bool:
        goes_on = self._hidden and (not line or _REST_OF_DUMP.match(line) or self._hidden == "Last error:")
        return bool(goes_on or _FRAMES.match(line) or _NCCL_DUMP.match(line))


def last_lines(path: Path, count: int = 25) -> str:
    """The end of a log, from its latest start."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
        lines = file.read().decode(errors="replace").rpartition(START_MARK)[2].strip().splitlines()
        lines = [line for line in lines if not _FRAMES.match(line)]
        # The stack of a crash begins with the innermost call, so its end says the least.
        crashed = [place for place, line in enumerate(lines) if line.startswith("Current thread 0x")]
        lines = lines[: crashed[-1] + count * 3 // 5] if crashed else lines
        return "\n".join(f"  {line[:300]}" for line in lines[-count:])
    return ""


class Follower:
    """Tracks a run's progress by reading the records that are added to its folder from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._events, self._timing = Tail(folder / EVENTS, from_end=True), Tail(folder / TIMING, from_end=True)
        self._metrics: Tail | None = None
        self._logged = Tail(folder / LOGGED, from_end=True)
        self.start: Record = {}
        self.step: Record = {}
        self.validation: Record | None = None
        self.timing: Record = {}  # the latest line of this start
        self.time_spent = TimeSpent()  # in this start
        self.skipped = 0
        self.rung: Record = {}  # the event, once the job has paused at a rung

    def move_to(self, folder: Path) -> None:
        """Goes on reading after the run folder was renamed."""
        self._folder, self._logged.source = folder, folder / LOGGED
        for tail, name in ((self._events, EVENTS), (self._timing, TIMING), (self._metrics, METRICS)):
            if tail:
                tail.source = folder / name

    def update(
        self,
        on_notable: Callable[[Record], None],
        on_record: Callable[[Record], None] | None = None,
        on_logged: Callable[[Record], None] | None = None,
    ) -> None:
        """`on_notable` gets starts and validations. `on_record` gets every new record, so all must be parsed.

        `on_logged` gets the new lines of logged.jsonl, each after the record of its step.
        """
        for event in map(_parse, self._events.lines()):
            if event.get("kind") == "rung":
                self.rung = event
            if event.get("kind") == "start":
                # Each start truncates the records to its checkpoint, so read them again from the beginning.
                self._metrics, self._timing = Tail(self._folder / METRICS), Tail(self._folder / TIMING)
                self.start, self.step, self.validation, self.skipped = event, {}, None, 0
                self.timing, self.time_spent = {}, TimeSpent()
                self._logged.offset = event.get("logged_bytes", 0)
                on_notable(event)
        if self._metrics is None:
            return
        latest, logged = None, list(self._logged.lines()) if on_logged else []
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
                    self._read_timing()
                    on_notable(record)
        self.step = _parse(latest) if latest else self.step
        for line in logged:
            if on_logged and (record := _parse(line)):
                on_logged(record)
        self._read_timing()

    def _read_timing(self) -> None:
        """A start's first step has a line of its own, which is written before the step's record."""
        for line in map(_parse, self._timing.lines()):
            with suppress(KeyError, TypeError, ValueError):  # A script may write a file of this name.
                if line["step"] > self.start["step"]:
                    # The first step warms up, so it counts only while there is no other.
                    is_second = self.timing.get("step") == self.start["step"] + 1
                    self.timing, self.time_spent = line, (TimeSpent() if is_second else self.time_spent).plus(line)

    def summary(self) -> Record:
        """The fields of a summary, for a run whose workers could not give them."""
        return {
            **{key: self.start[key] for key in ("world_size", "workers", "device", "dtype") if key in self.start},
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
