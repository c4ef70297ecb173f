"""Checkpoint folders: finding, verifying, completing and removing them. Their tensors are not read here."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from launcher.errors import refusal
from launcher.os_errors import refusing_os_errors
from launcher.runs.folder import CHECKPOINTS, FORMAT, MODEL, MODEL_STEP, SUMMARY, Record, read_json, sync, write_json

MANIFEST = "manifest.json"
# A checkpoint has this suffix for the moment in which a new save of the same step takes its place.
_OLD = ".old"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, the latest first."""
    # In this order, `step-N` comes after `step-N.old`, and so replaces it.
    paths = sorted(folder.iterdir(), reverse=True) if folder.is_dir() else ()
    matches = (re.fullmatch(rf"step-(\d+)({re.escape(_OLD)})?", path.name) for path in paths)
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


@refusing_os_errors()
def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint, or None. A newer format is refused, and so is an unreadable file."""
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
    """Turns a partial folder into a checkpoint: writes its manifest and renames it. Its files must be on disk.

    It replaces an earlier save of that step. At every moment, `list_checkpoints` finds one of the two.
    """
    write_json(partial / MANIFEST, {"format": FORMAT, "step": step, **facts, "files": files})
    sync(partial)
    final = partial.with_name(f"step-{step}")
    old = final.rename(final.with_suffix(_OLD)) if final.exists() else None
    partial.rename(final)
    sync(partial.parent)
    if old:
        _remove(old)


def best_steps(manifest: Record) -> list[int]:
    """The steps whose checkpoints are the best by the objective, or by one that the run had earlier."""
    earlier = manifest.get("earlier_best_steps")
    steps = [manifest.get("best_step"), *(earlier if isinstance(earlier, list) else ())]
    return [step for step in steps if isinstance(step, int)]


def prune(folder: Path, keep: int, best: Collection[int]) -> None:
    for step, checkpoint in list(list_checkpoints(folder).items())[keep:]:
        if step not in best:
            _remove(checkpoint)


def clean_up(folder: Path) -> None:
    """Removes what interrupted saves have left."""
    for old in folder.glob(f"step-*{_OLD}"):
        if old.with_suffix("").exists():
            _remove(old)
        else:
            old.rename(old.with_suffix(""))
    for partial in folder.glob(".partial-*"):
        shutil.rmtree(partial, ignore_errors=True)


def _remove(checkpoint: Path) -> None:
    # Rename it first, or a half-removed checkpoint would look damaged.
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(partial_name(0))), ignore_errors=True)


def newest_weights(folder: Path, warn: Callable[[str], None]) -> Path:
    """The file with the newest weights of a run or a checkpoint.

    A run that was extended and then stopped still has the final weights of its earlier end.
    """
    saved, final = list_checkpoints(folder / CHECKPOINTS), folder / MODEL
    if not saved:
        return final
    if final.exists():
        is_completed = read_json(folder / SUMMARY).get("status") == "completed"
        if is_completed or read_json(folder / MODEL_STEP).get("step", -1) >= max(saved):
            return final
    latest = latest_intact(folder / CHECKPOINTS, warn)
    assert latest is not None
    warn(f"{folder} has not reached its end, so these are the weights of its latest checkpoint, {latest.name}.")
    return latest / MODEL
