"""Loader processes that read ahead, sit out stop signals and die with their worker."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from launcher.lifetime import die_with_parent, holding_stops


class _Call(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, task: Any) -> Any:
        return self.function(task)


class _Iterate(IterableDataset):
    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def map_ahead(function: Callable[[Any], Any], tasks: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    """`function` of each task, in order."""
    if workers:
        return _load(_Call(function), workers, pin, sampler=tasks)
    return (function(task).pin_memory() for task in tasks) if pin else map(function, tasks)


def iterate_ahead(items: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    """A stream has one order, so one process reads it however many are allowed."""
    if workers:
        return _load(_Iterate(items), 1, pin)
    return (item.pin_memory() for item in items) if pin else iter(items)


def _load(dataset: Dataset, workers: int, pin: bool, sampler: Iterable[Any] | None = None) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=lambda item: item,
        pin_memory=pin,
        worker_init_fn=_start_loader_process,
        # The default would be the worker's own start method, which is slow and cannot carry a lambda.
        multiprocessing_context="fork",
    )
    with holding_stops():
        return iter(loader)


def _start_loader_process(_: int) -> None:
    """The stop signals stay blocked. Only the parent's SIGTERM counts, after which its exit waits for this process."""

    def obey_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    die_with_parent()
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=obey_parent, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
