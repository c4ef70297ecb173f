"""Turning the value of `progress.log` into a number, a text, an image or a histogram."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from launcher.runs.logged.png import encode_png

MAX_CHARACTERS = 100_000
MAX_PIXELS = 4096 * 4096
BINS = 64

_CHANNELS = (1, 3, 4)
_ALLOWED = (
    "It takes a number, a text, an image (HW, CHW or HWC with 1, 3 or 4 channels, or a batch of them), or values in "
    "one dimension for a histogram, as from .flatten()."
)


class BadValue(Exception):
    """The message completes the sentence "progress.log(NAME) got ..."."""


@dataclass(frozen=True)
class Image:
    """An encoded image, which has no file yet."""

    png: bytes
    width: int
    height: int


def convert(value: Any, tell: Callable[[str], None]) -> tuple[str, Any]:
    """The section of the record, and what goes there. `tell` gets a note if the value is cut or scaled.

    A number on a GPU stays there as a tensor, so that a call inside the loss does not wait for the GPU.
    """
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            tell(f"keeps only the first {MAX_CHARACTERS:,} characters of a text.")
        return "texts", value[:MAX_CHARACTERS].encode(errors="backslashreplace").decode()
    if isinstance(value, Real):
        return "numbers", float(value)
    if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
        _check_size(*value.size)
        mode = "L" if value.mode in ("1", "L") else "RGBA" if value.has_transparency_data else "RGB"
        return "images", _image(_as_tensor(np.asarray(value.convert(mode))), True, tell)
    tensor = _as_tensor(value)
    if tensor.numel() == 1 and tensor.dim() < 2:
        return "numbers", tensor.clone()
    if tensor.dim() == 1 or isinstance(value, torch.nn.Parameter):
        return "histograms", _histogram(tensor, tell)
    return "images", _image(tensor, not isinstance(value, torch.Tensor), tell)


def _as_tensor(value: Any) -> torch.Tensor:
    if hasattr(value, "full_tensor"):
        raise BadValue("a DTensor, of which this rank has only a part. Take it from progress.full_weights().")
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(each, torch.Tensor) for each in value):
            value = torch.stack([each.detach() for each in value])
        tensor = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise BadValue(f"a {type(value).__name__}. {_ALLOWED}") from None
    if tensor.is_complex():
        raise BadValue("complex numbers. Log their .abs() or their .real.")
    return tensor.to_dense() if tensor.is_sparse else tensor


def _histogram(tensor: torch.Tensor, tell: Callable[[str], None]) -> dict[str, Any] | None:
    """None if there is no finite value."""
    values = tensor.flatten().cpu().double().numpy()
    values = values[np.abs(values) < 1e150]  # Their squares must be finite too.
    if len(values) < tensor.numel():
        tell("leaves the values that are not finite out of its histogram.")
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        margin = max(abs(high) / 100, 1e-200) if high else 0.5
        low, high = low - margin, high + margin
    counts, edges = np.histogram(values, BINS, (low, high))
    sums = {"sum": float(values.sum()), "sum_of_squares": float(np.square(values).sum())}
    return {"edges": edges.tolist(), "counts": counts.tolist(), **sums}


def _image(tensor: torch.Tensor, prefers_channels_last: bool, tell: Callable[[str], None]) -> Image:
    batch = tensor[None, None] if tensor.dim() == 2 else tensor[None] if tensor.dim() == 3 else tensor
    first, last = (batch.dim() == 4 and batch.shape[place] in _CHANNELS for place in (1, 3))
    if not (first or last) or not tensor.numel():
        raise BadValue(f"values of shape {tuple(tensor.shape)}. {_ALLOWED}")
    if tensor.dim() == 2 or not (last and (prefers_channels_last or not first)):
        batch = batch.permute(0, 2, 3, 1)
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    _check_size(columns * width, rows * height)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = _levels(batch.cpu(), tell).numpy()
    sheet = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(rows * height, -1, channels)
    return Image(encode_png(sheet), columns * width, rows * height)


def _levels(pixels: torch.Tensor, tell: Callable[[str], None]) -> torch.Tensor:
    if pixels.dtype is torch.uint8:
        return pixels
    pixels = pixels.double()
    finite = pixels[pixels.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    if low < 0 or high > 1:
        tell("is an image with values outside 0 to 1, so it is scaled to that range. For a histogram, use .flatten().")
        pixels = (pixels - low) / ((high - low) or 1.0)
    return (pixels.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadValue(f"an image of {width:,} x {height:,} pixels, and the limit is 4,096 x 4,096 in area. Shrink it.")
