"""Keeping FSDP2's collectives matched when the ranks do different work.

Every rank must join each all-gather and each reduce-scatter of a block. So a rank announces each of them first, in one
small sum on the host, and the ranks that do not need it join it for the others. That is how an idle rank takes part in
a step without running the model, and how the ranks can validate or generate different amounts.

Usually all ranks repeat their last pass. They see that in the sum for a pass's first request, and then run that
sequence of collectives without further sums. Every rank joins all of it, also one whose pass turns out to differ.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import always_allowed
from launcher.errors import TrainingError
from launcher.parallel.fsdp.in_shared_memory import HostBuffers, SharedRows
from launcher.parallel.fsdp.sequences import Kind, Request, Sequences
from launcher.parallel.fsdp.stalls import Stalls
from launcher.torch_private import finish_fsdp_backward, reduce_fsdp_gradients, set_parameter, without_torch_function

LEAVE_OUT = "Leave such modules out of the recipe's blocks(). Their weights are then gathered for the whole pass."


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
    with context.collective, torch.no_grad(), without_torch_function():
        return tensor.full_tensor()


class Requests:
    """Announces this rank's collectives, and joins those of the other ranks. `units` are in the model's order."""

    def __init__(self, units: Sequence[Unit], shards: int, context: Context) -> None:
        self._units, self._context = units, context
        self._is_announced = self._has_served_reduce = False
        self._sequences = Sequences()
        self._agreed: deque[Request] = deque()  # what all ranks will run next, without announcing it
        self._joined_with_zeros = 0  # since the last sum
        self.stalls = Stalls(context)
        self.purpose: Hashable = None  # of the passes, such as a phase; each has its own sequences
        self.sums_replicas = False
        self.in_forward = False
        self.exposed: list[DTensor] = []  # what a hook may ask for; the same on all ranks
        self.before_using_shards: Callable[[], None] = lambda: None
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

    def begin_forward(self) -> None:
        self._sequences.begin((self.purpose, torch.is_grad_enabled()))

    def before_forward(self, index: int) -> None:
        """Returns when all ranks are about to gather this unit. The caller must then have FSDP2 gather it."""
        self.before_using_shards()
        self._wait_for(Request(Kind.FORWARD_GATHER, index))
        self._is_announced = True
        self.stalls.needs_weights(index)

    def end_forward(self) -> None:
        """With gradients, it returns when no rank is in a forward pass."""
        forward = self._sequences.end()
        while self._agreed and not self.is_alone:
            self._join(*self._next_agreed()[:2])
        if torch.is_grad_enabled():
            self._wait_for(Request(Kind.START_BACKWARD))
            self._sequences.begin((self.purpose, forward))

    def whole_copies(self, index: int) -> list[torch.Tensor]:
        """A unit's parameters as plain tensors, without rounding. The other ranks need not ask for them too."""
        self.before_using_shards()
        self._sequences.end()
        self._wait_for(Request(Kind.COPY, index))
        return self._join_copy(self._units[index])

    def whole_tensor(self, number: int) -> torch.Tensor:
        """A plain copy of one of `exposed`."""
        self._sequences.end()
        self._wait_for(Request(Kind.WHOLE_TENSOR, number))
        return gathered(self.exposed[number], self._context)

    def wait_for_readers(self) -> None:
        """Comes before a hook changes this rank's shard. A rank that is behind must still read the old values."""
        self._sequences.end()
        self._wait_for(Request(Kind.START_BACKWARD))

    def serve(self) -> None:
        """Joins the other ranks' collectives until all ranks have called this."""
        self.before_using_shards()
        self._sequences.end()
        self._wait_for(Request(Kind.NOTHING))
        if self._has_served_reduce:
            self._has_served_reduce = False
            finish_fsdp_backward(self._units[0].module)

    def all_gather(self, index: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        if self.is_alone:
            output.view(-1, len(own)).copy_(own.clone())
            return None
        self._announce(Request(Kind.BACKWARD_GATHER, index, own.numel(), own.dtype, self.sums_replicas))
        if self._shared:
            return self._shared.all_gather(output, own)
        with always_allowed(), self.stalls.collective(index):
            return dist.all_gather_single(output, own, **options)

    def reduce_scatter(self, index: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        self._announce(Request(Kind.REDUCE, index, output.numel(), own.dtype, self.sums_replicas))
        self.reductions += 1
        self.local_sums.append(own.sum())
        if self._shared:
            return self._shared.reduce_scatter(output, own)
        with self.stalls.collective():
            return dist.reduce_scatter_single(output, own, **options)

    def _announce(self, request: Request) -> None:
        if self._is_announced:
            self._is_announced = False
        elif self.in_forward:
            raise TrainingError(
                f"The loss takes a derivative through {self._units[request.unit].name}, as a gradient penalty does. "
                f"With shard_model, a block can run only one backward pass.\n  {LEAVE_OUT}"
            )
        else:
            self._wait_for(request)

    def _wait_for(self, request: Request) -> None:
        expected = self._sequences.add(request)
        while not self.is_alone:
            if not self._agreed:
                kind, index, all_expect_it = self._choose(request, expected.digest)
                if (kind, index) == request[:2]:
                    self._agreed.extend(expected.requests[1:] if all_expect_it else ())
                    return
                self._join(kind, index)
            elif (agreed := self._next_agreed()) == request:
                return
            elif request.kind < Kind.BACKWARD_GATHER:
                self._join(agreed.kind, agreed.unit)
            else:
                self._join_with_zeros(agreed)
                while self._agreed:
                    self._join_with_zeros(self._next_agreed())

    def _next_agreed(self) -> Request:
        if self._shared:
            self._context.shared_memory_barrier()  # No rank still reads the rows of the last collective.
        return self._agreed.popleft()

    def _join(self, kind: Kind, index: int) -> None:
        if kind == Kind.REDUCE:
            self._is_announced = self._has_served_reduce = True
            self.stalls.has_gradients()
            reduce_fsdp_gradients(self._units[index].module)
            self._is_announced = False  # A unit that is frozen now had nothing to reduce.
        elif kind == Kind.WHOLE_TENSOR:
            gathered(self.exposed[index], self._context)
        elif kind == Kind.COPY:
            self._join_copy(self._units[index])
        elif kind != Kind.START_BACKWARD:
            self.stalls.needs_weights(index)
            self._join_gather(self._units[index])

    def _join_with_zeros(self, request: Request) -> None:
        """Inside FSDP2, this is all that a rank can do. It does no harm if all ranks do it, which `_choose` checks."""
        self._joined_with_zeros += 1
        mesh = self._units[request.unit].parameters[0].device_mesh  # type: ignore[attr-defined]
        group = mesh.get_group("shard")
        part = torch.zeros(request.part, dtype=request.dtype, device=self._context.device)
        whole = part.new_zeros(group.size() * request.part)
        is_gather = request.kind == Kind.BACKWARD_GATHER
        if self._shared:
            self._shared.all_gather(whole, part) if is_gather else self._shared.reduce_scatter(part, whole)
            return
        with self._context.collective:
            if is_gather:
                dist.all_gather_single(whole, part, group)
            else:
                dist.reduce_scatter_single(part, whole, group=group)
                if request.sums_replicas:
                    dist.all_reduce(part, group=mesh.get_group("replicate"))

    def _join_copy(self, unit: Unit) -> list[torch.Tensor]:
        return [gathered(parameter, self._context) for parameter in unit.parameters]

    def _join_gather(self, unit: Unit) -> None:
        is_needed_here = unit.is_gathered
        unit.module.reshard()
        self._is_announced = True
        unit.module.unshard()
        self.widen_for_hook(unit) if is_needed_here else unit.module.reshard()

    def widen_for_hook(self, unit: Unit) -> None:
        """O2 gathers in 16 bits. A hook calls the model without autocast, and with fp32 inputs."""
        for parameter, places in zip(unit.parameters, unit.places, strict=True) if self.exposed else ():
            whole = getattr(*places[0]).to(parameter.dtype)
            for module, name in places:
                set_parameter(module, name, whole)

    def _choose(self, request: Request, digest: int) -> tuple[Kind, int, bool]:
        """The request to serve next, and whether all ranks expect the same sequence, which has this `digest`."""
        context, size, count = self._context, self._context.size, len(self._units) + len(self.exposed)
        table = [0.0] * (3 * size)
        table[context.rank :: size] = request.kind * count + request.unit, digest, self._joined_with_zeros
        self._joined_with_zeros = 0
        with always_allowed(), self.stalls.host_sum():
            table = context.sum_at_once(table, self._group)
        requests = [divmod(int(code), count) for code in table[:size]]
        digests, with_zeros = table[size : 2 * size], table[2 * size :]
        if min(with_zeros) != max(with_zeros):
            rank, other = with_zeros.index(max(with_zeros)), with_zeros.index(min(with_zeros))
            needed = self._units[requests[rank][1]].name
            raise TrainingError(self._describe(f"rank {rank} needs {needed} where rank {other} does not"))
        # The latest block goes first. So ranks that are out of step come together again at the start of the next pass.
        chosen = max(requests)
        if chosen[0] >= Kind.BACKWARD_GATHER:
            for rank, each in enumerate(requests):
                if each != chosen and each[0] != Kind.NOTHING:
                    both = sorted([(rank, each[1]), (requests.index(chosen), chosen[1])])
                    where = " and ".join(f"rank {who} needs {self._units[unit].name}" for who, unit in both)
                    raise TrainingError(self._describe(where))
        return Kind(chosen[0]), chosen[1], min(digests) == max(digests) > 0

    @staticmethod
    def _describe(where: str) -> str:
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
