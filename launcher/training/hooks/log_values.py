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
    images = value if isinstance(value, list | tuple) else [value] if _is_pil(value) else []
    if images and all(_is_pil(each) or getattr(each, "ndim", 0) >= 2 for each in images):
        return "images", _grid([image for each in images for image in _as_images(each)], tell)
    tensor = _as_tensor(value)
    if tensor.numel() == 1 and tensor.dim() < 2:
        return "numbers", tensor.clone()
    if tensor.dim() == 1 or isinstance(value, torch.nn.Parameter):
        return "histograms", _histogram(tensor, tell)
    return "images", _grid(_as_images(value), tell)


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


def _is_pil(value: Any) -> bool:
    return (pil := sys.modules.get("PIL.Image")) is not None and isinstance(value, pil.Image)


def _as_images(value: Any) -> list[torch.Tensor]:
    """The images in one value, each as height x width x channels."""
    if _is_pil(value):
        _check_size(*value.size)
        # PIL's own conversion would cut off the values of a 16-bit or a float image.
        grey = "L" if value.mode in ("1", "L") else "F" if value.mode[0] in "IF" else None
        value = np.atleast_3d(value.convert(grey or ("RGBA" if value.has_transparency_data else "RGB")))
    tensor = _as_tensor(value)
    batch = tensor[None, None] if tensor.dim() == 2 else tensor[None] if tensor.dim() == 3 else tensor
    first, last = (batch.dim() == 4 and batch.shape[place] in _CHANNELS for place in (1, 3))
    if not (first or last) or not tensor.numel():
        raise BadValue(f"values of shape {tuple(tensor.shape)}. {_ALLOWED}")
    if tensor.dim() == 2 or not (last and (not isinstance(value, torch.Tensor) or not first)):
        batch = batch.permute(0, 2, 3, 1)
    return list(batch)


def _grid(images: list[torch.Tensor], tell: Callable[[str], None]) -> Image:
    """Each image gets a cell with the largest size and the most channels among them."""
    height, width, channels = map(max, zip(*(image.shape for image in images), strict=True))
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    _check_size(columns * width, rows * height)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    for cell, levels in zip(cells, _levels([image.cpu() for image in images], tell), strict=False):
        part = cell[: levels.shape[0], : levels.shape[1]]
        part[..., :3] = levels[..., :3].numpy()
        part[..., 3:] = levels[..., 3:].numpy() if levels.shape[2] == 4 else 255
    sheet = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(rows * height, -1, channels)
    return Image(encode_png(sheet), columns * width, rows * height)


def _levels(images: list[torch.Tensor], tell: Callable[[str], None]) -> list[torch.Tensor]:
    """The images as uint8. Those that are not yet share one scale."""
    values = torch.cat([torch.zeros(0), *(each.double().flatten() for each in images if each.dtype is not torch.uint8)])
    finite = values[values.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    if low < 0 or high > 1:
        tell("is an image with values outside 0 to 1, so it is scaled to that range. For a histogram, use .flatten().")
    else:
        low, high = 0.0, 1.0

    def scaled(pixels: torch.Tensor) -> torch.Tensor:
        pixels = (pixels.double() - low) / ((high - low) or 1.0)
        return (pixels.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)

    return [each if each.dtype is torch.uint8 else scaled(each) for each in images]


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadValue(f"an image of {width:,} x {height:,} pixels, and the limit is 4,096 x 4,096 in area. Shrink it.")
