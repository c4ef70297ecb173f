"""The parallel strategy in which each rank holds a part of the model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from launcher.distributed.context import Context
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.errors import TrainingError, refusal
from launcher.model.master_weights import MasterWeights, Tensors
from launcher.model.state.forward_state import ForwardState
from launcher.parallel.fsdp.layout import fp32_parameters
from launcher.parallel.fsdp.model import ShardedModel
from launcher.parallel.fsdp.optimizer import ShardedOptimizer
from launcher.parallel.fsdp.requests import Unit
from launcher.parallel.fsdp.whole_tensors import WholeTensors
from launcher.parallel.fsdp.wrapping import device_for_whole_model
from launcher.parallel.optimizer_list import parameters_of
from launcher.parallel.replicas import check_replicas
from launcher.parallel.strategy import ParallelOptimizer, Strategy
from launcher.precision.levels import Precision
from launcher.torch_private import set_parameter

T = TypeVar("T")

_MAX_KEPT_GRADIENTS = 8


class ShardedStrategy(Strategy):
    """Buffers, and the few parameters that stay whole, are still replicated."""

    shards_weights = True

    def __init__(self, sharded: ShardedModel, precision: Precision, trained: Collection[int], context: Context) -> None:
        self.sharded, self._model, self._context = sharded, sharded.model, context
        self.weights = MasterWeights(self._model, precision, trained, round_weights=False)
        self.collectives = ForwardCollectives(self._model, context)
        self.state = ForwardState(self._model, self.weights, self.collectives, context, ordered=False)
        self._whole = WholeTensors(sharded.requests)
        self._level = precision.amp.level
        sharded.start(trained)

    def distribute(self, optimizer: Optimizer) -> ShardedOptimizer:
        if any(parameter in self.sharded.replaced for parameter in parameters_of(optimizer)):
            why = "An optimizer was given a parameter that the recipe kept from build_model(). Sharding replaces those."
            raise refusal(
                "shard_model", why, "Take the parameters from the model that param_groups() or phases() gets."
            )
        return ShardedOptimizer(optimizer, self.sharded, self._context)

    def redistribute(self, optimizer: Optimizer, earlier: ParallelOptimizer) -> ParallelOptimizer:
        raise TrainingError(
            "With shard_model, an optimizer cannot get more parameters later.\n"
            "  List them in its parameter groups from the start, and keep them frozen until they are to be trained."
        )

    def run(self, function: Callable[[], T]) -> T:
        return self.sharded.run(function)

    def wait_for_passes(self) -> None:
        self.sharded.requests.serve()
        self.sharded.end_pass()

    def exposing(self, optimizers: Sequence[ParallelOptimizer]) -> AbstractContextManager[None]:
        gradients = [gradient for optimizer in optimizers for gradient in optimizer.applied_gradients()]
        return self._whole.exposing([*(p for unit in self.sharded.units for p in unit.parameters), *gradients])

    @contextmanager
    def replaying(self, precision: Precision) -> Iterator[list[torch.Tensor]]:
        """Nothing is reduced. Each gathered gradient is looked at, and dropped if it is finite."""
        sharded, not_finite = self.sharded, list[torch.Tensor]()
        in_fp32 = fp32_parameters(self._model, precision)

        def on_gradient(parameter: torch.Tensor, whole: torch.Tensor) -> None:
            gradient, whole.grad = whole.grad, None
            if gradient is not None and len(not_finite) < _MAX_KEPT_GRADIENTS and not gradient.isfinite().all():
                not_finite.append(gradient)

        def cast_weights(unit: Unit, *_: Any) -> None:
            for parameter, places in zip(unit.parameters, unit.places, strict=True):
                for module, name in places:
                    set_parameter(module, name, getattr(module, name).to(dtype_of(parameter)))

        def dtype_of(parameter: torch.Tensor) -> torch.dtype:
            return parameter.dtype if parameter in in_fp32 or precision.amp.level != "O2" else precision.dtype

        with ExitStack() as stack:
            # FSDP2 gathers in the run's own dtype, and a diagnosis tries others.
            for unit in sharded.units if self._level == "O2" else ():
                stack.enter_context(unit.module.register_forward_pre_hook(partial(cast_weights, unit)))
            sharded.on_gradient, sharded.requests.purpose = on_gradient, "diagnosis"
            sharded.root.set_reduce_scatter_unused_params(False)
            stack.callback(sharded.root.set_reduce_scatter_unused_params, True)
            stack.callback(sharded.root.reset_iter_state)
            yield not_finite

    def whole_weights(self) -> Tensors:
        sharded, device = self.sharded, device_for_whole_model(self._model, self._context)
        if sharded.requests.in_forward:
            raise TrainingError(
                "With shard_model, full_weights() cannot be called during a pass through the model.\n"
                "  Call it in a hook, such as before_step()."
            )
        whole: dict[int, torch.Tensor] = {}
        for index, unit in enumerate(sharded.units):
            for parameter, copy in zip(unit.parameters, sharded.requests.whole_copies(index), strict=True):
                whole[id(parameter)] = copy.to(device)
        return {name: tensor.to(device) for name, tensor in self.weights.state(whole)[0].items()}

    def check_replicas(self, tensors: Tensors, step: int) -> None:
        check_replicas({name: t for name, t in tensors.items() if not isinstance(t, DTensor)}, step, self._context)
        if self.sharded.shards < self._context.size:
            with torch.no_grad():
                parts = {name: t.to_local() for name, t in tensors.items() if isinstance(t, DTensor)}
            check_replicas(parts, step, self._context, self.sharded.shards)
