"""What `Recipe.predict` returns: checking it, and turning it into one line of JSON per example."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from launcher.errors import TrainingError

# JSON allows these in a string, but many readers of lines take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
SET_KEY = "set"


def check_predictions(values: Any) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise TrainingError(f"predict() returned {type(values).__name__}. It must return a dict of tensors or lists.")
    for name, value in values.items():
        if not isinstance(value, torch.Tensor | np.ndarray | list | tuple):
            raise TrainingError(
                f"predict() returned {name!r} as {type(value).__name__}. It must return a dict of tensors or lists, "
                "with one entry per example."
            )
    return values


def json_lines(values: Any, examples: int | None, set_name: str) -> bytes:
    """The lines of one micro-batch, in UTF-8. With None as `examples`, the first key decides their number."""
    if not check_predictions(values):
        raise TrainingError("predict() returned an empty dict, so there is nothing to write.")
    if set_name and SET_KEY in values:
        raise TrainingError(f"predict() returned {SET_KEY!r}, which is the key for the name of the set. Rename it.")
    # squeeze() drops the only dimension of a single example.
    columns = {name: _plain(value if getattr(value, "ndim", 1) else [value], name) for name, value in values.items()}
    for name, column in columns.items():
        examples = len(column) if examples is None else examples
        if len(column) != examples:
            raise TrainingError(
                f"predict() returned {len(column)} rows of {name!r} for a micro-batch of {examples} examples.\n"
                "  Each example gets one line, so the first dimension must be the examples. If they differ in length, "
                "return a list with one tensor for each."
            )
    start = {SET_KEY: set_name} if set_name else {}
    rows = (start | dict(zip(map(str, columns), row, strict=True)) for row in zip(*columns.values(), strict=True))
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    text = "".join(f"{line}\n" for line in lines)
    # Half of a surrogate pair has no UTF-8 form. It becomes the escape that JSON has for it.
    return (text if text.isascii() else text.translate(_LINE_BREAKS)).encode(errors="backslashreplace")


def _plain(value: Any, name: str) -> Any:
    """`value` as JSON can hold it. NaN and infinity become None."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    elif isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        if not value.is_complex() and (not value.is_floating_point() or value.double().isfinite().all()):
            return value.tolist()
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TrainingError(
        f"predict() returned {type(value).__name__} in {name!r}, which JSON cannot hold.\n"
        "  Use real numbers, strings, tensors, and lists and dicts of them."
    )
