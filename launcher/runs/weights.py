"""`best.safetensors`. Its header names the step, so the weights and their step are replaced in one operation."""

import json
import os
from pathlib import Path

from launcher.runs.folder import BEST


def best_header(step: int) -> dict[str, str]:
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
