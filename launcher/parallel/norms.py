"""The norms of many gradients, with little work for the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from launcher.distributed import accelerator
from launcher.torch_private import foreach_norm

# Each norm that is a tensor of its own costs the host several microseconds. On a GPU it is cheaper to copy small
# gradients of one shape, such as biases, into one matrix, and to take the norms of its rows.
_MAX_JOINED_ELEMENTS = 1 << 13
_MIN_JOINED_TENSORS = 8


class Norms(NamedTuple):
    """Norms that are still on the device. The elements of `values`, in order, belong to the parameters `indices`."""

    indices: Sequence[int] = ()
    values: Sequence[torch.Tensor] = ()  # vectors and scalars


def norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's norm, in fp32 or better. It is finite only if the tensor is."""
    if not tensors:
        return []
    if all(tensor.element_size() > 2 for tensor in tensors):
        return list(foreach_norm(list(tensors)))
    return [torch.linalg.vector_norm(tensor, dtype=_wider(tensor.dtype)) for tensor in tensors]


def norms_by_parameter(gradients: Mapping[int, torch.Tensor], device: torch.device) -> Norms:
    """The norm of each gradient. `gradients` has them by their parameter's index."""
    alike: dict[tuple[torch.Size, torch.dtype], list[int]] = {}
    if accelerator.is_gpu(device) and len(gradients) >= _MIN_JOINED_TENSORS:
        for index, gradient in gradients.items():
            alike.setdefault((gradient.shape, gradient.dtype), []).append(index)
    alone, joined, vectors = dict(gradients), list[int](), []
    for (shape, dtype), indices in alike.items():
        if shape and 0 < shape.numel() <= _MAX_JOINED_ELEMENTS and len(indices) >= _MIN_JOINED_TENSORS:
            rows = torch.cat([alone.pop(index) for index in indices]).reshape(len(indices), -1)
            vectors.append(torch.linalg.vector_norm(rows, dim=1, dtype=_wider(dtype)))
            joined += indices
    return Norms([*joined, *alone], [*vectors, *norms([*alone.values()])])


def _wider(dtype: torch.dtype) -> torch.dtype | None:
    return torch.float32 if dtype.itemsize <= 2 else None
