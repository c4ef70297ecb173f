"""Random numbers that depend on the seed and on a position in the data, and never on the rank."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from launcher.distributed import accelerator

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Generators that the user's code keeps, by name. `seed_generators` gives each of them a seed of its own.
own_generators: dict[str, Any] = {}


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
    for name, generator in own_generators.items():
        seed_own(generator, derive_seed(seed, name))


def seed_own(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState) and "MT19937" not in str(generator):
        state = generator.get_state(legacy=False)
        generator.set_state(getattr(np.random, state["bit_generator"])(seed).state)
    else:
        generator.seed(seed)


def state_of(generator: Any) -> Any:
    """It has only tensors, arrays, numbers, strings, tuples and dicts."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@contextmanager
def seeding_too(generators: Mapping[str, Any]) -> Iterator[None]:
    """Inside, these are among `own_generators`. Afterwards they are as they were, so code outside is not affected."""
    states = {name: state_of(each) for name, each in generators.items() if name not in own_generators}
    own_generators.update({name: generators[name] for name in states})
    try:
        yield
    finally:
        for name, state in states.items():
            set_state(own_generators.pop(name), state)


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
