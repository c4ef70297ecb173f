"""The parallel strategy in which every rank holds the whole model.

A strategy decides where the weights are, how gradients are summed, and which rank updates what. The engine and the step
know the parallelism only through the two classes here.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer

from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.errors import TrainingError, refusal
from launcher.model.master_weights import MasterWeights, Tensors
from launcher.model.state.forward_state import ForwardState
from launcher.parallel.fused_update import can_unscale, kernel_calls, step_through_torch
from launcher.parallel.local_optimizer import (
    LocalOptimizer,
    Piece,
    can_shard,
    join_pieces,
    not_elementwise,
    taking_sparse_gradients,
)
from launcher.parallel.norms import Norms, norms_by_parameter
from launcher.parallel.optimizer_list import members_of
from launcher.parallel.reducers.base import GradientReducer, Gradients, LocalReducer
from launcher.parallel.reducers.buckets import BucketPlan, BucketReducer, plan_buckets
from launcher.parallel.reducers.ddp import DdpReducer
from launcher.parallel.reducers.flat import FlatReducer
from launcher.parallel.reducers.sparse import SparseReducer, sparse_weights
from launcher.parallel.replicas import broadcast_model, check_replicas
from launcher.parallel.replicated.shard_gather import ShardGather
from launcher.parallel.slices import Shard, split_into_shards
from launcher.precision.levels import TORCH_DTYPES, Precision
from launcher.torch_private import foreach_copy_, sparse_rows

T = TypeVar("T")

# With fewer elements than this, the extra barrier of a sharded update costs more time than the sharding saves.
_MIN_ELEMENTS_TO_SHARD = 1 << 15


@dataclass(frozen=True)
class ParallelSettings:
    """The part of the resolved settings that says how the ranks work together."""

    # "ddp_if_possible" gives way to "flat" for an optimizer with sparse gradients or frozen parameters.
    reducer: Literal["flat", "ddp", "ddp_if_possible"]
    sharding: Literal["always", "never", "if_large"]
    compression: str  # "none", "fp16" or "bf16"
    bucket_mb: float
    ordered: bool  # sum in the order of the data, so that the bits do not depend on the number of ranks
    ddp_setting: str  # what the user typed to get `reducer="ddp"`, for messages
    replays: bool = False  # whether passes may be replayed as CUDA graphs


class ReplicatedStrategy:
    """Prepares a model for data-parallel training at a precision. `trained` has the `id` of each trained parameter."""

    shards_weights = False

    def __init__(
        self,
        model: torch.nn.Module,
        precision: Precision,
        trained: Collection[int],
        settings: ParallelSettings,
        context: Context,
    ) -> None:
        self._model, self._settings, self._context = model, settings, context
        for parameter in model.parameters():
            # Flat tensors and shards need each parameter's memory to have no gaps.
            if not parameter.is_sparse and torch.empty_like(parameter, device="meta").stride() != parameter.stride():
                parameter.data = parameter.data.contiguous()
        broadcast_model(model, context)
        self.weights = MasterWeights(model, precision, trained)
        self.collectives = ForwardCollectives(model, context)
        self.state = ForwardState(model, self.weights, self.collectives, context, settings.ordered)

    def distribute(self, optimizer: Optimizer) -> "ParallelOptimizer":
        masters = self.weights.masters
        return ParallelOptimizer(optimizer, self._model, masters, self.collectives, self._settings, self._context)

    def redistribute(self, optimizer: Optimizer, earlier: "ParallelOptimizer") -> "ParallelOptimizer":
        """For an optimizer that has got more parameters. Those may be new, so they take the values of rank 0."""
        added = earlier.added_parameters()
        broadcast_model(torch.nn.ParameterList(added), self._context)
        for parameter in added:
            self.weights.start_training(parameter)
        earlier.release()
        # The parameters may belong to new modules, which have state of their own.
        findings: dict[str, Any] = self.state.state_dict() | {"values": {}}
        self.state = ForwardState(self._model, self.weights, self.collectives, self._context, self._settings.ordered)
        self.state.load_state_dict(findings)
        return self.distribute(optimizer)

    def run(self, function: Callable[[], T]) -> T:
        """Every pass through the model runs inside this call."""
        return function()

    def wait_for_passes(self) -> None:
        """Returns when no other rank's pass needs this rank's weights. All ranks must call it."""

    def replaying(self, precision: Precision) -> AbstractContextManager[list[torch.Tensor]]:
        """Goes around a pass that a diagnosis runs again. The list gets what is not finite of sharded gradients."""
        return nullcontext([])

    def whole_weights(self) -> Tensors:
        """The tensors of `weights.state`, with any that are sharded gathered. One rank may call it alone."""
        return self.weights.state({})[0]

    def check_replicas(self, tensors: Tensors, step: int) -> None:
        check_replicas(tensors, step, self._context)


class ParallelOptimizer:
    """One torch optimizer on all ranks, with its gradient reducer, its master weights and its sharding."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: torch.nn.Module,
        masters: dict[int, torch.Tensor],
        collectives: ForwardCollectives,
        settings: ParallelSettings,
        context: Context,
    ) -> None:
        self._optimizer, self._context = optimizer, context
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # What an update changes: each parameter's fp32 master weight if it has one, and otherwise its own data.
        self.weights = [masters.get(id(parameter), parameter.detach()) for parameter in self.parameters]
        self._with_master = [i for i, parameter in enumerate(self.parameters) if id(parameter) in masters]
        self._addresses = list(map(torch.Tensor.data_ptr, self.parameters))
        as_rows = set() if settings.sharding == "always" else sparse_weights(model) & taking_sparse_gradients(optimizer)
        self._sparse = [index for index, parameter in enumerate(self.parameters) if id(parameter) in as_rows]
        sizes = [0 if id(parameter) in as_rows else parameter.numel() for parameter in self.parameters]
        self._shards = split_into_shards(sizes, context.size)
        shard = self._shards[context.rank]
        # Each rank takes the norm of its shard. If the bits must not depend on the ranks, rank 0 takes the whole norm.
        self._norm_shard: Shard = shard
        if settings.ordered:
            self._norm_shard = split_into_shards(sizes, 1)[0] if context.rank == 0 else []
        self._sharded = not self._sparse and self._should_shard(settings)
        self.reducer = self._make_dense_reducer(settings, model, collectives)
        if self._sparse:
            self.reducer = SparseReducer(self.reducer, self.parameters, self._sparse, context, settings.ordered)
        self._gather: ShardGather | None = None
        # The other reducers multiply a few large buffers, which costs the host little.
        is_alone_on_gpu = isinstance(self.reducer, LocalReducer) and accelerator.is_gpu(context.device)
        may_unscale_in_step = is_alone_on_gpu and all(w.dtype is torch.float32 for w in self.weights)
        self._divisor = torch.ones((), dtype=torch.float32, device=context.device) if may_unscale_in_step else None
        self.unscales_in_step = self._has_stepped = False
        self.calls_kernels = False  # whether the last `step` ran nothing but fused kernels and copies
        self._local = LocalOptimizer(optimizer, self.weights, set(self._with_master), shard if self._sharded else None)

    def _should_shard(self, settings: ParallelSettings) -> bool:
        possible = can_shard(self._optimizer, self.weights)
        if settings.sharding == "always":
            if not possible:
                name = next(iter(not_elementwise(self._optimizer)), type(members_of(self._optimizer)[0]).__name__)
                why = f"{name} is not known to update each element of a weight independently."
                raise refusal("shard_optimizer=true", why, "Use shard_optimizer=false.")
            return self._context.size > 1
        large = sum(weight.numel() for weight in self.weights) >= _MIN_ELEMENTS_TO_SHARD
        return settings.sharding == "if_large" and possible and large

    def _make_dense_reducer(
        self, settings: ParallelSettings, model: torch.nn.Module, collectives: ForwardCollectives
    ) -> GradientReducer:
        context = self._context
        # It gets an empty tensor in the place of each table whose gradient is summed as rows.
        parameters, weights = list(self.parameters), list(self.weights)
        for index in self._sparse:
            parameters[index] = weights[index] = torch.empty(0, device=context.device)
        sparse = any(getattr(module, "sparse", None) is True for module in model.modules())
        if context.size == 1 and not self._with_master and not settings.ordered:
            return LocalReducer(parameters)
        suits_ddp = not sparse and all(isinstance(p, torch.nn.Parameter) and p.requires_grad for p in self.parameters)
        if settings.reducer == "ddp" and not suits_ddp:
            why = "That needs DDP, and this optimizer has sparse gradients or frozen parameters."
            raise refusal(settings.ddp_setting, why, "Use exchange=auto and gradient_compression=null.")
        uses_ddp = settings.reducer != "flat" and suits_ddp
        has_shared_memory = context.shared_memory is not None and context.device.type == "cpu"
        if not uses_ddp and (has_shared_memory or settings.ordered or context.size == 1):
            shard = self._shards[context.rank]
            return FlatReducer(parameters, weights, shard, context, settings.ordered, self._sharded)
        places = {id(parameter): place for place, parameter in enumerate(model.parameters())}
        order = sorted(range(len(self.parameters)), key=lambda index: places.get(id(self.parameters[index]), -1))
        if uses_ddp:
            ddp = DdpReducer(self.parameters, order, context, settings.bucket_mb, settings.compression)
            if not settings.replays or self.sums_16_bits:
                return ddp
            # DDP cannot send what a CUDA graph has computed. With its buckets, our sums have the bits of its own.
            plan = BucketPlan(ddp.bucket_indices(), True, TORCH_DTYPES.get(settings.compression))
            ddp.close()
            del ddp
        else:
            plan = plan_buckets(parameters, order, settings.bucket_mb * 2**20)
        # The model's own collectives must come in the same order on all ranks, so no bucket may come between them.
        return BucketReducer(parameters, weights, plan, context, must_wait=lambda: collectives.seen)

    @property
    def sums_16_bits(self) -> bool:
        """Whether a trained weight has 16 bits and no master weight."""
        return any(weight.element_size() <= 2 for weight in self.weights)

    @property
    def overlaps(self) -> bool:
        """Whether gradients are sent during the backward pass."""
        return isinstance(self.reducer, DdpReducer | BucketReducer)

    @property
    def is_sharded(self) -> bool:
        return self._sharded

    @property
    def shard(self) -> Shard | None:
        """The slices of the weights that this rank updates, or None if it updates all of them."""
        return self._shards[self._context.rank] if self._sharded else None

    @property
    def can_shard(self) -> bool:
        return can_shard(self._optimizer, self.weights)

    def own_parts(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For tensors like `weights`, the plain tensors that this rank holds of them."""
        return list(tensors)

    def local_norms(self, gradients: Gradients) -> Norms:
        """This rank's part of the gradient's norm, for each parameter. The squares from all ranks add up."""
        parts = {}
        for part in self._norm_shard:
            gradient = gradients[part.index]
            if gradient is not None:
                own = gradient if part.stop - part.start == gradient.numel() else part.of(gradient)
                # A sum in fp32 for a 16-bit weight has overflowed if it does not fit the weight's dtype.
                dtype = self.weights[part.index].dtype
                parts[part.index] = own if own.dtype is dtype else own.to(dtype)
        for index in self._sparse if self._context.rank == 0 else ():
            if (gradient := gradients[index]) is not None:
                parts[index] = gradient.values().to(self.weights[index].dtype)
        return norms_by_parameter(parts, self._context.device)

    def set_gradients(self, factor: float, used: Sequence[bool]) -> None:
        """Gives the optimizer the reduced gradients times `factor`."""
        self._local.set_gradients(self.scale_gradients(factor), used)

    def scale_gradients(self, factor: float) -> Gradients:
        """Multiplies the reduced gradients by `factor`, or leaves that to `step`."""
        self.unscales_in_step = self._divisor is not None and 0 < factor != 1.0 and can_unscale(self._optimizer)
        if self._divisor is not None and self.unscales_in_step:
            self._divisor.fill_(1 / factor)
        return self.reducer.scaled(1.0 if self.unscales_in_step else factor)

    def step(self, *closure: Callable[[], float]) -> None:
        """Afterwards the model has the new weights on all ranks."""
        self.follow_parameters()
        self._local.prepare_fused_kernels()
        divisor = self._divisor if self.unscales_in_step else None
        # A scheduler warns unless it has seen one call of the optimizer's own `step`.
        calls = kernel_calls(self._optimizer, divisor) if self._has_stepped else None
        if calls is None:
            step_through_torch(self._optimizer, divisor, *closure)
        with torch.no_grad():
            for call in calls or ():
                call()
        self._has_stepped, self.calls_kernels = True, calls is not None and not self._sharded
        if self._sharded:
            self._gather_weights()
        self.copy_masters_to_model(only_updated_rows=True)

    @torch.no_grad()
    def _gather_weights(self) -> None:
        if isinstance(self.reducer, FlatReducer) and self.reducer.in_shared_memory:
            self.reducer.gather_weights(self.weights, self._shards)
        else:
            self._gather = self._gather or ShardGather(self.weights, self._shards, self._context)
            self._gather()

    def follow_parameters(self) -> None:
        """Finds the parameters that `p.data = ...` or `set_` has moved, as an RNN's `flatten_parameters` does."""
        if self._addresses == list(map(torch.Tensor.data_ptr, self.parameters)):
            return
        with_master = set(self._with_master)
        for index, (parameter, weight) in enumerate(zip(self.parameters, self.weights, strict=True)):
            if parameter.shape != weight.shape or (parameter.dtype != weight.dtype and index not in with_master):
                raise TrainingError(
                    f"A trained parameter of shape {tuple(weight.shape)} has become a {parameter.dtype} tensor of "
                    f"shape {tuple(parameter.shape)}.\n  Give it its final shape and dtype before training starts."
                )
            if index in with_master:
                continue
            if parameter.stride() == weight.stride():
                weight.data = parameter.data
            else:  # The shards and the optimizer's state depend on the memory format, so that stays.
                parameter.data = weight.copy_(parameter.data)
        self._local.follow_weights()
        self._gather = None
        self._addresses = list(map(torch.Tensor.data_ptr, self.parameters))

    def added_parameters(self) -> list[torch.Tensor]:
        return self._local.added_parameters()

    def release(self) -> None:
        """Leaves the torch optimizer with the model's own parameters. This object is then no longer used."""
        self._local.release(self.parameters)
        if isinstance(self.reducer, DdpReducer):
            self.reducer.close()

    @torch.no_grad()
    def copy_masters_to_model(self, only_updated_rows: bool = False) -> None:
        indices = self._with_master
        for index in set(self._sparse).intersection(indices) if only_updated_rows else ():
            parameter, master = self.parameters[index], self.weights[index]
            if master.grad is not None and master.grad.is_sparse:
                rows, indices = sparse_rows(master.grad)[0], [other for other in indices if other != index]
                parameter.index_copy_(0, rows, master[rows].to(parameter.dtype))
        if indices:
            foreach_copy_([*map(self.parameters.__getitem__, indices)], [*map(self.weights.__getitem__, indices)])

    def full_gradients(self) -> dict[int, torch.Tensor]:
        """The last update's gradients by parameter index, on rank 0. All ranks must call it."""
        pieces = self._local.gradient_pieces()
        if self._sharded:
            pieces = [piece for own in self._context.gather_on_rank_0(pieces) for piece in own]
        return {index: state["grad"] for index, state in join_pieces(pieces, self.weights).items()}

    def state_pieces(self) -> list[Piece]:
        """The part of the optimizer's state that this rank saves. Without sharding, rank 0 saves all of it."""
        return self._local.state_pieces() if self._sharded or self._context.rank == 0 else []

    def load_state_pieces(self, pieces: list[Piece], groups: list[dict[str, Any]]) -> None:
        self._local.load(pieces, groups)
