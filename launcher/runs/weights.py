"""Which file has a run's best or last weights. The tensors are not read here."""

import json
import math
import os
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.config.schema import MAX_NODES, MAX_SLOTS
from launcher.errors import Refusal, refusal
from launcher.os_errors import refusing_os_errors
from launcher.runs.checkpoints import find_damage, is_checkpoint, latest_intact, list_checkpoints
from launcher.runs.folder import BEST, CHECKPOINTS, MANIFEST, MODEL, MODEL_STEP, SUMMARY, is_in_use, read_json

_ATTEMPTS = 20


@dataclass(frozen=True)
class ChosenWeights:
    """The weights of one step of a run. At least one of `file` and `checkpoint` is there."""

    run: Path
    step: int | None  # None if the run's records are gone
    file: Path | None  # has the weights that validation uses, so the EMA if there is one
    checkpoint: Path | None  # of the same step; it also has the state that is no weight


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


class HeldFiles:
    """Keeps files of a running job readable, also after the job has replaced or removed them."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.close = weakref.finalize(self, self._stack.close)

    def view_of(self, run: Path) -> Path:
        """A folder like the run's, with the weights and the checkpoints that it has now."""
        view = Path(self._stack.enter_context(TemporaryDirectory(prefix="amp-launcher-")))
        if is_checkpoint(run):
            return view / run.name if self._hold_checkpoint(run, view) else run
        # A file's step is written after it, and a checkpoint after the best weights.
        for name in (SUMMARY, MODEL_STEP, MODEL, BEST):
            with suppress(FileNotFoundError):
                self._hold(run / name, view / name)
        for _ in range(_ATTEMPTS):
            saved = list_checkpoints(run / CHECKPOINTS)
            latest = list(saved.values())[:2]
            best = {step_of_best(view), *(read_json(path / MANIFEST).get("best_step") for path in latest)}
            wanted = [path for step, path in saved.items() if path in latest or step in best]
            if all(self._hold_checkpoint(path, view / CHECKPOINTS) for path in wanted):
                break
        return view

    def _hold_checkpoint(self, checkpoint: Path, parent: Path) -> bool:
        """False if the job has removed it, or saved it again, meanwhile."""
        if (target := parent / checkpoint.name).exists():
            return True
        target.mkdir(parents=True)
        with suppress(FileNotFoundError):
            before = checkpoint.stat().st_ino
            for file in list(checkpoint.iterdir()):
                self._hold(file, target / file.name)
            if checkpoint.stat().st_ino == before:
                return True
        shutil.rmtree(target)
        return False

    def _hold(self, file: Path, link: Path) -> None:
        try:
            os.link(file, link)
        except OSError:  # It is on another disk, or belongs to another user.
            opened = self._stack.enter_context(file.open("rb"))
            if (handle := Path(f"/proc/{os.getpid()}/fd/{opened.fileno()}")).exists():
                link.symlink_to(handle)
            else:
                shutil.copyfile(file, link)


@refusing_os_errors()
def choose_weights(run: Path, which: str, warn: Callable[[str], None], held: HeldFiles) -> ChosenWeights:
    """`which` is "best" or "last". `run` is a run's folder or a checkpoint. Neither stands in for the other."""
    is_live = is_in_use(run.parents[1] if run.parent.name == CHECKPOINTS else run)
    view = held.view_of(run) if is_live else run
    if is_checkpoint(run):
        if which == "best":
            why = "That is one checkpoint, which has only the weights of its own step."
            raise refusal(f"the best weights of {run}", why, "Add --weights last, or give the run's folder.")
        return ChosenWeights(run, read_json(view / MANIFEST).get("step"), None, _intact(view))
    saved = list_checkpoints(view / CHECKPOINTS)
    if not (saved or (view / MODEL).exists() or (view / BEST).exists()):
        why = f"It has no {MODEL}, no {BEST} and no checkpoint."
        raise refusal(f"{run} has no weights", why, "Train or resume it first, or give another run's folder.")
    return _best(run, view, saved, warn) if which == "best" else _last(run, view, saved, warn)


def _best(run: Path, view: Path, saved: dict[int, Path], warn: Callable[[str], None]) -> ChosenWeights:
    step, has_file = step_of_best(view), (view / BEST).exists()
    if has_file and step is None:
        with (view / BEST).open("rb"):  # A file that may not be read gets its own message.
            fix = "Resume the run, which writes it again from a checkpoint. Or add --weights last."
            raise refusal(f"{run / BEST} is damaged", "Its header does not fit its contents.", fix)
    # A job that runs, or was killed, may have saved a step's weights and not its other state.
    # An older run has no such file.
    if not has_file or (step or 0) > max(saved, default=math.inf):
        latest = latest_intact(view / CHECKPOINTS, warn)
        saved_step = read_json(latest / MANIFEST).get("best_step") if latest else None
        if saved_step in saved:
            return ChosenWeights(run, saved_step, None, _intact(saved[saved_step]))
        if not has_file:
            raise _no_best(run, saved_step)
    return ChosenWeights(run, step, view / BEST, _of_step(saved, step))


def _no_best(run: Path, step: int | None) -> Refusal:
    why = f"It has no {BEST}. A run has one once a validation has given a finite value of objective.metric."
    if step is not None:
        why = f"It has no {BEST}, and the checkpoint of its best step, {step}, is gone."
    return refusal(f"{run} has no best weights", why, "Add --weights last to use its last weights.")


def _last(run: Path, view: Path, saved: dict[int, Path], warn: Callable[[str], None]) -> ChosenWeights:
    summary = read_json(view / SUMMARY)
    is_completed = summary.get("status") == "completed"
    step = summary.get("steps") if is_completed else read_json(view / MODEL_STEP).get("step")
    # A run that was extended and then stopped still has the final weights of its earlier end.
    if (view / MODEL).exists() and (is_completed or not saved or (step or 0) >= max(saved)):
        return ChosenWeights(run, step, view / MODEL, _of_step(saved, step))
    latest = latest_intact(view / CHECKPOINTS, warn)
    if latest is None:
        raise refusal(f"{run} has no last weights", f"It has no {MODEL} and no checkpoint.", "Use --weights best.")
    warn(f"{run} has no final weights, so these are the weights of its latest checkpoint, {latest.name}.")
    return ChosenWeights(run, read_json(latest / MANIFEST)["step"], None, latest)


def _of_step(saved: dict[int, Path], step: int | None) -> Path | None:
    checkpoint = saved.get(step or 0)
    # Only the state of rank 0 is read from it.
    if checkpoint and (damage := find_damage(checkpoint, rank=0, ranks=MAX_NODES * MAX_SLOTS)):
        fix = "Restore it from a copy. Or remove it, if the weights need no other state."
        raise refusal(f"the checkpoint {checkpoint} is damaged", f"{damage}.", fix)
    return checkpoint


def _intact(checkpoint: Path) -> Path:
    if damage := find_damage(checkpoint):
        raise refusal(f"the checkpoint {checkpoint} is damaged", f"{damage}.", "Restore it from a copy.")
    return checkpoint
