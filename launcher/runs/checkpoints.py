"""Checkpoint folders: finding, verifying, completing and removing them. Their tensors are not read here."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from launcher.errors import refusal
from launcher.runs.folder import FORMAT, Record, read_json, sync, write_json

MANIFEST = "manifest.json"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, the latest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (folder.iterdir() if folder.is_dir() else ()))
    found = {int(match[1]): folder / match[0] for match in matches if match}
    return dict(sorted(found.items(), reverse=True))


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or re.fullmatch(r"step-\d+", path.name) is not None


def describe_file(path: Path) -> Record:
    digest, size = hashlib.sha256(), 0
    with path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(1 << 22))
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            size += count
    return {"bytes": size, "sha256": digest.hexdigest()}


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint, or None. A newer format is refused."""
    manifest = read_json(checkpoint / MANIFEST)
    files = manifest.get("files")
    if not (files and isinstance(files, dict) and isinstance(manifest.get("step"), int)):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if Path(name).name != name or not (checkpoint / name).is_file():
            return f"{name} is missing"
        if describe_file(checkpoint / name) != expected:
            return f"{name} does not match its checksum"
    return None


def latest_intact(folder: Path, warn: Callable[[str], None]) -> Path | None:
    """The latest checkpoint that is intact, or None if there are no checkpoints. Warns about damaged ones."""
    damaged: list[str] = []
    for checkpoint in list_checkpoints(folder).values():
        damage = find_damage(checkpoint)
        if damage is None:
            for message in damaged:
                warn(f"{message}. Using {checkpoint.name} instead.")
            return checkpoint
        damaged.append(f"The checkpoint {checkpoint} is damaged: {damage}")
    if damaged:
        fix = "Restore one from a copy, or start again in another run_dir."
        raise refusal(f"no checkpoint in {folder} can be used", ".\n  ".join(damaged) + ".", fix)
    return None


def set_aside_later(checkpoint: Path) -> None:
    """Renames the damaged checkpoints that are newer than `checkpoint`, so that their steps can be saved again."""
    for later in list_checkpoints(checkpoint.parent).values():
        if later == checkpoint:
            return
        later.rename(later.with_name(f"damaged-{later.name}-{uuid.uuid4().hex[:6]}"))


def partial_name(step: int) -> str:
    return f".partial-{step}-{uuid.uuid4().hex[:8]}"


def complete(partial: Path, step: int, files: Record, facts: Record) -> None:
    """Turns a partial folder into a checkpoint: writes its manifest and renames it. Its files must be on disk."""
    write_json(partial / MANIFEST, {"format": FORMAT, "step": step, **facts, "files": files})
    sync(partial)
    partial.rename(partial.with_name(f"step-{step}"))
    sync(partial.parent)


def prune(folder: Path, keep: int, best: int | None) -> None:
    for step, checkpoint in list(list_checkpoints(folder).items())[keep:]:
        if step != best:
            # Rename it first, or a half-removed checkpoint would look damaged.
            shutil.rmtree(checkpoint.rename(folder / partial_name(step)), ignore_errors=True)


def remove_partial(folder: Path) -> None:
    for partial in folder.glob(".partial-*"):
        shutil.rmtree(partial, ignore_errors=True)
