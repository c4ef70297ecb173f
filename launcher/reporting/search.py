"""Finding the runs and sweeps below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.runs.folder import CHECKPOINTS, CONFIG, EVENTS, LOGS, MEDIA, METRICS, OWNER, SUMMARY, SWEEP

_RECORDS = {METRICS, EVENTS, SUMMARY}
_PARTS_OF_A_RUN = {CHECKPOINTS, LOGS, MEDIA, "wandb", "mlruns"}
_NEVER_RUNS = {"site-packages", "node_modules", "__pycache__"}
# These are often links to a larger disk. Other links may lead to a dataset of millions of files.
_FOLLOWED_LINKS = {"outputs", "multirun"}


def runs_and_sweeps(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each one once, `root` too, with whether it is a sweep. Hidden and unreadable folders are left out."""
    seen: set[tuple[int, int]] = set()
    folders, links = [root], list[Path]()
    while folders or links:  # A run keeps its own name, although a link leads to it too.
        is_link, folder = (False, folders.pop()) if folders else (True, links.pop())
        try:
            facts = folder.stat()
            if (identity := (facts.st_dev, facts.st_ino)) in seen:
                continue
            seen.add(identity)
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:
            continue
        # Many projects have a config.yaml, so that alone makes no run.
        is_run = not _RECORDS.isdisjoint(entries) or {CONFIG, OWNER} <= entries.keys()
        if is_run or SWEEP in entries:
            yield folder, SWEEP in entries
        if is_link and not (SWEEP in entries or folder.name in _FOLLOWED_LINKS):
            continue
        for name in entries.keys() - _NEVER_RUNS - (_PARTS_OF_A_RUN if is_run else set()):
            if not name.startswith(".") and (entries[name].is_symlink() or entries[name].is_dir()):
                (links if entries[name].is_symlink() else folders).append(folder / name)


def name_below(root: Path, folder: Path) -> str:
    return Path(os.path.abspath(root)).name if folder == root else str(folder.relative_to(root))
