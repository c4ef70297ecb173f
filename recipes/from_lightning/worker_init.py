"""A loader's `worker_init_fn`, for the processes in which the launcher reads its dataset."""

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from launcher.data.inspection import find_generators
from launcher.data.micro_batches import examples_at
from launcher.data.seeding import derive_seed, own_generators, preserving_generators, seed_generators, seed_own
from launcher.torch_private import as_loader_worker


def dataset_of(loader: DataLoader, seed: int) -> Any:
    """As in torch, a loader without workers does not call the function."""
    if not (loader.num_workers and loader.worker_init_fn):
        return loader.dataset
    if not isinstance(loader.dataset, IterableDataset):
        return _Initialized(loader)
    _initialize(loader, 0, 1, seed)  # Each rank reads the whole stream, as its only worker would.
    return loader.dataset


def _initialize(loader: Any, number: int, workers: int, seed: int) -> None:
    """The launcher seeds each batch, so the function's own seeding must not last."""
    with preserving_generators(torch.device("cpu")), as_loader_worker(number, workers, seed, loader.dataset):
        seed_generators(seed % 2**32)
        loader.worker_init_fn(number)


class _Initialized:
    """The loader's dataset. A process calls the function before it reads its first example."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._process = loader, 0

    def __len__(self) -> int:
        return len(self._loader.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Any:
        return self._dataset()[index]

    def __getitems__(self, indices: list[int]) -> Any:
        return examples_at(self._dataset(), indices)

    def _dataset(self) -> Any:
        dataset = self._loader.dataset
        if self._process != os.getpid():
            self._process, info, seed = os.getpid(), get_worker_info(), torch.initial_seed()
            before = find_generators({"dataset": dataset})
            _initialize(self._loader, *((info.id, info.num_workers, info.seed) if info else (0, 1, seed)))
            for name, each in find_generators({"dataset": dataset}).items():
                if each is not before.get(name):  # It must follow the position in the data, and not the process.
                    own_generators[name] = each
                    seed_own(each, derive_seed(seed, name))
        return dataset
