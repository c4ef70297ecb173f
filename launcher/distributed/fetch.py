"""Reading a tensor's values on the host, without stopping the process's other threads."""

import time
from typing import Any

import torch

from launcher.distributed import accelerator

seconds_waited = 0.0  # by this process, for its GPU


def fetch(tensor: torch.Tensor) -> Any:
    """`tensor.tolist()`, with one host sync.

    While `tolist` waits for a GPU, the driver blocks the CUDA calls of all other threads. Behind a collective that
    cannot end, no thread could then tell which rank hangs. A wait for an event does not block them.
    """
    global seconds_waited
    if not accelerator.is_gpu(tensor.device):
        return tensor.tolist()
    copy = tensor.to("cpu", non_blocking=True)
    copied, start = accelerator.record_event(tensor.device), time.perf_counter()
    copied.synchronize()
    seconds_waited += time.perf_counter() - start
    return copy.tolist()
