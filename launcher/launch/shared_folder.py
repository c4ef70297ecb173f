"""Checking that all nodes see the same run folder: one writes a random token into it, and the others read it."""

import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from launcher.errors import refusal
from launcher.runs.folder import SHARED_MARKER, write_text


def write_marker(folder: Path) -> str:
    """Returns the token for `check_marker`."""
    token = uuid.uuid4().hex
    write_text(folder / SHARED_MARKER, token)
    return token


def check_marker(folder: Path, token: str) -> None:
    """Raises `Refusal` unless this node sees the token in the folder, and can write there."""
    for _ in range(10):
        # Listing the folder makes the client of a network file system refresh its cache.
        with suppress(OSError):
            is_there = SHARED_MARKER in os.listdir(folder) and (folder / SHARED_MARKER).read_text() == token
            if is_there and os.access(folder, os.W_OK):
                return
        time.sleep(0.3)
    why = f"The node {socket.gethostname()} cannot write to the folder that the first node made there."
    raise refusal(f"run_dir={folder}", why, "Put run_dir on a disk that all nodes share, under the same path.")


def remove_marker(folder: Path) -> None:
    (folder / SHARED_MARKER).unlink(missing_ok=True)
