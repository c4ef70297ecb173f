"""Keeping FSDP2's collectives matched when the ranks do different work.

Every rank must join each all-gather and each reduce-scatter of a block. So a rank announces each of them first, in one
small sum on the host, and the ranks that do not need it join it for the others. That is how an idle rank takes part in
a step without running the model, and how the ranks can validate or generate different amounts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.parallel.forward_collectives import always_allowed
from launcher.parallel.sharded.in_shared_memory import HostBuffers, SharedRows
from launcher.torch_private import finish_fsdp_backward, reduce_fsdp_gradients

LEAVE_OUT = "Leave such modules out of the recipe's blocks(). Their weights are then gathered for the whole pass."


class _Kind(IntEnum):
    """What a rank asks of the others. Of several requests, the largest is served first."""

    NOTHING = 0
    START_BACKWARD = 1
    COPY = 2
    FORWARD_GATHER = 3
    # FSDP2 is already inside these when they are announced, so the rank cannot serve another request first.
    BACKWARD_GATHER = 4
    REDUCE = 5


@dataclass(frozen=True)
class Unit:
    """A module that FSDP2 wraps: the root, which is first, or a block."""

    name: str
    module: Any
    parameters: list[torch.nn.Parameter]  # DTensors
    places: list[list[tuple[torch.nn.Module, str]]]  # for each parameter, the modules that have it, and its names

    def current_parameters(self) -> list[torch.nn.Parameter]:
        return [getattr(*places[0]) for places in self.places]

    @property
    def is_gathered(self) -> bool:
        return not self.places or getattr(*self.places[0][0]) is not self.parameters[0]


def gathered(tensor: torch.Tensor, context: Context) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    with context.collective:
        return tensor.full_tensor()


class Requests:
    """Announces this rank's collectives, and joins those of the other ranks. `units` are in the model's order."""

    def __init__(self, units: Sequence[Unit], shards: int, context: Context) -> None:
        self._units, self._context = units, context
        self._is_announced = self._has_served_reduce = False
        self.in_forward = False
        self.reductions = 0  # how many reduce-scatters there have been
        self.local_sums: list[torch.Tensor] = []  # of this rank's own gradients, before each of those
        self._group: Any = None
        if context.shared_memory is None:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=context.timeout))
        is_on_host = context.device.type == "cpu" and shards == context.size
        self._shared = SharedRows.open([unit.parameters for unit in units], context) if is_on_host else None
        self.host_buffers = HostBuffers()
        self.is_alone = False  # after an error: a pass gathers nothing, and gets this rank's part in every place
        for index, unit in enumerate(units):
            if unit.parameters:
                unit.module.set_custom_all_gather(_AllGather(self, index))
                unit.module.set_custom_reduce_scatter(_ReduceScatter(self, index))

    def before_forward(self, index: int) -> None:
        """Returns when all ranks are about to gather this unit. The caller must then have FSDP2 gather it."""
        self._wait_for(_Kind.FORWARD_GATHER, index)
        self._is_announced = True

    def before_backward(self) -> None:
        """Returns when no rank is in a forward pass."""
        self._wait_for(_Kind.START_BACKWARD)

    def whole_copies(self, index: int) -> list[torch.Tensor]:
        """A unit's parameters as plain tensors, without rounding. The other ranks need not ask for them too."""
        self._wait_for(_Kind.COPY, index)
        return self._join_copy(self._units[index])

    def serve(self) -> None:
        """Joins the other ranks' collectives until all ranks have called this."""
        self._wait_for(_Kind.NOTHING)
        if self._has_served_reduce:
            self._has_served_reduce = False
            finish_fsdp_backward(self._units[0].module)

    def all_gather(self, index: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        if self.is_alone:
            output.view(-1, len(own)).copy_(own.clone())
            return None
        self._announce(_Kind.BACKWARD_GATHER, index)
        if self._shared:
            return self._shared.all_gather(output, own)
        with always_allowed(), self._context.collective:
            return dist.all_gather_single(output, own, **options)

    def reduce_scatter(self, index: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        self._announce(_Kind.REDUCE, index)
        self.reductions += 1
        self.local_sums.append(own.sum())
        if self._shared:
            return self._shared.reduce_scatter(output, own)
        with self._context.collective:
            return dist.reduce_scatter_single(output, own, **options)

    def _announce(self, kind: _Kind, index: int) -> None:
        if self._is_announced:
            self._is_announced = False
        elif self.in_forward:
            raise TrainingError(
                f"The loss takes a derivative through {self._units[index].name}, as a gradient penalty does. With "
                f"shard_model, a block can run only one backward pass.\n  {LEAVE_OUT}"
            )
        else:
            self._wait_for(kind, index)

    def _wait_for(self, kind: _Kind, index: int = 0) -> None:
        # The latest block goes first. So ranks that are out of step come together again at the start of the next pass.
        while not self.is_alone and (chosen := self._choose(kind, index)) != (kind, index):
            if chosen[0] == _Kind.REDUCE:
                self._is_announced = self._has_served_reduce = True
                reduce_fsdp_gradients(self._units[chosen[1]].module)
            elif chosen[0] == _Kind.COPY:
                self._join_copy(self._units[chosen[1]])
            elif chosen[0] != _Kind.START_BACKWARD:
                self._join_gather(self._units[chosen[1]])

    def _join_copy(self, unit: Unit) -> list[torch.Tensor]:
        return [gathered(parameter.detach(), self._context) for parameter in unit.parameters]

    def _join_gather(self, unit: Unit) -> None:
        is_needed_here = unit.is_gathered
        unit.module.reshard()
        self._is_announced = True
        unit.module.unshard()
        if not is_needed_here:
            unit.module.reshard()

    def _choose(self, kind: _Kind, index: int) -> tuple[int, int]:
        context, count = self._context, len(self._units)
        table = [0.0] * context.size
        table[context.rank] = kind * count + index
        with always_allowed():
            requests = [divmod(int(code), count) for code in context.sum_at_once(table, self._group)]
        chosen = max(requests)
        if chosen[0] >= _Kind.BACKWARD_GATHER:
            for rank, request in enumerate(requests):
                if request != chosen and request[0] != _Kind.NOTHING:
                    raise TrainingError(self._describe({rank: request[1], requests.index(chosen): chosen[1]}))
        return chosen

    def _describe(self, units_by_rank: dict[int, int]) -> str:
        where = " and ".join(f"rank {rank} needs {self._units[i].name}" for rank, i in sorted(units_by_rank.items()))
        return (
            f"The ranks ran different blocks: in the backward pass, {where}. With shard_model, every micro-batch must "
            "run the same blocks in the same order. Layers that are dropped at random, or that only some examples "
            f"use, do not.\n  {LEAVE_OUT}"
        )


class _Collective:
    """What FSDP2 calls in place of one of its own collectives."""

    def __init__(self, requests: Requests, index: int) -> None:
        self.requests, self.index = requests, index

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type == "cpu":
            return self.requests.host_buffers.empty(size, dtype)
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return self.requests.all_gather(self.index, output_tensor, input_tensor, **options)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return self.requests.reduce_scatter(self.index, output_tensor, input_tensor, **options)
