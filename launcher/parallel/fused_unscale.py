"""Letting a fused Adam kernel unscale the gradients, as `GradScaler` does. That saves one pass over all of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import optim

from launcher.parallel.optimizer_list import members_of
from launcher.torch_private import has_step_pre_hooks


def can_unscale(optimizer: optim.Optimizer) -> bool:
    """Whether only such kernels read the gradients in `step`. They leave the unscaled values in `.grad`."""
    return all(map(_runs_only_fused_adam, members_of(optimizer)))


def _runs_only_fused_adam(optimizer: optim.Optimizer) -> bool:
    if type(optimizer) not in (optim.Adam, optim.AdamW) or has_step_pre_hooks(optimizer):
        return False
    # A scheduler wraps the class's own function. Any other wrapper may look at the gradients.
    wrapper = vars(optimizer).get("step")
    is_plain = wrapper is None or getattr(wrapper, "__wrapped__", None) is type(optimizer).step
    return is_plain and all(group["fused"] for group in optimizer.param_groups)


@contextmanager
def unscaling(optimizer: optim.Optimizer, factor: float, device: torch.device) -> Iterator[None]:
    """Inside, `step` takes the gradients times `factor`."""
    members, divisor = members_of(optimizer), torch.full((), 1 / factor, dtype=torch.float32, device=device)
    for member in members:
        vars(member)["grad_scale"] = divisor
    try:
        yield
    finally:
        for member in members:
            del vars(member)["grad_scale"]
