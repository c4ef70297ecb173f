"""The proof that a process may still write to its run folder.

A path is no proof. The folder may have been renamed, and another run may have its old name. Or the writer may be a
worker that was frozen, and that its job has replaced. So the file `.owner` holds the text `LAUNCH.ROUND`. The launcher
writes `LAUNCH` when it locks the folder, and the agent writes a new `ROUND` each time that it starts workers. The
launcher's token is `LAUNCH`, and a worker's token is the whole text.

Appending a record needs no proof, so a step pays nothing. It goes through a descriptor that was opened with a proof,
and each start replaces the record files with new ones (see `cut_records`).
"""

import os
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from launcher.errors import TrainingError
from launcher.runs.folder import OWNER, write_text

# The environment variable in which a worker gets its token.
TOKEN_VARIABLE = "LAUNCHER_FOLDER_TOKEN"


class FolderToken:
    """The right to write to a run folder. Get the path from `locate()` right before each write or delete."""

    def __init__(self, folder: Path, value: str) -> None:
        self._folder, self.value = folder, value
        # An open descriptor stays with the folder when the folder is renamed.
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            weakref.finalize(self, os.close, self._fd)

    @classmethod
    def create(cls, folder: Path) -> "FolderToken":
        """For the launcher that holds the folder's lock. All earlier tokens stop being valid."""
        value = uuid.uuid4().hex
        write_text(folder / OWNER, value)
        return cls(folder, value)

    @classmethod
    def of_worker(cls, folder: Path) -> "FolderToken":
        return cls(folder, os.environ[TOKEN_VARIABLE])

    def start_round(self) -> str:
        """The token for a new round's workers. The tokens of earlier rounds stop being valid."""
        value = f"{self.value}.{uuid.uuid4().hex}"
        write_text(self.locate() / OWNER, value)
        return value

    def end_round(self) -> None:
        """Makes the token of the last round invalid. This works on a full disk too."""
        if folder := self.find():
            with suppress(OSError):
                os.truncate(folder / OWNER, len(self.value))

    def find(self) -> Path | None:
        """Where the folder is now, or None if this token is no longer valid."""
        if self._is_valid_in(self._folder):
            return self._folder
        with suppress(OSError):
            # Listing the folder makes the client of a network file system drop what it has cached.
            os.listdir(self._folder)
            if self._is_valid_in(self._folder):
                return self._folder
        with suppress(OSError):
            renamed = Path(os.readlink(f"/proc/self/fd/{self._fd}"))
            if self._is_valid_in(renamed):
                self._folder = renamed
                return renamed
        return None

    def locate(self) -> Path:
        """Where the folder is now. Raises `TrainingError` if this token is no longer valid."""
        if folder := self.find():
            return folder
        raise TrainingError(
            f"{self._folder} no longer belongs to this run, so nothing more is written there.\n"
            "  The folder was removed or moved, or newer workers have taken it over."
        )

    def _is_valid_in(self, folder: Path) -> bool:
        try:
            return (folder / OWNER).read_bytes().startswith(self.value.encode())
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise TrainingError(f"Cannot read {folder / OWNER}: {error.strerror}.") from None
