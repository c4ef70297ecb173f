"""The run folder: creating it, locking it, and writing its files atomically."""

import errno
import fcntl
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, TrainingError, refusal
from launcher.os_errors import advice_for, open_files_advice, refusing_os_errors

FORMAT = 1
# A checkpoint has a format number of its own, in its manifest.
MANIFEST, CHECKPOINT_FORMAT = "manifest.json", 2
CONFIG, SUMMARY, MODEL = "config.yaml", "summary.json", "model.safetensors"
METRICS, TIMING, EVENTS = "metrics.jsonl", "timing.jsonl", "events.jsonl"
LOGGED, MEDIA = "logged.jsonl", "media"
CHECKPOINTS, LOGS, REPORT, LOCK = "checkpoints", "logs", "report.html", ".lock"
OWNER, SOURCES, SWEEP = ".owner", "sources.json", "sweep.json"
MODEL_STEP, BEST = ".model.json", "best.safetensors"
# The id of a run that is uploaded; the files that an upload is reading; and the nodes' test for a shared disk.
UPLOAD, UPLOADING, SHARED_MARKER = ".upload.json", ".uploading", ".shared"
# A node that cannot see the run folder keeps its logs in a folder under this one, on its own disk.
NODE_FOLDERS = "this-node"

Record = dict[str, Any]

_RUN_FILES = (CONFIG, SUMMARY, MODEL, BEST, METRICS, EVENTS, CHECKPOINTS, SWEEP)
_LOCK_ATTEMPTS = 30_000
_KIND_AND_STEP = re.compile(rb'\{"kind": "(\w+)", "step": (\d+)|\{"step": (\d+)')


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_FILES)


def is_node_folder(folder: Path) -> bool:
    return folder.parent.name == NODE_FOLDERS and not (folder / CONFIG).exists()


def log_path(folder: Path, rank: int) -> Path:
    return folder / LOGS / f"rank-{rank}.log"


def new_folder(parent: str = "outputs") -> Path:
    """A folder named for the time, as Hydra's are. Launches in the same second get a numbered suffix."""
    base = Path(parent, time.strftime("%Y-%m-%d/%H-%M-%S")).absolute()
    make_folder(base.parent)
    for number in itertools.count(1):
        folder = base if number == 1 else base.with_name(f"{base.name}-{number}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            continue
        except OSError as error:
            raise _cannot_make(folder, error) from None
    raise AssertionError


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_make(folder, error) from None


def _cannot_make(folder: Path, error: OSError) -> Refusal:
    why = "A file has that name." if error.errno == errno.EEXIST else f"{error.strerror}."
    return refusal(f"the folder {folder} cannot be made", why, "Choose another with run_dir=.")


def lock_folder(folder: Path) -> int:
    """A file descriptor that locks the folder until it is closed or its process dies."""
    try:
        if (folder / LOCK).is_symlink():
            (folder / LOCK).unlink()
        fd = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        fix = open_files_advice() if error.errno == errno.EMFILE else "Choose another folder with run_dir=."
        raise refusal(f"{folder} cannot be written", f"{error.strerror}.", fix) from None
    try:
        _lock_after_probes(fd)
    except BlockingIOError:
        os.close(fd)
        why = "Another launcher is writing to it, and holds its lock."
        raise refusal(f"{folder} is in use", why, "Wait for that one, stop it, or choose another folder.") from None
    except OSError as error:
        # Some cluster file systems are mounted without locks, and must still be usable.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        print(f"{folder} cannot be locked ({error.strerror}), so take care that no other launcher writes to it.")
    return fd


def _lock_after_probes(fd: int) -> None:
    """`is_in_use` holds a shared lock for a moment. That is waited for, and only a launcher's lock raises at once."""
    for _ in range(_LOCK_ATTEMPTS):
        with suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
        time.sleep(0.001)
    raise BlockingIOError


def is_in_use(folder: Path) -> bool:
    """Whether a launcher holds the folder, as far as can be seen without writing to it."""
    try:
        with open(os.open(folder / LOCK, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # Without locks, only the missing summary shows it.
        return isinstance(error, BlockingIOError) or (error.errno != errno.ENOENT and not (folder / SUMMARY).exists())
    return False


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a message with the path."""
    try:
        yield
    except OSError as error:
        advice = advice_for(error, "Free some space or repair the disk; the last complete checkpoint is intact.")
        raise TrainingError(f"Cannot write {path}: {error.strerror or error}.\n  {advice}") from None


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. That file then replaces `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            partial.unlink(missing_ok=True)  # It could be a link.
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def finite_or_none(value: Any) -> Any:
    """`value` with None in place of NaN and infinity, which JSON cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    return [finite_or_none(item) for item in value] if isinstance(value, list | tuple) else value


def write_json(path: Path, value: Record) -> None:
    write_text(path, json.dumps(finite_or_none(value), indent=2) + "\n")


@refusing_os_errors()
def read_json(path: Path) -> Record:
    """Empty if the file is absent or damaged. A newer format is refused."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    if not isinstance(value, dict):
        return {}
    newest = CHECKPOINT_FORMAT if path.name == MANIFEST else FORMAT
    if isinstance(value.get("format"), int | float) and value["format"] > newest:
        why = f"That is newer than format {newest}, which this version of the launcher reads."
        raise refusal(f"{path} has format {value['format']}", why, "Upgrade amp-launcher.")
    return value


class JsonLinesWriter:
    """Appends records to a JSON Lines file without buffering, so that a reader sees each one at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def add(self, record: Record) -> None:
        try:
            text = json.dumps(record, allow_nan=False)
        except ValueError:
            text = json.dumps(finite_or_none(record))
        line = f"{text}\n".encode()
        with writing(self._path):
            while line:
                line = line[os.write(self._fd, line) :]

    def close(self) -> None:
        os.close(self._fd)


def add_event(folder: Path, kind: str, **fields: Any) -> None:
    journal = JsonLinesWriter(folder / EVENTS)
    try:
        journal.add({"kind": kind, "time": round(time.time(), 3), **fields})
    finally:
        journal.close()


def cut_records(folder: Path, step: int, validated: bool) -> int:
    """Removes the records after the checkpoint at `step`, since the resumed run writes them again.

    The validation record of that step is kept only if the checkpoint was saved after it (`validated`).
    Each file is replaced by a copy, so a worker of an earlier round that still has it open cannot add to it.
    Returns the last step that metrics.jsonl has.
    """
    last = 0
    for path in (folder / METRICS, folder / TIMING):
        if not path.exists():
            continue
        with replacing(path) as partial, path.open("rb") as file, partial.open("wb") as kept:
            for line in file:
                match = _KIND_AND_STEP.match(line)
                if not line.endswith(b"\n"):
                    break
                if match and int(match[2] or match[3]) + (match[1] == b"validation" and not validated) > step:
                    break
                if match and match[1] == b"train":
                    last = int(match[2])
                kept.write(line)
    return last
