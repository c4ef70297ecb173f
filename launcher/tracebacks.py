"""Finding the user's code in a traceback.

This works on the text, because the error of a loader's process has that process's traceback only in its message.
"""

import re
import sysconfig
from pathlib import Path

_FRAME = re.compile(
    r'^  File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?:    (?P<code>.*)\n)?(?:(?:    |  \[).*\n)*', re.M
)
_TRACEBACK = re.compile(rf"(?P<title>^.*Traceback \(most recent call last\):\n)(?:{_FRAME.pattern})+", re.M)
# After these errors of a kernel, the process cannot use its GPU again.
FAILED_KERNEL = re.compile(
    r"CUDA error: (device-side assert triggered|an illegal (memory access|instruction) was encountered"
    r"|misaligned address)"
)
_OWN, _PYTHON = f"{Path(__file__).parent}/", f"{sysconfig.get_path('stdlib')}/"


def _is_installed(file: str) -> bool:
    return re.search(r"/(site|dist)-packages/", file) is not None


def _is_users(frame: re.Match[str]) -> bool:
    """The built-in recipes count as the user's, and so do the libraries that a model or a dataset comes from."""
    file = frame["file"]
    if file.startswith(_OWN):
        return file.startswith(f"{_OWN}recipes/")
    if _is_installed(file):
        return "-packages/torch/" not in file
    return not file.startswith((_PYTHON, "<frozen "))


def has_users_code(text: str) -> bool:
    return any(map(_is_users, _FRAME.finditer(text)))


def from_users_code(text: str) -> str:
    """Each traceback in `text` from its first frame in the user's code. Of one with none, only the error is left."""

    def shorten(found: re.Match[str]) -> str:
        first = next(filter(_is_users, _FRAME.finditer(found[0])), None)
        return found["title"] + found[0][first.start() :] if first else ""

    return _TRACEBACK.sub(shorten, text)


def place_of(text: str) -> str:
    """A line that names the last frame in the user's own files, or else in a library of theirs, or in the launcher."""
    frames = list(_FRAME.finditer(text))
    users = list(filter(_is_users, frames))
    own_files = [frame for frame in users if not _is_installed(frame["file"])]
    if not (found := own_files or users or [frame for frame in frames if frame["file"].startswith(_OWN)] or frames):
        return ""
    outside = "" if users else " outside your code,"
    return f"  That was{outside} at {found[-1]['file']}:{found[-1]['line']}: {found[-1]['code'] or ''}"
