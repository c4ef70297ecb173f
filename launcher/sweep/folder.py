"""A sweep's folder, and which of the folders in it belongs to which cell."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.errors import refusal
from launcher.runs import folder as files
from launcher.sweep.results import SWEEP

# sweep.json lists the latest command's cells only. This remembers those of all the commands that used the folder.
_CELLS = ".cells.json"


class SweepFolder:
    """Locked until it is closed. A cell that comes again gets the folder that it had, wherever it now stands."""

    def __init__(self, asked: str | None) -> None:
        self.path = Path(asked).expanduser().absolute() if asked else files.new_folder("multirun")
        self._is_ours = not asked or not self.path.exists()
        if files.holds_run(self.path) and not (self.path / SWEEP).exists():
            raise refusal(f"hydra.sweep.dir={self.path}", "That folder holds a run.", "Choose another folder.")
        files.make_folder(self.path)
        files.read_json(self.path / SWEEP)
        self._lock = files.lock_folder(self.path)
        self._owners: dict[str, list[str]] = files.read_json(self.path / _CELLS).get("folders", {})
        self._taken: set[str] = set()

    def propose(self, overrides: list[str], usual: Callable[[], str]) -> str:
        for name, owner in self._owners.items():
            if name not in self._taken and owner == sorted(overrides):
                return name
        first = usual()
        names = (first if more == 1 else f"{first}-{more}" for more in itertools.count(1))
        return next(name for name in names if name not in self._owners and not files.holds_run(self.path / name))

    def assign(self, name: str, overrides: list[str]) -> None:
        self._taken.add(name)
        self._owners[name] = sorted(overrides)

    def save(self) -> None:
        files.write_json(self.path / _CELLS, {"format": files.FORMAT, "folders": self._owners})

    def close(self) -> None:
        """A sweep that never began leaves nothing behind."""
        if not (self.path / SWEEP).exists():
            for name in (files.LOCK, "multirun.yaml"):
                (self.path / name).unlink(missing_ok=True)
            if self._is_ours:
                with suppress(OSError):
                    self.path.rmdir()
        os.close(self._lock)
