"""Encoding a PNG image, without an imaging library."""

import struct
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np  # The launcher's own process imports this module, and starts sooner without NumPy.

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels: grey, RGB and RGBA


def encode_png(pixels: "np.ndarray") -> bytes:
    """`pixels` are uint8, of shape height x width x channels."""
    height, width, channels = pixels.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return SIGNATURE + b"".join(framed)
