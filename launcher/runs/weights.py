"""Which file has a run's best or last weights. The tensors are not read here."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher.config.schema import MAX_NODES, MAX_SLOTS
from launcher.errors import Refusal, refusal
from launcher.os_errors import refusing_os_errors
from launcher.runs.checkpoints import find_damage, is_checkpoint, latest_intact, list_checkpoints
from launcher.runs.folder import BEST, CHECKPOINTS, MANIFEST, MODEL, MODEL_STEP, SUMMARY, read_json


@dataclass(frozen=True)
class ChosenWeights:
    """The weights of one step of a run. At least one of `file` and `checkpoint` is there."""

    run: Path
    step: int | None  # None if the run's records are gone
    file: Path | None  # has the weights that validation uses, so the EMA if there is one
    checkpoint: Path | None  # of the same step; it also has the state that is no weight
    version: tuple[int, int] | None = None  # of `file` when it was chosen, since a running job may replace it


def best_header(step: int) -> dict[str, str]:
    """The metadata of best.safetensors. It names the step, so weights and step are replaced in one operation."""
    return {"format": "pt", "step": str(step)}


def step_of_best(folder: Path) -> int | None:
    """The step of the run's best weights. None if it has no such file, or one that is damaged or cut short."""
    try:
        with (folder / BEST).open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
            header = json.loads(file.read(length)) if length < size else {}
        step = int(header.pop("__metadata__")["step"])
        end = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        return step if 8 + length + end == size else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def version_of(file: Path) -> tuple[int, int] | None:
    """Changes when the file is replaced. None if it does not exist."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


@refusing_os_errors()
def choose_weights(run: Path, which: str, warn: Callable[[str], None]) -> ChosenWeights:
    """`which` is "best" or "last". `run` is a run's folder or a checkpoint. Neither stands in for the other."""
    if is_checkpoint(run):
        if which == "best":
            why = "That is one checkpoint, which has only the weights of its own step."
            raise refusal(f"the best weights of {run}", why, "Add --weights last, or give the run's folder.")
        return ChosenWeights(run, read_json(run / MANIFEST).get("step"), None, _intact(run))
    saved = list_checkpoints(run / CHECKPOINTS)
    if not (saved or (run / MODEL).exists() or (run / BEST).exists()):
        why = f"It has no {MODEL}, no {BEST} and no checkpoint."
        raise refusal(f"{run} has no weights", why, "Train or resume it first, or give another run's folder.")
    return _best(run, saved, warn) if which == "best" else _last(run, saved, warn)


def _best(run: Path, saved: dict[int, Path], warn: Callable[[str], None]) -> ChosenWeights:
    if version := version_of(run / BEST):
        if (step := step_of_best(run)) is None:
            with (run / BEST).open("rb"):  # A file that may not be read gets its own message.
                fix = "Resume the run, which writes it again from a checkpoint. Or add --weights last."
                raise refusal(f"{run / BEST} is damaged", "Its header does not fit its contents.", fix)
        return ChosenWeights(run, step, run / BEST, _of_step(saved, step, warn), version)
    # A run of an earlier release has no such file, but it has kept the checkpoint of its best step.
    latest = latest_intact(run / CHECKPOINTS, warn)
    step = read_json(latest / MANIFEST).get("best_step") if latest else None
    if step not in saved:
        raise _no_best(run, step)
    return ChosenWeights(run, step, None, _intact(saved[step]))


def _no_best(run: Path, step: int | None) -> Refusal:
    why = f"It has no {BEST}. A run has one once a validation has given a finite value of objective.metric."
    if step is not None:
        why = f"It has no {BEST}, and the checkpoint of its best step, {step}, is gone."
    return refusal(f"{run} has no best weights", why, "Add --weights last to use its last weights.")


def _last(run: Path, saved: dict[int, Path], warn: Callable[[str], None]) -> ChosenWeights:
    version, summary = version_of(run / MODEL), read_json(run / SUMMARY)
    is_completed = summary.get("status") == "completed"
    step = summary.get("steps") if is_completed else read_json(run / MODEL_STEP).get("step")
    # A run that was extended and then stopped still has the final weights of its earlier end.
    if version and (is_completed or not saved or (step or 0) >= max(saved)):
        return ChosenWeights(run, step, run / MODEL, _of_step(saved, step, warn), version)
    latest = latest_intact(run / CHECKPOINTS, warn)
    if latest is None:
        raise refusal(f"{run} has no last weights", f"It has no {MODEL} and no checkpoint.", "Use --weights best.")
    warn(f"{run} has no final weights, so these are the weights of its latest checkpoint, {latest.name}.")
    return ChosenWeights(run, read_json(latest / MANIFEST)["step"], None, latest)


def _of_step(saved: dict[int, Path], step: int | None, warn: Callable[[str], None]) -> Path | None:
    checkpoint = saved.get(step or 0)
    # Only the state of rank 0 is read from it.
    if checkpoint and (damage := find_damage(checkpoint, rank=0, ranks=MAX_NODES * MAX_SLOTS)):
        warn(f"The checkpoint {checkpoint} is damaged: {damage}. Only the weights are loaded, and no other state.")
        return None
    return checkpoint


def _intact(checkpoint: Path) -> Path:
    if damage := find_damage(checkpoint):
        raise refusal(f"the checkpoint {checkpoint} is damaged", f"{damage}.", "Restore it from a copy.")
    return checkpoint
