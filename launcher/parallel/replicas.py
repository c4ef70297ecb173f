"""Making and checking that all ranks hold the same weights."""

import torch

from launcher.distributed.context import Context
from launcher.distributed.fetch import fetch
from launcher.errors import TrainingError, first_names
from launcher.model.places import Packed, fingerprint


@torch.no_grad()
def broadcast_model(model: torch.nn.Module, context: Context) -> None:
    """Gives all ranks the weights of rank 0. The ranks have the same seed, so only tensors that differ are sent."""
    if context.size == 1:
        return
    state = model.state_dict()
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and not value.is_sparse}
    tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
    shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
    reports = context.gather((shapes, _checksums(tensors)))
    if any(their_shapes != shapes for their_shapes, _ in reports):
        raise TrainingError("The ranks built different models: the names or shapes of their weights differ.")
    for name, tensor in tensors.items():
        if len({checksums[name] for _, checksums in reports}) > 1:
            Packed([tensor], tensor.device).broadcast(0, context)


def check_replicas(tensors: dict[str, torch.Tensor], step: int, context: Context, shards: int = 1) -> None:
    """Raises on all ranks if their `tensors` differ. With `shards`, only ranks that far apart hold the same."""
    if context.size == 1:
        return
    ranks = context.gather(_checksums(tensors))
    for rank, checksums in enumerate(ranks):
        first = ranks[rank % shards]
        if names := [name for name in first if checksums.get(name) != first[name]]:
            raise TrainingError(
                f"The replicas differ at step {step}: rank {rank} and rank {rank % shards} have different checksums "
                f"for {first_names(names)}.\n"
                "  Look for code that changes weights in place during a forward pass. If there is none, the hardware "
                "may be faulty."
            )


def _checksums(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    queued = {name: fingerprint(tensor) for name, tensor in tensors.items()}  # before the host waits for the first
    return {name: fetch(value) for name, value in queued.items()}
