"""Ops that models call on a GPU, and that no CPU kernel serves, such as those of SyncBatchNorm, LSTM and GRU."""

from typing import Any

import torch
from torch import Tensor

_libraries: list[torch.library.Library] = []


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scaled = (x - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (scaled if bias is None else scaled + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _wide(gradient).sum(_other_dims(x))
    centred = (gradient * (x - _per_channel(mean, x))).sum(_other_dims(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    slope = _per_channel(centred * invstd.square() / counts.sum(), x)
    inner = gradient - _per_channel(total / counts.sum(), x) - (x - _per_channel(mean, x)) * slope
    return (inner * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates.detach()


def gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    from_input, from_state = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return candidate + update * (state - candidate), candidate.detach()


def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """CUDA's kernel also takes integers. Mixtures of experts count their tokens with it."""
    values = x if x.is_floating_point() else x.double()
    return torch.histc(values, bins, low, high, out=values.new_empty(bins)).to(x.dtype)


def record_stream(tensor: Tensor, stream: Any) -> None:
    """Memory is never in use by work that is still queued, so there is nothing to record."""


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """The float8 product. The CPU has a kernel, but that takes operands which cuBLAS does not."""
    if any(size % 16 for size in b.shape):
        raise RuntimeError(f"mat2 shape ({b.shape[0]}x{b.shape[1]}) must be divisible by 16")
    if a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError("Only multiplication of row-major and column-major matrices is supported by cuBLASLt")
    if a.dtype is b.dtype is torch.float8_e5m2:
        raise RuntimeError("Multiplication of two Float8_e5m2 matrices is not supported")
    with torch.autocast("cuda", enabled=False):
        result = (a.float() * scale_a) @ (b.float() * scale_b)
    return (result if bias is None else result + bias).to(out_dtype or a.dtype)


def register() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    kernels = (batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt, histc, record_stream)
    for kernel in (*kernels, batch_norm_backward_reduce, batch_norm_backward_elemt):
        library.impl(kernel.__name__, kernel, "CUDA")
    library.impl("_scaled_mm", scaled_mm, "CUDA")
    # CTC loss asks whether a library should compute it. There is none.
    for question in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in ("", ".Tensor"):
            library.impl(question + overload, lambda *_: False, "CUDA")
    # Above autograd, the cells need no backward kernels.
    for cell in (lstm_cell, gru_cell):
        for key in ("AutogradCUDA", "CUDA"):
            library.impl(f"_thnn_fused_{cell.__name__}", cell, key)
