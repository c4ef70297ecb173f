"""One torch optimizer on a sharded model. Each rank has only the state of its own part of the weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal
from launcher.parallel.fsdp.model import ShardedModel
from launcher.parallel.fsdp.reducer import ShardedReducer
from launcher.parallel.fsdp.requests import gathered
from launcher.parallel.local_optimizer import LocalOptimizer, Piece, has_weight_shape, not_elementwise
from launcher.parallel.norms import Norms
from launcher.parallel.optimizer_list import members_of, needs_closure, parameters_of
from launcher.parallel.reducers.base import Gradients
from launcher.parallel.strategy import ParallelOptimizer


class ShardedOptimizer(ParallelOptimizer):
    """Its `weights` and its saved state are DTensors, except for the parameters that stay whole.

    An optimizer that updates each element independently is given this rank's parts as plain tensors, which is faster.
    Any other is given the DTensors, whose ops communicate where they must.
    """

    has_plain_parameters = False

    def __init__(self, optimizer: Optimizer, model: ShardedModel, context: Context) -> None:
        members = members_of(optimizer)
        if needs_closure(members[0]):
            why = f"{type(optimizer).__name__} works on one vector of all the weights."
            raise refusal("shard_model", why, "Use another optimizer, or shard_model=false.")
        self._optimizer, self._context, self.shard = optimizer, context, None
        self.parameters = parameters_of(optimizer)
        self.weights = [parameter.detach() for parameter in self.parameters]
        self.reducer = self._reducer = ShardedReducer(self.parameters, model, context)
        self._on_dtensors = [member for member in members if not_elementwise(member)]
        kept = {id(parameter) for member in self._on_dtensors for parameter in parameters_of(member)}
        self._as_parts = {i for i, p in enumerate(self.parameters) if isinstance(p, DTensor) and id(p) not in kept}
        for index in self._as_parts:
            if state := optimizer.state.get(self.parameters[index]):  # Adagrad makes its state when it is built.
                state.update(_parts_of(state))
        targets = [_part(weight) if i in self._as_parts else weight for i, weight in enumerate(self.weights)]
        self._applied: Gradients = [None] * len(self.parameters)
        self._local = LocalOptimizer(optimizer, targets, self._as_parts, None)

    @property
    def overlaps(self) -> bool:
        """FSDP2 sends them in hooks of its own, so the step and the compiler need not arrange for it."""
        return False

    def own_parts(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [_part(tensor) for tensor in tensors]

    def local_norms(self, gradients: Gradients) -> Norms:
        return self._reducer.local_norms()

    def set_gradients(self, factor: float, used: Sequence[bool]) -> None:
        gradients = self._reducer.scaled(factor)
        for index, parameter in enumerate(self.parameters):
            if isinstance(parameter, DTensor) and index not in self._as_parts:
                gradients[index] = parameter.grad
        self._local.set_gradients(gradients, used)
        triples = zip(self.parameters, gradients, used, strict=True)
        self._applied = [(p.grad if isinstance(p, DTensor) else g) if is_used else None for p, g, is_used in triples]

    def applied_gradients(self) -> Gradients:
        """Those of sharded parameters are DTensors."""
        pairs = zip(self._applied, self.weights, strict=True)
        return [g if g is None or isinstance(g, DTensor) else g.to(w.dtype, copy=True) for g, w in pairs]

    def replace_gradients(self, gradients: Gradients) -> None:
        self._applied = [
            distribute_tensor(g, p.device_mesh, p.placements, src_data_rank=None)
            if isinstance(p, DTensor) and type(g) is torch.Tensor
            else g
            for p, g in zip(self.parameters, gradients, strict=True)
        ]
        own = [_part(g) if index in self._as_parts else g for index, g in enumerate(self._applied)]
        self._local.set_gradients(own, [gradient is not None for gradient in own])

    def forget_gradients(self) -> None:
        self._applied = [None] * len(self.parameters)

    def showing_parameters(self) -> AbstractContextManager[None]:
        return self._local.showing(self.parameters)

    def step(self, *closure: Callable[[], float]) -> None:
        self._local.prepare_fused_kernels()
        for member in members_of(self._optimizer):
            if member not in self._on_dtensors:
                member.step()
                continue
            try:
                with implicit_replication():  # for the parameters that stay whole, and the optimizer's own tensors
                    member.step()
            except (RuntimeError, AssertionError, NotImplementedError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise TrainingError(
                    f"{type(member).__name__} failed on the sharded weights, which are DTensors: "
                    f"{str(error).splitlines()[0]}\n  Use an optimizer that supports FSDP2, or shard_model=false."
                ) from error
        # Only `parameter.grad` may hold a gradient, so that the next step frees it before it makes new ones.
        for group in self._optimizer.param_groups:
            for tensor in group["params"]:
                if type(tensor) is torch.Tensor and not tensor.requires_grad:
                    tensor.grad = None

    def follow_parameters(self) -> None:
        """FSDP2 does not let a parameter move."""

    def copy_masters_to_model(self) -> None:
        """The parameters are the master weights."""

    def added_parameters(self) -> list[torch.Tensor]:
        return self._local.added_parameters()

    def release(self) -> None:
        """Frees the gradients and the optimizer's state, at the end of training."""
        self.forget_gradients()
        self._reducer.free_gradients()
        for member in members_of(self._optimizer):
            member.state.clear()

    def full_gradients(self) -> dict[int, torch.Tensor]:
        gradients: dict[int, torch.Tensor] = {}
        for index, gradient in enumerate(self._applied):
            if gradient is not None:
                gradient = gathered(gradient, self._context).to_dense()
                gradients |= {index: gradient.to("cpu", copy=True)} if self._context.rank == 0 else {}
        return gradients

    def state_pieces(self) -> list[Piece]:
        """All ranks save their shards. Of the parameters that stay whole, rank 0 saves the state.

        Those come last, because a checkpoint joins the shards that have the same place in each rank's list.
        """
        in_shards, whole = list[Piece](), list[Piece]()
        for piece in self._local.state_pieces():
            weight = self.weights[piece["index"]]
            if piece["index"] in self._as_parts:
                piece["state"] = {key: _as_shard(key, value, weight) for key, value in piece["state"].items()}
            (in_shards if isinstance(weight, DTensor) else whole).append(piece)
        return in_shards + (whole if self._context.rank == 0 else [])

    def load_state_pieces(self, pieces: list[Piece], groups: list[dict[str, Any]]) -> None:
        local = [p | {"state": _parts_of(p["state"])} if p["index"] in self._as_parts else p for p in pieces]
        self._local.load(local, groups)


@torch.no_grad()
def _part(value: Any) -> Any:
    return value.to_local() if isinstance(value, DTensor) else value


def _parts_of(state: dict[str, Any]) -> dict[str, Any]:
    return {key: _part(value) for key, value in state.items()}


def _as_shard(key: str, value: Any, weight: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and has_weight_shape(key, value.shape, _part(weight))):
        return value
    return DTensor.from_local(value, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
