"""Symbolic links in a run folder. In someone else's folder, they could lead to any file of the user."""

import os
from collections.abc import Callable
from pathlib import Path

from launcher.runs.folder import CONFIG, EVENTS, LOGGED, LOGS, MEDIA, METRICS, SUMMARY, TIMING, writing

_WRITTEN_IN_PLACE = (METRICS, TIMING, EVENTS, LOGGED, MEDIA, LOGS, f"{LOGS}/*", "profile", "profile/*")


def leads_out(path: Path, folder: Path) -> bool:
    """Whether `path`, which is in `folder`, is reached through a link to a place outside it."""
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def links_out_of(folder: Path) -> list[str]:
    """The names of the files that a report would read, if they did not lead out of the folder."""
    paths = [
        *(folder / name for name in (CONFIG, SUMMARY, METRICS, TIMING, EVENTS, LOGGED, MEDIA)),
        *folder.glob(f"{LOGS}/*.log"),
    ]
    return [str(path.relative_to(folder)) for path in paths if leads_out(path, folder)]


def remove_links(folder: Path, warn: Callable[[str], None]) -> None:
    """Removes the links through which a run would write. The files that they lead to stay as they are."""
    for pattern in _WRITTEN_IN_PLACE:
        for path in folder.glob(pattern) if "*" in pattern else [folder / pattern]:
            if path.is_symlink():
                warn(f"{path} was a link to {str(path.readlink())!r}. A run follows no such link, so it is removed.")
                with writing(path):
                    path.unlink()
