"""Random numbers that depend on the seed and on a position in the data, and never on the rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from launcher.distributed import accelerator


def derive_seed(*parts: object) -> int:
    # The CPU generator uses only 32 bits of a seed, so all parts are hashed into 32 bits.
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds torch, NumPy and `random`. `torch.manual_seed` seeds every backend, which takes 100 times as long."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device is not None:
        accelerator.seed(device, seed)


@contextmanager
def preserving_generators(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators that `seed_generators` seeds are as they were."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with accelerator.forked_generators(device):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
