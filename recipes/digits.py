"""MNIST's IDX files, and the sample of them that ships with the launcher."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher import refusal

SAMPLE_DIR = Path(__file__).parent / "data"
SAMPLE_SIZES = {"train": 6000, "validation": 1000}
SAMPLE_NOTE = (
    f"Using a sample of MNIST: {SAMPLE_SIZES['train']:,} training and {SAMPLE_SIZES['validation']:,} test digits. "
    "Set recipe.data_dir for the full set."
)
PREFIXES = {"train": "train", "validation": "t10k"}
SIDE = 28
CLASSES = 10
MAX_DIGITS = 2_000_000

_UNSIGNED_BYTES = b"\0\0\x08"
_FETCH_AGAIN = "Download the file again, or leave recipe.data_dir out to use the built-in sample."


class Digits(Dataset):
    """Pairs of a 1×28×28 image, as `(pixel / 255 - mean) / std`, and its label."""

    def __init__(self, data_dir: str | None, split: str, mean: float, std: float) -> None:
        self.images, self.labels = read_split(data_dir, split)
        self.levels = ((np.arange(256) / 255 - mean) / std).astype(np.float32)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.levels[self.images[index, None]]), int(self.labels[index])

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[torch.Tensor, int]]:
        rows = np.asarray(indices, dtype=np.intp)
        images = torch.from_numpy(self.levels[self.images[rows, None]])
        return list(zip(images, self.labels[rows].tolist(), strict=True))


def check_digits(data_dir: str | None) -> None:
    """Refuses bad files before any worker starts, or says that the sample is in use."""
    if data_dir is None:
        print(SAMPLE_NOTE)
        return
    for split in PREFIXES:
        read_split(data_dir, split)


def read_split(data_dir: str | None, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of "train" or "validation", as bytes."""
    folder = SAMPLE_DIR if data_dir is None else Path(data_dir).expanduser()
    prefix = f"sample-{PREFIXES[split]}" if data_dir is None else PREFIXES[split]
    images_path, labels_path = (
        _find(folder, f"{prefix}-images-idx3-ubyte"),
        _find(folder, f"{prefix}-labels-idx1-ubyte"),
    )
    images, labels = read_idx(images_path, (SIDE, SIDE)), read_idx(labels_path, ())
    if len(images) != len(labels):
        why = f"They hold {len(images):,} images and {len(labels):,} labels."
        raise refusal(f"{images_path} and {labels_path.name} do not belong together", why, _FETCH_AGAIN)
    if labels.max() >= CLASSES:
        raise refusal(f"{labels_path} holds the label {labels.max()}", "A digit's label is 0 to 9.", _FETCH_AGAIN)
    return images, labels


def read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """An IDX file of unsigned bytes whose items have `item_shape`, gzipped or not."""
    content = "images" if item_shape else "labels"
    wrong = f"{path} is not a file of MNIST {content}"
    dimensions = 1 + len(item_shape)
    try:
        with path.open("rb") as raw:
            # Browsers unpack a download and keep its name, so the content decides and not the suffix.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
                raise refusal(wrong, f"It does not begin with the IDX header of {content}.", _FETCH_AGAIN)
            count, *shape = struct.unpack(f">{dimensions}I", header[4:])
            if tuple(shape) != item_shape:
                raise refusal(wrong, f"Its images are {shape[0]}×{shape[1]}, not {SIDE}×{SIDE}.", _FETCH_AGAIN)
            if not 1 <= count <= MAX_DIGITS:
                raise refusal(
                    wrong, f"Its header says {count:,} {content}; 1 to {MAX_DIGITS:,} can be read.", _FETCH_AGAIN
                )
            size = count * math.prod(shape)
            body = file.read(size + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise refusal(f"{path} is cut short or damaged", f"{error}.", _FETCH_AGAIN) from None
    except OSError as error:
        raise refusal(f"{path} cannot be read", f"{error.strerror}.", "Check the file's permissions.") from None
    if len(body) != size:
        fault = "is cut short" if len(body) < size else "is longer than its header says"
        raise refusal(f"{path} {fault}", f"Its {count:,} {content} should take {size:,} bytes.", _FETCH_AGAIN)
    return np.frombuffer(body, dtype=np.uint8).reshape(count, *shape)


def _find(folder: Path, name: str) -> Path:
    # torchvision keeps the files in MNIST/raw, and some mirrors spell them train-images.idx3-ubyte.
    for place in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            if (place / spelling).is_file():
                return place / spelling
    why = f"It holds neither {name} nor {name}.gz, also not under MNIST/raw."
    raise refusal(
        f"recipe.data_dir={folder}",
        why if folder.is_dir() else "There is no such folder.",
        "Give the folder of MNIST's four IDX files, or leave recipe.data_dir out to use the built-in sample.",
    )
