"""Getting a micro-batch into a graph's inputs."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from launcher.data.batches import MicroBatch
from launcher.engine.graphs import cuda
from launcher.engine.graphs.inputs import inputs_of
from launcher.engine.graphs.reasons import Unsuitable

_LARGE_BYTES = 1 << 20  # A smaller copy takes the GPU less time than a second stream takes the host.


class Uploads:
    """Sends large tensors, such as images, while the GPU still works on the pass before theirs.

    They wait in memory of their own, since that pass may read the same inputs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, cuda.SideStream(device)
        self._sent: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by its `id`: a tensor, and its copy
        self._had_large = False

    def send_ahead(self, micro: MicroBatch | None) -> None:
        self._sent = {}
        if micro and self._had_large:
            with suppress(Unsuitable, torch.OutOfMemoryError), self._stream.as_current():
                large = filter(_is_large, inputs_of(micro.batch).tensors)
                self._sent = {id(each): (each, each.to(self._device, non_blocking=True)) for each in large}

    def fill(self, inputs: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
        """Copies `tensors` into `inputs`, on the current stream."""
        sent, self._sent, self._had_large = self._sent, {}, any(map(_is_large, tensors))
        if sent:
            self._stream.make_current_wait()
        for target, tensor in zip(inputs, tensors, strict=True):
            target.copy_(sent[id(tensor)][1] if id(tensor) in sent else tensor, non_blocking=True)
        if sent:  # The next upload may get the same memory.
            self._stream.wait_for_current()


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= _LARGE_BYTES and tensor.is_cpu and tensor.is_pinned()
