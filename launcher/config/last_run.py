"""`resume=last`, and the micro-batch size of a run that is resumed with a smaller batch."""

import os
from pathlib import Path
from typing import Any

from launcher.errors import refusal

_OUTPUTS = "outputs"


def newest_run() -> Path:
    """The run under `outputs/` that was started or resumed last. Smoke runs and the jobs of sweeps do not count."""
    starts = {}
    for parent, folders, files in os.walk(_OUTPUTS):
        is_run = "config.yaml" in files and ("events.jsonl" in files or "checkpoints" in folders)
        if is_run and ".smoke.json" not in files:
            starts[Path(parent).absolute()] = Path(parent, "config.yaml").stat().st_mtime_ns
        if is_run or "sweep.json" in files:
            folders.clear()
    if not starts:
        why = f"There is no run under {os.path.abspath(_OUTPUTS)}."
        raise refusal("resume=last", why, "Give the run's folder, as in resume=RUN.")
    return max(starts, key=lambda run: (starts[run], run))


def fitted_micro_batch_size(saved: dict[str, Any], batch: Any) -> Any:
    """The saved size, unless it does not fit a smaller `batch`. A slot's share of the batch stays a slot's share."""
    values: list[Any] = [saved.get(key) for key in ("micro_batch_size", "global_batch_size", "slots")]
    size, before, slots = values
    if not all(type(each) is int and each > 0 for each in (size, before, batch)) or batch >= before:
        return size
    is_share = type(slots) is int and slots > 0 and size == -(-before // slots) and not saved.get("reproducible")
    return -(-batch // slots) if is_share else min(size, batch)
