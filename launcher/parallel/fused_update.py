"""Calling the kernels of torch's fused optimizers directly.

Their `step` sorts the tensors anew in Python each time, which takes milliseconds while the GPU has nothing to do.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import optim

from launcher.parallel.optimizer_list import has_replaced_step, members_of
from launcher.torch_private import (
    foreach_add_,
    fused_adam_,
    fused_adamw_,
    fused_sgd_,
    has_step_hooks,
    step_hooks,
)

_ADAMS = (optim.Adam, optim.AdamW)


def can_unscale(optimizer: optim.Optimizer) -> bool:
    """Whether the kernels can unscale the gradients, which saves one pass over them. They leave those in `.grad`."""
    return all(
        type(each) in _ADAMS and _is_fused(each) and not step_hooks(each, "pre") for each in members_of(optimizer)
    )


def _is_fused(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` does nothing but call its hooks and fused kernels."""
    if type(optimizer) not in (*_ADAMS, optim.SGD) or has_replaced_step(optimizer):
        return False
    return all(group["fused"] for group in optimizer.param_groups)


def step_through_torch(optimizer: optim.Optimizer, divisor: torch.Tensor | None, *closure: Callable[[], float]) -> None:
    """The optimizer's own `step`. With a `divisor` of the gradients, which it gets as it would from `GradScaler`."""
    members = [] if divisor is None else members_of(optimizer)
    for member in members:
        vars(member)["grad_scale"] = divisor
    try:
        optimizer.step(*closure)
    finally:
        for member in members:
            del vars(member)["grad_scale"]


def kernel_calls(optimizer: optim.Optimizer, divisor: torch.Tensor | None) -> list[Callable[[], Any]] | None:
    """The calls that `step` would make. None if it has more to do, such as making a parameter's first state."""
    if not all(_is_fused(member) and not has_step_hooks(member) for member in members_of(optimizer)):
        return None
    calls: list[Callable[[], Any]] = []
    for member in members_of(optimizer):
        states = dict(zip(map(id, member.state), member.state.values(), strict=True))  # A tensor's hash is slow.
        for group in member.param_groups:
            gradients = list(map(attrgetter("grad"), group["params"]))
            used = list(map(is_not, gradients, repeat(None)))
            weights, gradients = list(compress(group["params"], used)), list(compress(gradients, used))
            if not weights:
                continue
            is_one_kind = len(set(map(attrgetter("dtype", "device"), weights))) == 1
            if not is_one_kind or set(map(type, weights)) - {torch.Tensor, torch.nn.Parameter}:
                return None
            if any(map(torch.is_tensor, [*group.values(), *group.get("betas", ())])):
                return None

            def state(key: str, weights: list[torch.Tensor] = weights, states: dict[int, Any] = states) -> list[Any]:
                return list(map(itemgetter(key), map(states.__getitem__, map(id, weights))))

            try:
                calls += (_adam if type(member) in _ADAMS else _sgd)(group, weights, gradients, state, divisor)
            except KeyError:
                return None
    return calls


def _adam(
    group: dict[str, Any], weights: Any, gradients: Any, state: Callable[[str], Any], divisor: torch.Tensor | None
) -> list[Callable[[], Any]]:
    kernel = fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_
    steps, largest = state("step"), state("max_exp_avg_sq") if group["amsgrad"] else []
    tensors = weights, gradients, state("exp_avg"), state("exp_avg_sq"), largest, steps
    numbers = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    numbers["beta1"], numbers["beta2"] = group["betas"]
    return [partial(foreach_add_, steps, 1), partial(kernel, *tensors, **numbers, grad_scale=divisor)]


def _sgd(
    group: dict[str, Any], weights: Any, gradients: Any, state: Callable[[str], Any], divisor: torch.Tensor | None
) -> list[Callable[[], Any]]:
    momenta = state("momentum_buffer") if group["momentum"] else []
    numbers = {key: group[key] for key in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")}
    return [partial(fused_sgd_, weights, gradients, momenta, **numbers, is_first_step=False, grad_scale=divisor)]
