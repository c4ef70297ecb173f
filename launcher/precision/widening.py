"""Converting a model that comes in 16 bits to fp32. In bf16, 1 + 0.001 is 1, so most updates would be lost."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn

from launcher.config.amp import AMPConfig, casts
from launcher.precision.casting import LOW_DTYPES
from launcher.precision.modules import CAME_IN_16_BITS, fp32_modules, own_tensors

_QUANTIZED = (torch.int8, torch.uint8, torch.int32)


def widens(amp: AMPConfig) -> bool:
    return amp.widen_weights and amp.level != "O3"


def widen_model(model: nn.Module, amp: AMPConfig, in_optimizers: Callable[[], Collection[int]]) -> bool:
    """Converts the model's 16-bit tensors in place, and returns whether it has converted any.

    With AMP, a mostly frozen model keeps its frozen weights, since its ops take them in 16 bits anyway.
    `in_optimizers` gives the `id` of each parameter that an optimizer holds, and that may be unfrozen later.
    """
    low = {module: tensors for module in model.modules() if (tensors := list(filter(_is_low, own_tensors(module))))}
    if not low or not widens(amp):
        return False
    staying = _frozen_weights(model, amp, in_optimizers) if casts(amp) else set()
    # Kernels for quantized weights need their scales and biases as they are.
    staying |= {id(each) for module in filter(_is_quantized, low) for each in low[module] if not each.requires_grad}
    for module, tensors in low.items():
        for tensor in tensors:
            if id(tensor) not in staying:
                tensor.data, tensor.grad = tensor.data.float(), None
        vars(module)[CAME_IN_16_BITS] = True
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return any(id(tensor) not in staying for tensors in low.values() for tensor in tensors)


def widen_with_optimizers(model: nn.Module, amp: AMPConfig, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """`widen_model`, for a model whose optimizers have been built already."""
    held = {id(parameter) for each in optimizers for group in each.param_groups for parameter in group["params"]}
    if widen_model(model, amp, lambda: held):
        for optimizer in optimizers:
            if optimizer.state:  # Loading gives the state its parameters' dtype.
                optimizer.load_state_dict(optimizer.state_dict())


def _frozen_weights(model: nn.Module, amp: AMPConfig, in_optimizers: Callable[[], Collection[int]]) -> set[int]:
    """Those that may stay in 16 bits. None if they are few: a hook may move them by small amounts, as a teacher's."""
    sizes = {id(p): p.numel() for p in model.parameters() if not p.requires_grad}
    frozen = sizes.keys() - in_optimizers() if sizes else set()
    if sum(map(sizes.__getitem__, frozen)) <= sum(p.numel() for p in model.parameters()) * 2 / 3:
        return set()
    return frozen - {id(p) for module in fp32_modules(model, amp.keep_fp32) for p in module.parameters(recurse=False)}


def _is_low(tensor: torch.Tensor) -> bool:
    # A frozen subclass, such as a packed 4-bit weight, may use its dtype for something else.
    return tensor.dtype in LOW_DTYPES and (tensor.requires_grad or type(tensor) in (nn.Parameter, torch.Tensor))


def _is_quantized(module: nn.Module) -> bool:
    return any(tensor.dtype in _QUANTIZED and tensor.dim() > 1 for tensor in own_tensors(module))
