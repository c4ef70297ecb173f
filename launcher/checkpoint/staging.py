"""Copying a checkpoint's tensors out of the model, which is the only part of a save that training waits for."""

import mmap
import sys
import weakref
from concurrent.futures import Future

import numpy as np
import torch

from launcher.background import in_background
from launcher.checkpoint.tensor_file import Tensors
from launcher.distributed import accelerator
from launcher.distributed.packing import packed_size, packed_views
from launcher.memory import huge_page_memory


class Staging:
    """CPU memory that tensors are copied into, so that training can go on while a thread writes the copies.

    The page faults of fresh memory take far longer than the copy. So the memory is reused, and asks for huge pages.
    For tensors on a GPU it is pinned, since a copy into other memory is several times slower.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._touching: Future[None] | None = None
        self._unpin: weakref.finalize | None = None

    def reserve(self, tensors: Tensors) -> None:
        """Allocates memory for tensors of these sizes. A thread touches each page, so the first copy has no faults."""
        earlier = self._memory
        if (memory := self._memory_for(tensors)) is earlier:
            return  # It may hold a copy that is still being written.
        pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
        self._touching = in_background("staging", lambda: np.copyto(pages, np.uint8(0)))

    def copy(self, tensors: Tensors) -> Tensors:
        """Contiguous copies, valid until the next call. It waits for a GPU only once."""
        places = packed_views(torch.frombuffer(self._memory_for(tensors), dtype=torch.uint8), tensors.values())
        copies = {name: to.copy_(tensors[name], non_blocking=True) for name, to in zip(tensors, places, strict=True)}
        for device in _gpus_of(tensors):
            accelerator.synchronize(device)
        return copies

    def _memory_for(self, tensors: Tensors) -> mmap.mmap:
        if self._touching is not None:
            self._touching.result()
        size = packed_size(tensors.values())
        if self._memory is None or len(self._memory) < size:
            if self._unpin:
                self._unpin()
            # The extra MiB lets a recipe's own state grow a little without a new allocation.
            self._memory = huge_page_memory(size + (1 << 20), "MADV_DONTFORK")
            if _gpus_of(tensors):
                self._pin(self._memory)
        return self._memory

    def _pin(self, memory: mmap.mmap) -> None:
        unpin = accelerator.pin(np.frombuffer(memory, np.uint8).ctypes.data, len(memory))
        if unpin is None:
            print("The GPU driver cannot pin the memory for a checkpoint, so each save takes longer.", file=sys.stderr)
            return
        # The finalizer holds the memory, so that it is never unmapped while it is pinned.
        self._unpin = weakref.finalize(self, lambda _: unpin(), memory)
        self._unpin.atexit = False


def _gpus_of(tensors: Tensors) -> set[torch.device]:
    return {tensor.device for tensor in tensors.values() if accelerator.is_gpu(tensor.device)}
