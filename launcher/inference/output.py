"""The file that `--out` names. It is replaced in one operation, and only by a complete result."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.config.compose.completion import require_local
from launcher.errors import refusal
from launcher.runs import folder as files

_RUN_FILES = (
    *(files.CONFIG, files.SUMMARY, files.MODEL, files.BEST, files.METRICS, files.TIMING, files.EVENTS),
    *(files.REPORT, files.SOURCES, files.CHECKPOINTS, files.LOGS),
)


def check_output(out: str | os.PathLike[str], run: Path | None = None) -> Path:
    """The real path of `out`, whose folder is made. One that cannot be written is refused before any work is done."""
    require_local("--out", out)
    given, what = Path(out).expanduser(), f"--out {out}"
    path = Path(os.path.realpath(given))
    try:
        if given.exists() and not given.is_file():
            raise refusal(what, "That is a folder or a device, and not an ordinary file.", "Give the name of a file.")
        if run and any(path.is_relative_to(run.resolve() / name) for name in _RUN_FILES):
            raise refusal(what, "That belongs to the run's own files.", "Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise refusal(what, f"It cannot be written: {error.strerror}.", "Choose another place.") from None
    return path


@contextmanager
def replacing_output(path: Path) -> Iterator[Path]:
    """Yields a temporary path. Its name is unique, since several commands may have the same `--out`."""
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with files.writing(path):
            if path.exists():
                shutil.copymode(path, partial)
            files.sync(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
