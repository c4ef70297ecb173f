"""Deciding whether all ranks have the same stream."""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from launcher.data.micro_batches import MicroBatcher
from launcher.data.seeding import seed_generators
from launcher.data.streams.reading import preserving_state
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.structure import map_tensors


def is_shared_stream(dataset: Any, batcher: MicroBatcher, context: Context, streams: str) -> bool:
    """Whether all ranks have the same stream. `streams` is `loader.streams`. Refuses a stream that cannot be used."""
    name = f'dataset("{batcher.split}")'
    if not hasattr(dataset, "__iter__"):
        why = f"It is a {type(dataset).__name__}, which can be neither indexed nor iterated."
        raise refusal(f"{name} is not a dataset", why, "Give it __len__ and __getitem__, or __iter__.")
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        why = "An iterator can be read only once."
        fix = "Return an IterableDataset whose __iter__ starts from the beginning each time."
        raise refusal(f"{name} is an iterator", why, fix)
    if context.size == 1 or streams == "shared":
        return True
    if streams == "auto" and len(set(context.gather(_first_batch_digest(dataset, batcher)))) == 1:
        return True
    if batcher.micro_batch_size * (context.size - 1) >= batcher.global_batch_size:
        what = f"micro_batch_size={batcher.micro_batch_size} on {context.size} slots"
        why = f"Each slot has its own stream in {name}, and the batch is full before the last slot reads from it."
        raise refusal(what, why, f"Use micro_batch_size={max(1, batcher.global_batch_size // context.size)}.")
    return False


def _first_batch_digest(stream: Iterable[Any], batcher: MicroBatcher) -> str:
    seed_generators(batcher.reading_seed(0, -1))
    digest = hashlib.sha256()
    with preserving_state(stream):
        for example in itertools.islice(stream, batcher.global_batch_size):
            # The pickle of a tensor contains its address, so tensors are replaced by their bytes.
            plain = map_tensors(_tensor_bytes, example)
            try:
                digest.update(pickle.dumps(plain))
            except (pickle.PicklingError, TypeError, AttributeError):
                digest.update(repr(plain).encode())
    return digest.hexdigest()


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
