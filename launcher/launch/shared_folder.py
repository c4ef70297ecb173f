"""Whether a node sees the run folder: its owner writes a random token into it, and the others read it.

With `upload_to`, a node that does not see it gets a folder on its own disk.
"""

import itertools
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from launcher.config.schema import Config
from launcher.errors import Refusal, refusal
from launcher.runs.folder import LOCK, LOGS, NODE_FOLDERS, SHARED_MARKER, lock_folder, make_folder, write_text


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
    fix = "Put run_dir on a disk that all nodes share, under the same path, or add upload_to=URL (not with smoke)."
    raise refusal(f"run_dir={folder}", why, fix)


def sees_run_folder(config: Config, asked: str | None, token: str) -> bool:
    """`asked` is the `run_dir` that this node was given. Raises `Refusal` if it must see the folder, and does not."""
    if config.upload_to and asked not in (None, config.run_dir):
        return False
    try:
        check_marker(Path(str(config.run_dir)), token)
    except Refusal:
        if config.upload_to:
            return False
        raise
    return True


def take_node_folder(run_dir: str) -> Path:
    """A folder for this node's logs and temporary files. It stays locked until this process ends."""
    for number in itertools.count(1):
        folder = Path(run_dir, NODE_FOLDERS, socket.gethostname() + (f"-{number}" if number > 1 else ""))
        make_folder(folder / LOGS)
        try:
            lock_folder(folder)
            return folder
        except Refusal:
            if not os.access(folder / LOCK, os.W_OK):
                raise
    raise AssertionError


def remove_marker(folder: Path) -> None:
    (folder / SHARED_MARKER).unlink(missing_ok=True)
