"""Every private torch call that the project makes, so that a new torch release has one file to break."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def dispatcher_ops() -> list[str]:
    """Every overload that the dispatcher knows, such as `aten::add.Tensor`."""
    return torch._C._dispatch_get_all_op_names()


def has_kernel(overload: str, key: str) -> bool:
    """Whether `overload` has a kernel of its own at a dispatch key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload, key)


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema
