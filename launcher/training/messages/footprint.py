"""An estimate of the memory that one slot needs, for a job's own settings or for others.

The bytes per trained parameter, where S is the optimizer's state (8 for Adam, 0 for plain SGD):

              weights   gradients   optimizer
    O0           4          4           S
    O1         4 + 2        4           S        the 16-bit copy lasts for a pass
    O2         2 + 4      2 + 4         S
    O3           2          2         S / 2

Summing over several slots adds a copy of the gradients. `shard_optimizer` divides S by the slots, and `shard_model`
divides the whole row of O0, but adds the blocks that are gathered.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from launcher.config.amp import casts
from launcher.config.schema import Config
from launcher.precision.casting import LOW_DTYPES
from launcher.training.messages.activations import Activations

# What is left of fp32 activations under AMP. It is more than half, because some ops stay in fp32.
_SHARE_UNDER_AMP = 0.6


@dataclass(frozen=True)
class Layout:
    """A job's settings, with the choices that its config leaves open."""

    config: Config
    slots: int  # on all nodes
    shards: int  # of the model
    micro_batch_size: int


@dataclass(frozen=True)
class Sizes:
    """The bytes of a whole model, as they would be at O0."""

    weights: int  # with the buffers
    trained: int
    outside_blocks: int
    largest_block: int
    state: float

    @classmethod
    def of(
        cls, model: nn.Module, blocks: Sequence[nn.Module], trained: Collection[int], state: float, is_rounded: bool
    ) -> "Sizes":
        """`trained` has parameters' `id`s, and `state` is the optimizer's state as a multiple of those."""

        def size(tensors: Any) -> int:
            return sum(t.numel() * (4 if is_rounded and t.dtype in LOW_DTYPES else t.element_size()) for t in tensors)

        inside = {id(parameter) for block in blocks for parameter in block.parameters()}
        of_trained = size(parameter for parameter in model.parameters() if id(parameter) in trained)
        return cls(
            weights=size(model.parameters()) + size(model.buffers()),
            trained=of_trained,
            outside_blocks=size(parameter for parameter in model.parameters() if id(parameter) not in inside),
            largest_block=max((size(block.parameters()) for block in blocks), default=0),
            state=state * of_trained,
        )


def parts(sizes: Sizes, layout: Layout, activations: Activations | None, measured: Layout) -> dict[str, float]:
    """The bytes on one slot, by what they hold. `activations` are those of the layout `measured`."""
    config, level = layout.config, layout.config.amp.level
    weights, trained, state = float(sizes.weights), float(sizes.trained), sizes.state
    ema = trained if config.ema.decay is not None else 0.0
    rounded = weights / 2 if level == "O1" else 0.0
    if layout.shards > 1:
        # FSDP2 gathers the next block while one runs. Each gather and each reduction also has a buffer.
        gathered, share = sizes.outside_blocks + 2 * sizes.largest_block, trained / max(weights, 1)
        weights = weights / layout.shards + rounded + gathered + sizes.largest_block
        gradients = trained / layout.shards + 2 * share * (sizes.outside_blocks + sizes.largest_block)
        state, ema = state / layout.shards, ema / layout.shards
    else:
        gradients = trained * (1.5 if level == "O2" else 2 if layout.slots > 1 or config.reproducible else 1)
        if config.reproducible:  # the sum so far, and the gradients of all ranks
            gradients += trained * (1 + layout.slots if layout.slots > 1 else 1)
        weights = weights / 2 + trained if level == "O2" else weights + rounded
        state /= layout.slots if config.shard_optimizer else 1
        if level == "O3":
            weights, gradients, state, ema = weights / 2, gradients / 2, state / 2, ema / 2
    found = {"weights": weights, "gradients": gradients, "optimizer state": state} | ({"EMA": ema} if ema else {})
    if activations is None:
        return found
    kept = activations.checkpointed if config.activation_checkpointing else activations.plain
    kept *= _SHARE_UNDER_AMP if casts(config.amp) and not casts(measured.config.amp) else 1
    return found | {"activations": kept * layout.micro_batch_size / measured.micro_batch_size}


def state_per_weight(kind: Callable[..., Any], arguments: dict[str, Any]) -> float | None:
    """An optimizer's state as a multiple of its weights, from one step on a small matrix. None if that fails.

    The real optimizer cannot tell, because it makes its state in its first step.
    """
    weight = nn.Parameter(torch.ones(256, 256))
    weight.grad = torch.ones(256, 256)
    try:
        accepted = inspect.signature(kind).parameters
        optimizer = kind([weight], **{key: value for key, value in arguments.items() if key in accepted})
        optimizer.step()
        return sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value)) / weight.nbytes
    except Exception:
        return None
