"""A run in a store. It has the layout of a run folder, but a checkpoint there counts only once it has its manifest."""

import hashlib
import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from launcher.config.secrets import SECRETS_FILE
from launcher.object_store import Store
from launcher.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    LOCK,
    MANIFEST,
    METRICS,
    NODE_FOLDERS,
    OWNER,
    SHARED_MARKER,
    UPLOAD,
    Record,
)
from launcher.runs.own_files import RECORD

_CHECKPOINT_FILE = re.compile(rf"{CHECKPOINTS}/(step-(\d+)(?:\.old)?)/(.+)")
_NEVER_COPIED = (SECRETS_FILE, LOCK, OWNER, SHARED_MARKER, UPLOAD, RECORD, "..")


@dataclass(frozen=True)
class StoredCheckpoint:
    """What a store has of one checkpoint. `sizes` are those of the files that are there."""

    name: str
    step: int
    manifest: Record
    sizes: dict[str, int]

    def path(self, file: str) -> str:
        return f"{CHECKPOINTS}/{self.name}/{file}"

    @property
    def damage(self) -> str | None:
        """What a listing shows to be wrong, or None. Only a download can compare the checksums."""
        files = self.manifest.get("files")
        if MANIFEST not in self.sizes:
            return "its upload did not finish"
        if not (files and isinstance(files, dict) and all(isinstance(each, dict) for each in files.values())):
            return f"{MANIFEST} is unreadable"
        for name, expected in files.items():
            if self.sizes.get(name) != expected.get("bytes") or not is_copied(name):
                return f"{name} is missing or has the wrong size"
        return None


def is_copied(name: str) -> bool:
    """Whether a file may go to or come from a store. `name` is relative to its folder, and must stay inside it."""
    path = PurePosixPath(name)
    is_temporary = path.name.startswith(".") and path.name.endswith(".partial")
    return not (path.is_absolute() or is_temporary or any(part in _NEVER_COPIED for part in path.parts))


def is_result(name: str) -> bool:
    """Whether it is one of the files beside the checkpoints: the config, records, logs, weights and exports."""
    return is_copied(name) and PurePosixPath(name).parts[:1] not in ((CHECKPOINTS,), (NODE_FOLDERS,))


def read_owner(store: Store) -> Record:
    """The id of the `run` whose files the store has, and of the `launch` that last wrote them. Empty if it has none."""
    if owner := _parse(store.read(UPLOAD)):
        return owner
    if store.is_empty():
        return {}
    # Another tool has copied a run folder here, or the files are not a run at all.
    config = store.read(CONFIG)
    return {"run": config and hashlib.sha256(config).hexdigest()}


def stored_checkpoints(store: Store, sizes: dict[str, int]) -> list[StoredCheckpoint]:
    """The checkpoints in the listing `sizes`, the latest first. Those that are damaged or not finished are included."""
    folders: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for path, size in sizes.items():
        if match := _CHECKPOINT_FILE.fullmatch(path):
            folders[-int(match[2]), match[1]][match[3]] = size
    found = []
    for (step, name), files in sorted(folders.items()):
        manifest = _parse(store.read(f"{CHECKPOINTS}/{name}/{MANIFEST}")) if MANIFEST in files else {}
        found.append(StoredCheckpoint(name, -step, manifest, files))
    return found


def differing_step(store: Store, folder: Path, manifests: dict[int, Record]) -> int | None:
    """None if one copy of the run continues the other. `manifests` are those of the folder's checkpoints, by step.

    Otherwise the last step that both have saved. A step's loss depends on all steps before it, so its record tells.
    """
    stored = {each.step: each.manifest for each in stored_checkpoints(store, store.sizes()) if not each.damage}
    if not (stored and manifests and (folder / METRICS).is_file()):
        return None
    step = min(max(stored), max(manifests))
    if stored.get(step) == manifests.get(step):
        return None
    line = re.compile(rb'^\{"kind": "train", "step": %d,.*\n' % step, re.M)
    theirs, ours = line.search(store.read(METRICS) or b""), line.search((folder / METRICS).read_bytes())
    return step if theirs and ours and theirs[0] != ours[0] else None


def remove_checkpoint(store: Store, checkpoint: StoredCheckpoint) -> None:
    """The manifest goes first, so that the rest no longer counts."""
    for name in sorted(checkpoint.sizes, key=lambda name: name != MANIFEST):
        store.remove(checkpoint.path(name))


def _parse(text: bytes | None) -> Record:
    with suppress(ValueError):
        if isinstance(value := json.loads(text or b"{}"), dict):
            return value
    return {}
