"""Reading ahead with torch's DataLoader. Its processes ignore stop signals, and end when their rank ends."""

import gc
import itertools
import os
import pickle
import re
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from launcher.anonymous_file import anonymous_file
from launcher.data.forking import CheckedForks
from launcher.errors import TrainingError
from launcher.lifetime import holding_stops
from launcher.torch_private import share_tensors_in

T = TypeVar("T")

_SHARED_MEMORY = "/dev/shm"
# Torch either fails to allocate the memory, or gets a bus error when it first writes to it.
_SHARED_MEMORY_IS_FULL = re.compile(r"</torch_.*No space left on device|killed by signal: Bus error")


class _FunctionDataset(Dataset):
    """A dataset whose item for a key is `function(key)`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, task: Any) -> Any:
        return self.function(task)


class _StreamDataset(IterableDataset):
    """Any iterable as an IterableDataset."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


class Lookahead(Generic[T]):
    """An iterator whose next items can be computed before they are asked for."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items, self._ready = items, deque[T]()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return self._ready.popleft() if self._ready else next(self._items)

    @property
    def ready(self) -> Sequence[T]:
        return self._ready

    def fill(self, count: int) -> None:
        self._ready.extend(itertools.islice(self._items, max(0, count - len(self._ready))))


def map_ahead(function: Callable[[Any], Any], tasks: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    """Yields `function(task)` for each task, in order."""
    if workers:
        return _load(_FunctionDataset(function), workers, pin, sampler=tasks)
    return (function(task).pin_memory() for task in tasks) if pin else map(function, tasks)


def iterate_ahead(items: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    """Yields the items. At most one process reads them, whatever `workers` is, so that their order is kept."""
    if workers:
        return _load(_StreamDataset(items), 1, pin)
    return (item.pin_memory() for item in items) if pin else iter(items)


def _load(dataset: Dataset, workers: int, pin: bool, sampler: Iterable[Any] | None = None) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_Pickled,
        pin_memory=pin,
        worker_init_fn=_start_loader_process,
        # The default is the start method of the rank's process, which is slow and cannot pickle a lambda.
        multiprocessing_context=CheckedForks(),
    )
    # The new processes must not collect this one's garbage. A DataLoader in it would try to end its own processes.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with holding_stops():
            items = _explaining_shared_memory(iter(loader))
            return _keeping_thread_count(items) if pin else items
    finally:
        if was_collecting:
            gc.enable()


class _Pickled:
    """An item that is pickled at once in the loader process, and arrives as the item itself.

    The DataLoader would pickle it in a background thread. If that fails, the item is lost, and the rank waits forever.
    """

    def __init__(self, item: Any) -> None:
        self._data = bytes(ForkingPickler.dumps(item))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def _keeping_thread_count(items: Iterator[Any]) -> Iterator[Any]:
    """The DataLoader's pinning thread sets torch to one thread, for itself and for every thread that starts later.

    Autograd's thread for a GPU is one of those, and its sums on the CPU would then be rounded differently.
    """
    for first in itertools.islice(items, 1):  # It has come through the pinning thread.
        torch.set_num_threads(torch.get_num_threads())  # This thread still has its own number.
        yield first
        del first
    yield from items


def _explaining_shared_memory(items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except RuntimeError as error:
        if not _SHARED_MEMORY_IS_FULL.search(str(error)):
            raise
        size = shutil.disk_usage(_SHARED_MEMORY).total / 2**20
        raise TrainingError(
            f"The loader workers ran out of shared memory. They pass batches through {_SHARED_MEMORY}, which has "
            f"{size:.0f} MB here, and each worker reads two batches ahead.\n"
            "  Give it more, with `docker run --shm-size=8g`, or in Kubernetes with an emptyDir of medium: Memory at "
            f"{_SHARED_MEMORY}. Or use fewer loader.workers; loader.workers=0 needs none."
        ) from None


def _start_loader_process(_: int) -> None:
    """Keeps the stop signals blocked, so that the rank can finish its step and save.

    A SIGTERM from the parent is the exception. The parent sends it as it exits, and then waits for this process.
    """

    def exit_on_parents_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    gc.freeze()
    gc.enable()
    # Torch's file in /dev/shm has a name for a moment, and stays there if the process is killed just then.
    share_tensors_in(anonymous_file)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=exit_on_parents_sigterm, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
