"""Saving a sheet of grey images, without an imaging library."""

import struct
import zlib
from pathlib import Path

import torch


def save_sheet(images: torch.Tensor, columns: int, path: Path) -> None:
    """Writes N×1×H×W images with values from 0 to 1 as one PNG. `columns` divides N."""
    levels = (images.detach().float().cpu().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)
    sheet = levels[:, 0].unflatten(0, (-1, columns)).transpose(1, 2).flatten(2).flatten(0, 1).numpy()
    height, width = sheet.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in sheet)),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
