"""Cuts the sample under recipes/data from the full MNIST files."""

import argparse
import gzip
import struct
import sys
from pathlib import Path

import numpy as np

from launcher.errors import Refusal
from launcher.recipes.digits import PREFIXES, SAMPLE_DIR, SAMPLE_SIZES, read_split


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    # Without a time stamp, cutting again gives the same bytes.
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", help="the folder of the four IDX files")
    parser.add_argument("--out", type=Path, default=SAMPLE_DIR, help="where to write the sample")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split, size in SAMPLE_SIZES.items():
        images, labels = read_split(arguments.data_dir, split)
        write_idx(arguments.out / f"sample-{PREFIXES[split]}-images-idx3-ubyte.gz", images[:size])
        write_idx(arguments.out / f"sample-{PREFIXES[split]}-labels-idx1-ubyte.gz", labels[:size])


if __name__ == "__main__":
    try:
        main()
    except Refusal as error:
        sys.exit(str(error))
