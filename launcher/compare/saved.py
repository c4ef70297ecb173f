"""A baseline on disk, to compare against on another machine or at another commit."""

from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError

from launcher.compare.snapshot import Snapshot
from launcher.config.schema import Config
from launcher.config.secrets import restore_typed_secrets, stored_values
from launcher.config.typed import build_config
from launcher.errors import refusal
from launcher.runs.folder import FORMAT, make_folder, read_json, replacing, write_json
from launcher.runs.secrets_file import save_typed_secrets

_INDEX = "comparison.json"


class BaselineWriter:
    """Saves a baseline's steps. The index is written last, so that an interrupted save never looks complete."""

    def __init__(self, folder: Path) -> None:
        if folder.is_dir() and any(folder.iterdir()):
            raise refusal(f"--save {folder}", "That folder is not empty.", "Choose another, or remove it.")
        self._folder, self._steps = folder, 0

    def add(self, snapshot: Snapshot) -> None:
        make_folder(self._folder)
        with replacing(self._folder / f"step-{snapshot.step}.safetensors") as partial:
            partial.write_bytes(snapshot.to_bytes())
        self._steps = snapshot.step

    def finish(self, name: str, config: Config) -> None:
        index = {
            "format": FORMAT,
            "name": name,
            "steps": self._steps,
            "config": stored_values(asdict(config)),
            "same_draws": True,
        }
        save_typed_secrets(self._folder, config)
        write_json(self._folder / _INDEX, index)


class SavedBaseline:
    """A baseline that `compare --save` wrote, read one step at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder, index = folder, read_json(folder / _INDEX)
        if not (isinstance(index.get("steps"), int) and isinstance(index.get("config"), dict)):
            why = f"It has no readable {_INDEX}."
            raise refusal(f"--against {folder}", why, "Give a folder that `compare --save` has finished writing.")
        self.name, self.steps = f"{index.get('name')} (saved)", index["steps"]
        self.config = build_config(restore_typed_secrets(index["config"], [folder]))[0]
        # A baseline without this field drew its random numbers with torch's own kernels.
        self.same_draws = bool(index.get("same_draws"))

    def snapshot(self, step: int) -> Snapshot | None:
        path = self._folder / f"step-{step}.safetensors"
        try:
            return Snapshot.from_bytes(path.read_bytes()) if step <= self.steps else None
        except (OSError, SafetensorError, KeyError, ValueError):
            raise refusal(f"{path} cannot be read", "It is missing or damaged.", "Save the baseline again.") from None
