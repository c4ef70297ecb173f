"""A sweep's folder, and which of the folders in it belongs to which job."""

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.errors import refusal
from launcher.os_errors import refusing_os_errors
from launcher.redaction import hide_override
from launcher.runs import folder as files
from launcher.runs.folder import SWEEP
from launcher.runs.own_files import SWEEP_NAMES, refuse_replacing, was_used
from launcher.runs.ownership import FolderToken
from launcher.runs.sources import edited_files

# sweep.json lists only the latest command's jobs. This file has the subfolders of all commands that used the folder.
_FOLDER_OWNERS = ".cells.json"
# A search's study, unless it has another storage, and the id by which a study knows this folder.
STUDY, SEARCH_ID = "optuna.db", ".search.json"


def identity(overrides: list[str]) -> list[str]:
    """What identifies a job. It keeps its folder when a secret changes, or when pruning is turned on or off."""
    return sorted(hide_override(text) for text in overrides if not re.match(r"\+*prune[.=]", text))


def _edited_since_completed(job: Path) -> list[str]:
    return edited_files(job) if files.read_json(job / files.SUMMARY).get("status") == "completed" else []


class SweepFolder:
    """A sweep's folder, locked until it is closed. A job with the same overrides always gets the same subfolder."""

    @refusing_os_errors()
    def __init__(self, asked: str | None) -> None:
        path = Path(asked).expanduser().absolute() if asked else files.new_folder("multirun")
        self._is_new = not asked or not path.exists()
        if not was_used(path):
            refuse_replacing([path / name for name in SWEEP_NAMES if (path / name).exists()], "hydra.sweep.dir", path)
        if files.holds_run(path) and was_used(path) and not (path / SWEEP).exists():
            raise refusal(f"hydra.sweep.dir={path}", "That folder holds a run.", "Choose another folder.")
        files.make_folder(path)
        files.read_json(path / SWEEP)
        self._lock = files.lock_folder(path)
        self._token = FolderToken.create(path)
        stored = files.read_json(path / _FOLDER_OWNERS).get("folders", {})
        self._owners = {name: identity(overrides) for name, overrides in stored.items()}
        self._taken: set[str] = set()
        # The user's files that have changed since a job was completed, by the job's subfolder.
        self.edited = {name: found for name in self._owners if (found := _edited_since_completed(path / name))}

    @property
    def path(self) -> Path:
        """Where the folder is now, also after it was renamed. Raises `TrainingError` if it is gone."""
        return self._token.locate()

    def choose_name(self, overrides: list[str], default: Callable[[], str]) -> str:
        """The subfolder that the job had before, or else a free one that is named after `default()`."""
        wanted = identity(overrides)
        for name, owner in self._owners.items():
            if owner == wanted and name not in self._taken:
                return name
        first = default()
        names = (first if number == 1 else f"{first}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._owners and not files.holds_run(self.path / name))

    def assign(self, name: str, overrides: list[str]) -> None:
        self._taken.add(name)
        self._owners[name] = identity(overrides)

    def save(self) -> None:
        files.write_json(self.path / _FOLDER_OWNERS, {"format": files.FORMAT, "folders": self._owners})

    def close(self) -> None:
        """Unlocks the folder. If the sweep never started, also removes what was created for it."""
        if (path := self._token.find()) and not (path / SWEEP).exists():
            for name in (files.LOCK, files.OWNER, "multirun.yaml", *([STUDY, SEARCH_ID] if self._is_new else [])):
                (path / name).unlink(missing_ok=True)
            if self._is_new:
                with suppress(OSError):
                    path.rmdir()
        os.close(self._lock)
