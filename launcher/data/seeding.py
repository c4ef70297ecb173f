"""Randomness that depends on the seed and a place in the data, never on the rank."""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*place: object) -> int:
    # The CPU generator uses only 32 bits of a seed, so every part must reach those.
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest(), "little")


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds torch, NumPy and `random`. `torch.manual_seed` would visit every backend, at a hundred times the cost."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so an old checkpoint resumes in the same order.
    return np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(examples)
