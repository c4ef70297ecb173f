"""A model whose weights are sharded, and how a pass runs on it."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from launcher.distributed.context import Context
from launcher.distributed.fetch import fetch
from launcher.errors import TrainingError
from launcher.model.gradient_hooks import call_hooks
from launcher.model.places import fingerprint
from launcher.parallel.fsdp.mesh import make_mesh
from launcher.parallel.fsdp.requests import LEAVE_OUT, Requests, Unit
from launcher.parallel.fsdp.wrapping import gather_model, shard
from launcher.parallel.replicas import broadcast_model
from launcher.precision.levels import Precision
from launcher.structure import map_tensors
from launcher.torch_private import forget_fsdp_forwards, in_backward, is_view, keep_fsdp_dtypes

T = TypeVar("T")

_OUTSIDE_ITS_BLOCK = (
    "A sharded weight was used outside the forward() of its block, where it is a DTensor that has only this rank's "
    f"part.\n  {LEAVE_OUT} For a penalty on all weights, use the optimizer's weight_decay."
)


class ShardedModel:
    """Shards `model` in place, into `shards` parts. Between passes, its parameters are DTensors.

    All ranks must make it together. Afterwards each may run other passes, and any number of them.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], shards: int, precision: Precision, context: Context
    ) -> None:
        self.model, self.shards, self._context = model, shards, context
        broadcast_model(model, context)
        self.units, self.replaced = shard(model, blocks, make_mesh(shards, context), precision)
        self._originals: dict[torch.Tensor, torch.Tensor] = {new: old for old, new in self.replaced.items()}
        self.root = self.units[0].module
        self.requests = Requests(self.units, shards, context)
        # Called with a parameter, and with its whole copy that has just got a gradient on this rank.
        self.on_gradient: Callable[[torch.Tensor, torch.Tensor], None] = lambda parameter, whole: None
        # A unit's first trained parameter is usually the last to get its gradient.
        self._last_to_get_gradients = {next((p for p in u.parameters if p.requires_grad), None) for u in self.units}
        self._seen: set[int] = set()  # the units that this rank has run
        self._checked: set[int] = set()
        self._fingerprints: dict[int, list[torch.Tensor]] = {}
        self._called_directly: nn.Module | None = None
        self._hooks = ExitStack()
        # The root's output is a view for a loss of shape (1,), and nothing changes it in place.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPRoot\) returned a view")

    def start(self, trained: Collection[int]) -> None:
        """Comes after the optimizers are built. `trained` has the `id` of each parameter that they hold."""
        # FSDP2 chooses a unit's dtypes from the parameters that require a gradient then.
        frozen = [p.requires_grad_(True) for p in self.model.parameters() if id(p) in trained and not p.requires_grad]
        with torch.no_grad():
            self.root(lambda: None)
        for parameter in frozen:
            parameter.requires_grad_(False)
        for unit in self.units:
            keep_fsdp_dtypes(unit.module)
        self.end_pass()
        keep, eager = self._hooks.enter_context, torch.compiler.disable
        for index, unit in enumerate(self.units):
            # These go around FSDP2's own hooks, which gather the weights and free them.
            keep(unit.module.register_forward_pre_hook(eager(partial(self._before_gather, index)), prepend=True))
            keep(unit.module.register_forward_pre_hook(eager(partial(self._after_gather, index))))
            keep(unit.module.register_forward_hook(eager(partial(self._before_freeing, index)), prepend=True))
        of_root = set(self.units[0].parameters)
        for module in self.model.modules():
            if not of_root.isdisjoint(module.parameters()):
                keep(module.register_forward_pre_hook(self._enter_directly, prepend=True))
                keep(module.register_forward_hook(self._leave_directly, always_call=True))
        self._context.before_waiting = self.requests.serve

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """For an optimizer that was built before the sharding: gives it the parameters that have replaced its own."""
        for group in optimizer.param_groups:
            group["params"] = [self.replaced.get(parameter, parameter) for parameter in group["params"]]
        for old in [parameter for parameter in self.replaced if parameter in optimizer.state]:
            new: Any = self.replaced[old]
            optimizer.state[new] = state = optimizer.state.pop(old)
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape == new.shape:
                    state[key] = distribute_tensor(value, new.device_mesh, new.placements, src_data_rank=None)

    def run(self, function: Callable[[], T]) -> T:
        """Calls `function`, which may call the model or any part of it. With gradients, a backward pass may follow."""
        if self.requests.in_forward:
            return function()
        self.requests.in_forward = True
        self.requests.begin_forward()
        try:
            result = self.root(function)
        except Exception as error:
            self.root.reset_iter_state()
            if isinstance(error, RuntimeError) and "DTensor" in str(error):
                raise TrainingError(_OUTSIDE_ITS_BLOCK) from error
            raise
        finally:
            self.requests.in_forward = False
        map_tensors(_require_plain, result)
        self.requests.end_forward()
        if not torch.is_grad_enabled():
            self.end_pass()
        return result

    def end_pass(self) -> None:
        """Does what the end of a backward pass would do, for a forward pass that has none."""
        self.root.reshard()
        forget_fsdp_forwards(self.root)
        self.requests.stalls.end_pass()

    def go_on_alone(self) -> None:
        """After an error on this rank. Later passes need no other rank, and have the right shapes but wrong values."""
        self.requests.is_alone = True
        self._fingerprints.clear()
        self.root.reset_iter_state()

    def unshard_on_rank_0(self, values: dict[int, torch.Tensor]) -> None:
        """Ends the sharding. Rank 0 gets an ordinary model in fp32 or better, and the others keep only their parts.

        `values` has other values for some parameters, by their `id`.
        """
        self._hooks.close()
        self._context.before_waiting = None
        gather_model(self.model, self.units, values, self._context)

    def _before_gather(self, index: int, *_: Any) -> None:
        # When activation checkpointing runs a block again, the gather may be under way already.
        if not self.units[index].is_gathered and not in_backward():
            self.requests.before_forward(index)

    def _after_gather(self, index: int, *_: Any) -> None:
        unit = self.units[index]
        if index not in self._seen:
            self._seen.add(index)
            for parameter, whole in zip(unit.parameters, unit.current_parameters(), strict=True):
                requires_grad = whole.requires_grad
                whole.requires_grad_(True).register_post_accumulate_grad_hook(partial(self._got_gradient, parameter))
                whole.requires_grad_(requires_grad)
        self.requests.widen_for_hook(unit)
        if index not in self._checked and self.model.training and unit.parameters:
            self._checked.add(index)
            self._fingerprints[index] = [fingerprint(whole) for whole in unit.current_parameters()]

    def _got_gradient(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        call_hooks(self._originals[parameter], parameter, whole)
        self.on_gradient(parameter, whole)
        if parameter in self._last_to_get_gradients:
            self.requests.stalls.has_gradients()

    def _before_freeing(self, index: int, module: nn.Module, inputs: Any, output: Any) -> Any:
        if before := self._fingerprints.pop(index, None):
            self._require_unchanged(self.units[index], before)
        return map_tensors(partial(self._prepare_output, index), output) if index else None

    def _prepare_output(self, index: int, output: torch.Tensor) -> torch.Tensor:
        if output.requires_grad:
            # If a view is changed in place, as by ReLU(inplace=True), it loses the hook that FSDP2 puts on the output.
            output = output.clone() if is_view(output) else output
            if not output.is_cpu and not output.is_leaf:  # This hook runs before FSDP2's, which waits for the weights.
                output.register_hook(partial(self._before_backward, index))
        return output

    def _before_backward(self, index: int, _: torch.Tensor) -> None:
        if not self.units[index].is_gathered:
            self.requests.stalls.needs_weights(index)

    def _require_unchanged(self, unit: Unit, before: list[torch.Tensor]) -> None:
        after = [fingerprint(whole) for whole in unit.current_parameters()]
        changed = fetch(torch.stack(before) != torch.stack(after))
        for [(module, name), *_], differs in zip(unit.places, changed, strict=True):
            if differs:
                prefix = next(prefix for prefix, each in self.model.named_modules() if each is module)
                raise TrainingError(
                    f"The forward pass changes the weight {f'{prefix}.{name}'.lstrip('.')} in place. With shard_model, "
                    "a pass has only a copy of it, so the change would be lost.\n"
                    "  Make the change in after_step(), or keep the tensor in a buffer."
                )

    # A hook of the user's may call the model outside any pass.

    def _enter_directly(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and not self.units[0].is_gathered and not in_backward():
            self._called_directly = module
            self.requests.before_forward(0)
            self.root.unshard()
            self.requests.widen_for_hook(self.units[0])

    def _leave_directly(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._called_directly is module:
            self._called_directly = None
            self.end_pass()


def _require_plain(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        raise TrainingError(_OUTSIDE_ITS_BLOCK)
    return tensor
