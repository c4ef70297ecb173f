"""Real fp16 and bf16 at about fp32 speed, where torch's own CPU kernels for them are slow.

These cast their inputs to fp32, run the fp32 kernel and round the result. A GPU's tensor cores compute the same, so
values overflow and underflow at the same magnitudes.
"""

from functools import cache
from typing import Any

import torch

from launcher.precision.casting import Kernel
from launcher.torch_private import never_compile

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_ATTENTION_BACKWARD = f"{_ATTENTION}_backward"
# fp16 instructions do not help these: with AVX512-FP16, a convolution's weight gradient is 400 times slower than fp32.
_ALWAYS_SLOW_IN_FP16 = ("convolution_backward", _ATTENTION_BACKWARD)
# Linear layers, recurrent layers, einsum and transposed convolutions are all computed with these.
_SLOW_WITHOUT_INSTRUCTIONS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", _ATTENTION),
    *_ALWAYS_SLOW_IN_FP16,
)
# With bf16 instructions, attention's backward pass is 9 times slower than fp32 at 64 positions, and faster from 512.
_SHORT_SEQUENCE = 256


@cache
def originals() -> dict[str, Any]:
    """Torch's own kernels. The first call must precede the registration of any replacement."""
    ops = {name: getattr(torch.ops.aten, name).default for name in _SLOW_WITHOUT_INSTRUCTIONS}
    return {name: torch.library.get_kernel(op, "CPU") for name, op in ops.items()}


def kernels(dtype: torch.dtype, has_instructions: bool) -> list[tuple[Any, Kernel]]:
    """Each overload that is slow in `dtype`, with its replacement for the CPU key."""
    if has_instructions and dtype is torch.bfloat16:
        return [_replacement(_ATTENTION_BACKWARD, dtype, max_rows=_SHORT_SEQUENCE)]
    names = _ALWAYS_SLOW_IN_FP16 if has_instructions else _SLOW_WITHOUT_INSTRUCTIONS
    return [_replacement(name, dtype) for name in names]


def _replacement(name: str, dtype: torch.dtype, max_rows: int | None = None) -> tuple[Any, Kernel]:
    # Attention's second result, the log of its softmax sums, is fp32 whatever its inputs.
    rounded = 1 if name == _ATTENTION else 3
    return getattr(torch.ops.aten, name).default, widened_kernel(originals()[name], dtype, rounded, max_rows)


def widened_kernel(original: Any, low: torch.dtype, rounded: int, max_rows: int | None = None) -> Kernel:
    """A kernel that runs `original` in fp32 for inputs in `low`, and rounds its first `rounded` results to `low`."""
    call = original.call_boxed

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype is low else value

    @never_compile
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Mixed operands are the caller's mistake, which the original reports just as a GPU would.
        if args[0].dtype is not low or any(isinstance(arg, torch.Tensor) and arg.dtype is not low for arg in args[1:3]):
            return call(keys, *args, **kwargs)
        if max_rows and args[0].shape[-2] > max_rows:
            return call(keys, *args, **kwargs)
        result = call(keys, *map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        if isinstance(result, torch.Tensor):
            return result.to(low)
        return (*(None if part is None else part.to(low) for part in result[:rounded]), *result[rounded:])

    return kernel
