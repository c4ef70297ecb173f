"""The file that `--out` names. It is no input and no file of a run, and only a complete result replaces it."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from launcher.config.compose.completion import require_local
from launcher.config.schema import flatten
from launcher.errors import refusal
from launcher.os_errors import refusing_os_errors
from launcher.runs import folder as files
from launcher.runs import own_files

# The folders under these keys are no inputs as a whole.
_NO_INPUTS = ("python_path", "run_dir", "resume")
_PAGE_START = (
    b'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    b'<meta name="viewport" content="width=device-width,initial-scale=1"><meta http-equiv="Content-Security-Policy"'
)


def check_output(out: str | os.PathLike[str], *configs: dict[str, Any]) -> Path:
    """The real path of `out`, whose folder is made. Refuses it before any work is done. `configs` name the inputs."""
    require_local("--out", out)
    given, what = Path(out).expanduser(), f"--out {out}"
    path = Path(os.path.realpath(given))
    try:
        if given.exists() and not given.is_file():
            raise refusal(what, "That is a folder or a device, and not an ordinary file.", "Give the name of a file.")
        if why := _why_kept(path, configs) or _why_kept(given.absolute(), ()):
            raise refusal(what, why, "Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise refusal(what, f"It cannot be written: {error.strerror}.", "Choose another place.") from None
    return path


@refusing_os_errors()
def check_page(path: Path, flag: str) -> None:
    """For an HTML page, which replaces only an earlier page of the launcher."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(len(_PAGE_START))
        why = None if _PAGE_START.startswith(start) else "That file exists, and is no page that the launcher wrote."
    else:
        why = None if path.name == files.REPORT else _why_kept(Path(os.path.realpath(path)), ())
    if why:
        raise refusal(f"{flag} {path}", why, f"Choose another name with {flag}.")


def _why_kept(path: Path, configs: tuple[dict[str, Any], ...]) -> str | None:
    for folder in path.parents:
        name = str(path.relative_to(folder))
        if not (os.access(folder, os.R_OK) and own_files.was_used(folder)):
            continue
        is_sweeps = (folder / files.SWEEP).exists() and (
            name in own_files.SWEEP_NAMES or name.startswith((".", "optuna.db"))
        )
        if own_files.is_launchers(name) or is_sweeps or (path.exists() and name in own_files.made_files(folder)):
            return "That belongs to the run's own files."
    if path.exists() and path.suffix == ".py":
        return "That is a file of your code."
    for config in configs if path.exists() else ():
        for key, value in flatten(config).items():
            if key not in _NO_INPUTS and _names_file(value, path):
                return f"That is an input of the job, which has it in {key}."
    return None


def _names_file(value: Any, file: Path) -> bool:
    """Whether a config's value is the file's path, a pattern for it, or a folder of data that has it."""
    if isinstance(value, list | dict):
        return any(_names_file(item, file) for item in (value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or not value or "\0" in value:
        return False
    path = Path(os.path.realpath(os.path.expanduser(value)))
    return (file.is_relative_to(path) and not Path.cwd().is_relative_to(path)) or file.match(str(path))


_unread: set[str] = set()


def refuse_reading(out: str | os.PathLike[str] | None) -> None:
    """From now on, this process may not open the existing file `out`. That finds the inputs that no config names."""
    if out is not None and os.path.isfile(path := os.path.realpath(os.path.expanduser(out))):
        _unread.add(path)
        _watch_files()


@contextmanager
def refusing_to_read(out: str | os.PathLike[str] | None) -> Iterator[None]:
    refuse_reading(out)
    try:
        yield
    finally:
        _unread.clear()


@cache
def _watch_files() -> None:
    def check(event: str, arguments: tuple[Any, ...]) -> None:
        is_watched = event == "open" and _unread and not isinstance(arguments[0], int)
        if is_watched and (path := os.path.realpath(os.fsdecode(arguments[0]))) in _unread:
            raise refusal(f"--out {path}", "That is an input: the job reads it.", "Choose another name.")

    sys.addaudithook(check)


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
