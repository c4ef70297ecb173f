"""Checkpoint folders: finding, verifying, completing and removing them. Their tensors are not read here."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from launcher.errors import refusal
from launcher.os_errors import refusing_os_errors
from launcher.runs.folder import (
    CHECKPOINT_FORMAT,
    CHECKPOINTS,
    MANIFEST,
    MODEL,
    MODEL_STEP,
    SUMMARY,
    Record,
    read_json,
    sync,
    write_json,
)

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


def state_name(rank: int) -> str:
    return f"state-{rank}.safetensors"


def model_shard_name(rank: int) -> str:
    return f"model-{rank}.safetensors"


def weight_files(checkpoint: Path) -> list[Path]:
    """The one file with a checkpoint's weights, or the files with their shards in the order of the ranks."""
    manifest = read_json(checkpoint / MANIFEST)
    names = map(model_shard_name, range(manifest.get("world_size", 0)))
    return [checkpoint / name for name in names if name in manifest.get("files", ())] or [checkpoint / MODEL]


def describe_file(path: Path) -> Record:
    digest, size = hashlib.sha256(), 0
    with path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(1 << 22))
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            size += count
    return {"bytes": size, "sha256": digest.hexdigest()}


def writer_of(name: str) -> int:
    """The rank that writes the file of this name in a checkpoint."""
    match = re.fullmatch(r"(?:state|model)-(\d+)\.safetensors", name)
    return int(match[1]) if match else 0


@refusing_os_errors()
def find_damage(checkpoint: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with the checkpoint, or None. A newer format is refused, and so is an unreadable file.

    Several `ranks` can share the work. Each then checks the files that it has written, or its share of them.
    """
    manifest = read_json(checkpoint / MANIFEST)
    files = manifest.get("files")
    has_numbers = all(isinstance(manifest.get(key), int) for key in ("step", "world_size"))
    if not (files and isinstance(files, dict) and has_numbers):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if writer_of(name) % ranks != rank:
            continue
        if Path(name).name != name or not (checkpoint / name).is_file():
            return f"{name} is missing"
        if describe_file(checkpoint / name) != expected:
            return f"{name} does not match its checksum"
    return None


def latest_intact(folder: Path, warn: Callable[[str], None]) -> Path | None:
    """The latest checkpoint that is intact, or None if there are no checkpoints. Warns about damaged ones."""
    return first_intact(list(list_checkpoints(folder).values()), warn, find_damage)


def first_intact(
    candidates: Sequence[Path], warn: Callable[[str], None], damage_of: Callable[[Path], str | None]
) -> Path | None:
    damaged: list[str] = []
    for checkpoint in candidates:
        damage = damage_of(checkpoint)
        if damage is None:
            for message in damaged:
                warn(f"{message}. Using {checkpoint.name} instead.")
            return checkpoint
        damaged.append(f"The checkpoint {checkpoint} is damaged: {damage}")
    if damaged:
        fix = "Restore one from a copy, or start again in another run_dir."
        raise refusal(f"no checkpoint in {candidates[0].parent} can be used", ".\n  ".join(damaged) + ".", fix)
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
    write_json(partial / MANIFEST, {"format": CHECKPOINT_FORMAT, "step": step, **facts, "files": files})
    sync(partial)
    final = partial.with_name(f"step-{step}")
    old = final.rename(final.with_suffix(_OLD)) if final.exists() else None
    partial.rename(final)
    sync(partial.parent)
    if old:
        _remove(old)


def kept_steps(manifest: Record) -> list[int]:
    """The steps whose checkpoints are kept: the best by each objective that the run has had, and before spikes."""
    lists = (manifest.get(key) for key in ("earlier_best_steps", "steps_before_spikes"))
    steps = [manifest.get("best_step"), *(step for each in lists if isinstance(each, list) for step in each)]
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
    """The file with the newest weights of a run or a checkpoint, or the checkpoint's folder if they are in shards.

    A run that was extended and then stopped still has the final weights of its earlier end.
    """
    saved, final = list_checkpoints(folder / CHECKPOINTS), folder / MODEL
    if not saved:
        return _weights_of(folder)
    if final.exists():
        is_completed = read_json(folder / SUMMARY).get("status") == "completed"
        if is_completed or read_json(folder / MODEL_STEP).get("step", -1) >= max(saved):
            return final
    latest = latest_intact(folder / CHECKPOINTS, warn)
    assert latest is not None
    warn(f"{folder} has not reached its end, so these are the weights of its latest checkpoint, {latest.name}.")
    return _weights_of(latest)


def _weights_of(checkpoint: Path) -> Path:
    return checkpoint if (checkpoint / model_shard_name(0)).exists() else checkpoint / MODEL
