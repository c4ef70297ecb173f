"""One torch optimizer on a replicated model, with its gradient reducer, its master weights and its sharding."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.errors import TrainingError, refusal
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
from launcher.parallel.optimizer_list import members_of, parameters_of
from launcher.parallel.reducers.base import Gradients, LocalReducer
from launcher.parallel.reducers.buckets import BucketReducer
from launcher.parallel.reducers.choice import Facts, choose_reducer
from launcher.parallel.reducers.ddp import DdpReducer
from launcher.parallel.reducers.flat import FlatReducer
from launcher.parallel.reducers.sparse import SparseReducer, sparse_weights
from launcher.parallel.replicated.reducer import build_dense_reducer
from launcher.parallel.replicated.shard_gather import ShardGather
from launcher.parallel.settings import ParallelSettings
from launcher.parallel.slices import Shard, split_into_shards
from launcher.parallel.strategy import ParallelOptimizer
from launcher.torch_private import foreach_copy_, sparse_rows, step_hooks

# With fewer elements than this, the extra barrier of a sharded update costs more time than the sharding saves.
_MIN_ELEMENTS_TO_SHARD = 1 << 15


class ReplicatedOptimizer(ParallelOptimizer):
    """Each rank updates all weights, or only its shard and then gets the other ranks' shards."""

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
        self.parameters = parameters_of(optimizer)
        self.weights = [masters.get(id(parameter), parameter.detach()) for parameter in self.parameters]
        self._with_master = [i for i, parameter in enumerate(self.parameters) if id(parameter) in masters]
        self._addresses = list(map(torch.Tensor.data_ptr, self.parameters))
        as_rows = set() if settings.shard_optimizer else sparse_weights(model) & taking_sparse_gradients(optimizer)
        self._sparse = [index for index, parameter in enumerate(self.parameters) if id(parameter) in as_rows]
        sizes = [0 if id(parameter) in as_rows else parameter.numel() for parameter in self.parameters]
        self._shards = split_into_shards(sizes, context.size)
        shard = self._shards[context.rank]
        # Each rank takes the norm of its shard. If the bits must not depend on the ranks, rank 0 takes the whole norm.
        self._norm_shard: Shard = shard
        if settings.ordered:
            self._norm_shard = split_into_shards(sizes, 1)[0] if context.rank == 0 else []
        facts = self._facts(model)
        kind = choose_reducer(settings, facts)
        shards = not self._sparse and self._should_shard(settings, kind == "flat" and facts.has_shared_memory)
        self.shard = shard if shards else None
        self.reducer = build_dense_reducer(
            kind,
            model,
            self.parameters,
            self.weights,
            left_out=self._sparse,
            shard=shard,
            updates_only_shard=shards,
            collectives=collectives,
            settings=settings,
            context=context,
        )
        if self._sparse:
            self.reducer = SparseReducer(self.reducer, self.parameters, self._sparse, context, settings.ordered)
        # The gradients, which are used, and the reducer in whose shared memory the other ranks' shards of them are
        self._applied: tuple[Gradients, Sequence[bool], FlatReducer | None] | None = None
        self._gather: ShardGather | None = None
        # The other reducers multiply a few large buffers, which costs the host little.
        is_alone_on_gpu = isinstance(self.reducer, LocalReducer) and accelerator.is_gpu(context.device)
        may_unscale_in_step = is_alone_on_gpu and all(w.dtype is torch.float32 for w in self.weights)
        self._divisor = torch.ones((), dtype=torch.float32, device=context.device) if may_unscale_in_step else None
        self.unscales_in_step = self._has_stepped = False
        self.calls_kernels = False  # whether the last `step` ran nothing but fused kernels and copies
        self._local = LocalOptimizer(optimizer, self.weights, set(self._with_master), self.shard)
        self.has_plain_parameters = self._local.has_parameters

    def _facts(self, model: torch.nn.Module) -> Facts:
        context = self._context
        is_sparse = any(getattr(module, "sparse", None) is True for module in model.modules())
        is_frozen = not all(isinstance(p, torch.nn.Parameter) and p.requires_grad for p in self.parameters)
        has_shared_memory = context.shared_memory is not None and context.device.type == "cpu"
        return Facts(
            context.size, has_shared_memory, bool(self._with_master), self.sums_16_bits, is_sparse or is_frozen
        )

    def _should_shard(self, settings: ParallelSettings, in_shared_memory: bool) -> bool:
        possible = can_shard(self._optimizer, self.weights)
        if settings.shard_optimizer:
            if not possible:
                name = next(iter(not_elementwise(self._optimizer)), type(members_of(self._optimizer)[0]).__name__)
                why = f"{name} is not known to update each element of a weight independently."
                raise refusal("shard_optimizer=true", why, "Use shard_optimizer=false.")
            return self._context.size > 1
        large = sum(weight.numel() for weight in self.weights) >= _MIN_ELEMENTS_TO_SHARD
        return settings.shard_optimizer is None and not settings.restarts and in_shared_memory and possible and large

    @property
    def overlaps(self) -> bool:
        return isinstance(self.reducer, DdpReducer | BucketReducer)

    def own_parts(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(tensors)

    def local_norms(self, gradients: Gradients) -> Norms:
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
        self.give_gradients(self.scale_gradients(factor, used), used)

    def give_gradients(self, scaled: Gradients, used: Sequence[bool]) -> None:
        """Puts them in `.grad`, as copies if the optimizer needs another dtype or layout."""
        self._local.set_gradients(scaled, used)

    def scale_gradients(self, factor: float, used: Sequence[bool]) -> Gradients:
        """Multiplies the reduced gradients by `factor`, or leaves that to `step`."""
        self.unscales_in_step = self._divisor is not None and 0 < factor != 1.0 and can_unscale(self._optimizer)
        if self._divisor is not None and self.unscales_in_step:
            self._divisor.fill_(1 / factor)
        self._applied = self.reducer.scaled(1.0 if self.unscales_in_step else factor), used, self.shared_shards
        if self.shared_shards and any(step_hooks(each, "pre") for each in members_of(self._optimizer)):
            self._context.shared_memory_barrier()  # They may read the other ranks' shards.
        return self._applied[0]

    def applied_gradients(self) -> Gradients:
        if self._applied is None:
            return [None] * len(self.parameters)
        gradients, used, shared = self._applied
        triples = zip(shared.joined(self._shards) if shared else gradients, used, self.weights, strict=True)
        # They are copies, because a hook may keep them, and the next step writes to the reducer's memory.
        return [g.to(w.dtype, copy=not shared) if is_used and g is not None else None for g, is_used, w in triples]

    def replace_gradients(self, gradients: Gradients) -> None:
        used = [gradient is not None for gradient in gradients]
        self._applied = gradients, used, None
        self.give_gradients(gradients, used)

    def forget_gradients(self) -> None:
        self._applied = None

    def showing_parameters(self) -> AbstractContextManager[None]:
        return self._local.showing(self.parameters)

    @property
    def shared_shards(self) -> FlatReducer | None:
        """The reducer, if each rank has only its shard of the gradients, in shared memory."""
        reducer = self.reducer
        return (
            reducer
            if self.shard is not None and isinstance(reducer, FlatReducer) and reducer.in_shared_memory
            else None
        )

    def step(self, *closure: Callable[[], float]) -> None:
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
        self._has_stepped, self.calls_kernels = True, calls is not None and self.shard is None
        if self.shard is not None:
            self._gather_weights()
        self.copy_masters_to_model(only_updated_rows=True)

    @torch.no_grad()
    def _gather_weights(self) -> None:
        if shared := self.shared_shards:
            shared.gather_weights(self.weights, self._shards)
        else:
            self._gather = self._gather or ShardGather(self.weights, self._shards, self._context)
            self._gather()

    def follow_parameters(self) -> None:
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
        """Leaves the torch optimizer with the model's own parameters."""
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
        pieces = self._local.gradient_pieces()
        if self.shard is not None:
            pieces = [piece for own in self._context.gather_on_rank_0(pieces) for piece in own]
        return {index: state["grad"] for index, state in join_pieces(pieces, self.weights).items()}

    def state_pieces(self) -> list[Piece]:
        """Without sharding, rank 0 saves all of the state."""
        return self._local.state_pieces() if self.shard is not None or self._context.rank == 0 else []

    def load_state_pieces(self, pieces: list[Piece], groups: list[dict[str, Any]]) -> None:
        self._local.load(pieces, groups)
