"""Saving a sheet of grey images, without an imaging library."""

from pathlib import Path

import torch

from launcher import encode_png


def save_sheet(images: torch.Tensor, columns: int, path: Path) -> None:
    """Writes N×1×H×W images with values from 0 to 1 as one PNG. `columns` divides N."""
    levels = (images.detach().float().cpu().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
    sheet = levels[:, 0].unflatten(0, (-1, columns)).transpose(1, 2).flatten(2).flatten(0, 1).numpy()
    path.write_bytes(encode_png(sheet[:, :, None]))
