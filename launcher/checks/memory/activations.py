"""Measuring the activations of a training pass that did not fit."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.model.activation_checkpointing import stop_checkpointing
from launcher.precision.casting import LOW_DTYPES
from launcher.structure import map_tensors
from launcher.torch_private import view_base

if TYPE_CHECKING:
    from launcher.engine.engine import Engine


@dataclass(frozen=True)
class Activations:
    """The bytes for one micro-batch, without and with `activation_checkpointing`."""

    plain: float
    checkpointed: float
    is_complete: bool  # if not, the pass ended early, and needs more


def measure_activations(engine: Engine, blocks: Sequence[nn.Module]) -> Activations | None:
    """Runs the last micro-batch again, on this rank alone. What autograd would save is counted and dropped.

    The engine cannot train afterwards. The result is None if nothing could be counted.
    """
    if (micro := engine.runner.current_micro_batch) is None:
        return None
    stop_checkpointing(engine.model)
    for phase in engine.phases.values():
        phase.optimizer.parallel.forget_gradients()
        phase.optimizer.parallel.reducer.begin()  # frees the gradients
        for member in phase.optimizer.members:
            member.state.clear()
    if engine.sharded:
        engine.sharded.go_on_alone()
    gc.collect()  # Cycles may still hold the failed pass.
    counters, is_complete = [], True
    for phase in engine.phases.values():
        counters.append(counter := _Counter(engine.model))
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(counter.enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(counter.leave))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(counter.save, _no_backward))
            if engine.context.size > 1:
                stack.enter_context(ForwardCollectives.forbidden("The other ranks do not run this pass."))
            try:
                engine.runner.forward(phase.loss, micro)
            except Exception:
                is_complete = False
    plain, checkpointed = (max(sizes) for sizes in zip(*(counter.totals() for counter in counters), strict=True))
    return Activations(plain, checkpointed, is_complete) if plain or is_complete else None


class _Counter:
    def __init__(self, model: nn.Module) -> None:
        self._weight_shapes = {parameter.shape for parameter in model.parameters()}
        self._saved, self._kept = weakref.WeakSet[Any](), weakref.WeakSet[Any]()
        self._all = self._outside = self._in_block = self._largest_block = self._largest = self._depth = 0

    def totals(self) -> tuple[int, int]:
        working = 2 * self._largest  # In the backward pass, an op gets one gradient and gives another.
        return self._all + working, self._outside + max(self._largest_block, self._in_block) + working

    def enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._depth:
            map_tensors(self._keep, (args, kwargs))
            self._in_block = 0
        self._depth += 1

    def leave(self, *_: Any) -> None:
        self._depth -= 1
        self._largest_block = max(self._largest_block, self._in_block)

    def save(self, tensor: torch.Tensor) -> None:
        size = self._new_bytes(tensor, self._saved)
        self._all, self._largest = self._all + size, max(self._largest, size)
        if self._depth:
            self._in_block += size
        else:
            self._keep(tensor)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._outside += self._new_bytes(tensor, self._kept)
        return tensor

    def _new_bytes(self, tensor: torch.Tensor, seen: weakref.WeakSet[Any]) -> int:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or self._is_weight(view_base(tensor)):
            return 0
        if (storage := tensor.untyped_storage()) in seen:
            return 0
        seen.add(storage)
        return storage.nbytes()

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        """A parameter, or the 16-bit copy that autocast makes of one."""
        is_copy = tensor.grad_fn is None or "ToCopy" in tensor.grad_fn.name()
        is_rounded = is_copy and tensor.dtype in LOW_DTYPES and tensor.shape in self._weight_shapes
        return is_rounded or isinstance(tensor, nn.Parameter)


def _no_backward(saved: None) -> torch.Tensor:
    raise RuntimeError("This pass only counts its activations.")
