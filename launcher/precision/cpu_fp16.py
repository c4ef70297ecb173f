"""Real fp16 at about fp32 speed, on a CPU that has no fp16 instructions.

Torch's own fp16 matrix kernels are scalar loops there. These widen their fp16 inputs, run the fp32 kernel and round
the result to fp16, which is what a GPU's tensor cores compute: values overflow and vanish at the same magnitudes.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from launcher.precision.casting import Kernel
from launcher.torch_private import never_compile

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# Linear layers, recurrent layers, einsum and transposed convolutions all come down to these.
_SLOW_OPS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv"),
    *("convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward"),
)


@cache
def kernels() -> tuple[tuple[Any, Kernel], ...]:
    """Each slow overload with its replacement for the CPU key. The first call must precede their registration."""
    return tuple(_kernels())


def _kernels() -> Iterator[tuple[Any, Kernel]]:
    for name in _SLOW_OPS:
        op = getattr(torch.ops.aten, name).default
        # Attention's second result, the log of its softmax sums, is fp32 for fp16 inputs too.
        yield op, _widened(torch.library.get_kernel(op, "CPU"), rounded=1 if name == _ATTENTION else 3)


def _widened(original: Any, rounded: int) -> Kernel:
    half, call = torch.float16, original.call_boxed

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype is half else value

    @never_compile
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Mixed operands are the caller's mistake, which the original reports just as a GPU would.
        if args[0].dtype is not half or any(
            isinstance(arg, torch.Tensor) and arg.dtype is not half for arg in args[1:3]
        ):
            return call(keys, *args, **kwargs)
        result = call(keys, *map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        if isinstance(result, torch.Tensor):
            return result.half()
        return (*(None if part is None else part.half() for part in result[:rounded]), *result[rounded:])

    return kernel
