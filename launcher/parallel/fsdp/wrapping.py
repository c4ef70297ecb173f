"""Applying FSDP2's `fully_shard` to a model, block by block, and undoing that at the end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.model.meta_device import allocate
from launcher.parallel.fsdp.layout import fp32_parameters, group_parameters
from launcher.parallel.fsdp.requests import Unit, gathered
from launcher.precision.casting import LOW_DTYPES
from launcher.precision.levels import Precision
from launcher.torch_private import undo_fully_shard, unmark_as_sharded

# A whole model goes on a GPU only if it takes at most this share of the memory.
_MAX_SHARE_OF_GPU = 1 / 3


class Root(nn.Module):
    """FSDP2's root, inside which every pass runs.

    The batch is not an argument, because FSDP2 would move all its tensors to the device and rebuild its containers.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # FSDP2 would not find a weight that two blocks share, since the root's search does not enter blocks.
        self.own = nn.ParameterList()

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def shard(
    model: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, precision: Precision
) -> tuple[list[Unit], dict[nn.Parameter, nn.Parameter]]:
    """Shards the model in place. Returns the units, and the new parameter of each that it has replaced.

    The model may be on the CPU or on the meta device. Only one block at a time is whole on the rank's device.
    """
    root, device, is_o2 = Root(model), precision.device, precision.amp.level == "O2"
    for parameter in model.parameters() if is_o2 else ():
        if parameter.requires_grad and parameter.dtype in LOW_DTYPES:  # The shards are the master weights.
            parameter.data = parameter.data.float()
    names = {module: name for name, module in model.named_modules()}
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for owner in names:
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((owner, name))
    groups, in_fp32 = group_parameters(model, blocks, precision), fp32_parameters(model, precision)
    units: list[Unit] = []
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for block, given in groups.items():
        parameters = allocate(model, given, device)
        for parameter in parameters:
            parameter.data = parameter.data.contiguous()
        if block is None:
            root.own.extend(parameters)
        module: Any = root if block is None else block
        policy = MixedPrecisionPolicy(
            param_dtype=precision.dtype if is_o2 and in_fp32.isdisjoint(given) else None,
            reduce_dtype=torch.float64 if any(p.dtype is torch.float64 for p in given) else torch.float32,
            cast_forward_inputs=False,
        )
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=set(module.parameters()) - set(parameters))
        # Sum, since each loss is already weighted by its share of the step. These two setters do not recurse.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_reduce_scatter_unused_params(True, recurse=False)
        sharded = [getattr(*places[parameter][0]) for parameter in given]
        for old, whole, new in zip(given, parameters, sharded, strict=True):
            vars(new).update(vars(old))
            replaced[old] = new
            # This frees the memory, and code that kept the old parameter fails instead of using stale values.
            whole.data = whole.data.new_empty(0)
        name = "the weights outside the blocks" if block is None else names[block]
        units.insert(0, Unit(name, module, sharded, [places[parameter] for parameter in given]))
    # With the mark, Transformers keeps the ranks in step by itself: it turns LayerDrop off, which would be another run,
    # and generate() calls collectives, which an idle rank would miss.
    inside = {module for block in groups if block is not None for module in block.modules()}
    for module in names:
        if module not in inside and next(module.children(), None) is not None:
            unmark_as_sharded(module)
    allocate(model, [*model.parameters(), *model.buffers()], device)
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.device != device:
            tensor.data = tensor.data.to(device)
    return units, replaced


def device_for_whole_model(model: nn.Module, context: Context) -> torch.device:
    device, size = context.device, sum(p.numel() * max(4, p.element_size()) for p in model.parameters())
    if accelerator.is_gpu(device) and size > _MAX_SHARE_OF_GPU * accelerator.gpu_memory(device):
        context.note("The whole model is large for one GPU, so export() and full_weights() get it on the CPU.")
        return torch.device("cpu")
    return device


def gather_model(model: nn.Module, units: Sequence[Unit], values: dict[int, torch.Tensor], context: Context) -> None:
    """Gathers one weight at a time, or its entry in `values`, into an ordinary model on rank 0."""
    device = device_for_whole_model(model, context)
    whole: dict[torch.Tensor, nn.Parameter] = {}
    for parameter in model.parameters():
        value = gathered(values.get(id(parameter), parameter).detach(), context)
        if context.rank == 0:
            value = value.to(device, torch.float32 if value.dtype in LOW_DTYPES else value.dtype)
            whole[parameter] = nn.Parameter(value, parameter.requires_grad)
    if context.rank == 0:
        for unit in units:
            undo_fully_shard(unit.module)
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, whole[parameter])
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device, torch.float32 if buffer.dtype in LOW_DTYPES else buffer.dtype)
