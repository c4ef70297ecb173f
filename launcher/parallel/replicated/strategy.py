"""The parallel strategy in which every rank holds the whole model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.model.master_weights import MasterWeights, Tensors
from launcher.model.state.forward_state import ForwardState
from launcher.parallel.replicas import broadcast_model, check_replicas
from launcher.parallel.replicated.optimizer import ReplicatedOptimizer
from launcher.parallel.settings import ParallelSettings
from launcher.parallel.strategy import ParallelOptimizer, Strategy
from launcher.precision.levels import Precision

T = TypeVar("T")


class ReplicatedStrategy(Strategy):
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

    def distribute(self, optimizer: Optimizer) -> ReplicatedOptimizer:
        masters = self.weights.masters
        return ReplicatedOptimizer(optimizer, self._model, masters, self.collectives, self._settings, self._context)

    def redistribute(self, optimizer: Optimizer, earlier: ParallelOptimizer) -> ReplicatedOptimizer:
        """The added parameters may be new, so they take the values of rank 0."""
        added = earlier.added_parameters()
        broadcast_model(torch.nn.ParameterList(added), self._context)
        for parameter in added:
            self.weights.start_training(parameter)
        earlier.release()
        # The parameters may belong to new modules, which have state of their own.
        findings: dict[str, Any] = self.state.state_dict() | {"values": {}}
        self.state.close()
        self.state = ForwardState(self._model, self.weights, self.collectives, self._context, self._settings.ordered)
        self.state.load_state_dict(findings)
        return self.distribute(optimizer)

    def run(self, function: Callable[[], T]) -> T:
        return function()

    def wait_for_passes(self) -> None:
        """A pass needs no other rank's weights."""

    @contextmanager
    def exposing(self, optimizers: Sequence[ParallelOptimizer]) -> Iterator[None]:
        with self.weights.in_fp32():
            yield
        if any(isinstance(each, ReplicatedOptimizer) and each.shared_shards for each in optimizers):
            self._context.shared_memory_barrier()  # Another rank's hook may still read this rank's gradients.

    def replaying(self, precision: Precision) -> AbstractContextManager[list[torch.Tensor]]:
        return nullcontext([])

    def whole_weights(self) -> Tensors:
        return self.weights.state({})[0]

    def check_replicas(self, tensors: Tensors, step: int) -> None:
        check_replicas(tensors, step, self._context)
