"""What the engine knows about parallel training. `replicated/` and `fsdp/` each implement the two protocols."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.model.master_weights import MasterWeights, Tensors
from launcher.model.state.forward_state import ForwardState
from launcher.parallel.local_optimizer import Piece
from launcher.parallel.norms import Norms
from launcher.parallel.reducers.base import GradientReducer, Gradients
from launcher.parallel.slices import Shard
from launcher.precision.levels import Precision

T = TypeVar("T")


class ParallelOptimizer(Protocol):
    """One torch optimizer on all ranks. After the reducer, a step calls `local_norms`, `set_gradients` and `step`."""

    parameters: list[torch.Tensor]  # the model's own, in the order of the optimizer's groups
    weights: list[torch.Tensor]  # what an update changes: each parameter's fp32 master weight, or else its own data
    reducer: GradientReducer
    shard: Shard | None  # the slices of `weights` that this rank updates; None if it is not given slices
    has_plain_parameters: bool  # whether the torch optimizer updates the model's parameters, and those are whole

    @property
    def overlaps(self) -> bool:
        """Whether gradients are sent during the backward pass."""

    @property
    def sums_16_bits(self) -> bool:
        """Whether a trained weight has 16 bits and no master weight."""
        return any(weight.element_size() <= 2 for weight in self.weights)

    def own_parts(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For tensors like `weights`, the plain tensors that this rank holds of them."""

    def local_norms(self, gradients: Gradients) -> Norms:
        """This rank's part of the gradient's norm, for each parameter. The squares from all ranks add up."""

    def set_gradients(self, factor: float, used: Sequence[bool]) -> None:
        """Gives the optimizer the reduced gradients times `factor`."""

    def step(self, *closure: Callable[[], float]) -> None:
        """Afterwards the model has the new weights on all ranks."""

    def follow_parameters(self) -> None:
        """Finds the parameters that `p.data = ...` or `set_` has moved, as an RNN's `flatten_parameters` does."""

    def copy_masters_to_model(self) -> None:
        """Comes after other code than `step` has changed `weights`."""

    def added_parameters(self) -> list[torch.Tensor]:
        """The parameters that the optimizer has got since, as from `add_param_group`."""

    def applied_gradients(self) -> Gradients:
        """For a hook: each parameter's whole gradient, as `set_gradients` gave it. One rank may call it alone."""

    def replace_gradients(self, gradients: Gradients) -> None:
        """Gives the optimizer what a hook has made of `applied_gradients`."""

    def forget_gradients(self) -> None:
        """From now on until the next update, `applied_gradients` has none."""

    def showing_parameters(self) -> AbstractContextManager[None]:
        """Inside, the torch optimizer has `parameters` in its groups, and as the keys of its state."""

    def full_gradients(self) -> dict[int, torch.Tensor]:
        """The last update's gradients by parameter index, on rank 0. All ranks must call it."""

    def state_pieces(self) -> list[Piece]:
        """The part of the optimizer's state that this rank saves."""

    def load_state_pieces(self, pieces: list[Piece], groups: list[dict[str, Any]]) -> None:
        """Takes over pieces that cover exactly what this rank updates, and the saved parameter groups."""

    def release(self) -> None:
        """Ends the use of this object."""


class Strategy(Protocol):
    """Decides where a model's weights are, how its gradients are summed, and which rank updates what."""

    shards_weights: bool
    weights: MasterWeights
    collectives: ForwardCollectives
    state: ForwardState

    def distribute(self, optimizer: Optimizer) -> ParallelOptimizer:
        """All ranks must call it."""

    def redistribute(self, optimizer: Optimizer, earlier: ParallelOptimizer) -> ParallelOptimizer:
        """`distribute` for an optimizer that has got more parameters."""

    def run(self, function: Callable[[], T]) -> T:
        """Every pass through the model runs inside this call."""

    def wait_for_passes(self) -> None:
        """Returns when no other rank's pass needs this rank's weights. All ranks must call it."""

    def exposing(self, optimizers: Sequence[ParallelOptimizer]) -> AbstractContextManager[None]:
        """Goes around hooks, on all ranks. The weights are whole and in full precision, and changes to them last."""

    def replaying(self, precision: Precision) -> AbstractContextManager[list[torch.Tensor]]:
        """Goes around a pass that a diagnosis runs again. The list gets what is not finite of sharded gradients."""

    def whole_weights(self) -> Tensors:
        """The tensors of `weights.state`, with any that are sharded gathered. One rank may call it alone."""

    def check_replicas(self, tensors: Tensors, step: int) -> None:
        """Raises on all ranks if those that should have the same `tensors` do not."""
