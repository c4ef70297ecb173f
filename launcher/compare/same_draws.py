"""Random numbers that are the same in every dtype and on every device, so that two jobs get the same dropout masks.

With one seed, torch draws other numbers on a GPU than on a CPU. They also depend on the dtype: `rand` does on both
devices, and CUDA's dropout kernel deals its numbers by the size of an element. Fused attention and cuDNN's RNNs draw
inside their kernels. Here, every random op draws on the CPU, in fp32 and in row-major order.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.data.seeding import derive_seed
from launcher.distributed import accelerator
from launcher.precision.casting import LOW_DTYPES, Kernel
from launcher.torch_private import (
    compile_with_torch_random,
    dispatcher_ops,
    has_kernel,
    never_compile,
    schema,
    unregister,
)

# The kinds of draws that cannot be made equal. The second kind differs only between devices.
OWN_KERNEL, OWN_GENERATOR = "a GPU kernel that is not torch's", "a torch.Generator of its own on the GPU"

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class SameDraws:
    """Replaces torch's random kernels in this process, until `close`. `unequal` has the kinds of draws that escaped."""

    def __init__(self, device: torch.device, compiles: bool = False) -> None:
        self.unequal: set[str] = set()
        self._device = device
        self._library = library = torch.library.Library("aten", "IMPL")
        on_gpu, aten = accelerator.is_gpu(device), torch.ops.aten
        if compiles:
            compile_with_torch_random()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            for op in _random_ops():
                kernel = self._drawing_on_cpu(op)
                for key in ("CPU", "CUDA") if on_gpu else ("CPU",):
                    library.impl(op, kernel, key, with_keyset=True, allow_override=True)
            if on_gpu:
                library.impl(aten.native_dropout.default, _dropout, "CUDA", allow_override=True)
                attention = aten.scaled_dot_product_attention.default
                unfused = {attention: _unfused(attention, "dropout_p", _math_attention)}
                for op in (getattr(getattr(aten, name), form) for name in _RNNS for form in ("input", "data")):
                    unfused[op] = _unfused(op, "dropout", _without_cudnn)
                for op, kernel in unfused.items():
                    library.impl(op, kernel, "AutogradCUDA", with_keyset=True, allow_override=True)

    def watch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with a check for other draws on the GPU. Our kernels never advance the GPU's generator."""
        if not accelerator.is_gpu(self._device):
            return function

        def watched(*args: Any, **kwargs: Any) -> Any:
            before = accelerator.generator_offset(self._device)
            result = function(*args, **kwargs)
            if accelerator.generator_offset(self._device) > before:
                self.unequal.add(OWN_KERNEL)
            return result

        return watched

    def close(self) -> None:
        unregister(self._library)

    def _drawing_on_cpu(self, op: Any) -> Kernel:
        original, signature = torch.library.get_kernel(op, "CPU").call_boxed, schema(op)
        names = [argument.name for argument in signature.arguments]
        written = [each.name for each in signature.arguments if each.alias_info and each.alias_info.is_write]
        returns_written = any(result.alias_info for result in signature.returns)
        cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)

        @never_compile
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
            if all(t.is_cpu and t.dtype not in LOW_DTYPES and t.is_contiguous() for t in tensors.values()):
                return original(keys, *args, **kwargs)
            plain = given | {name: _plain_copy(tensor) for name, tensor in tensors.items()}
            options = {name: plain[name] for name in kwargs}
            if (generator := given.get("generator")) is not None and generator.device.type != "cpu":
                plain["generator"] = self._cpu_generator(generator)
                options.update({"generator": plain["generator"]} if "generator" in kwargs else {})
            result = original(cpu, *(plain[name] for name in names[: len(args)]), **options)
            for name in written:
                if given[name].shape != plain[name].shape:
                    given[name].resize_(plain[name].shape)
                given[name].copy_(plain[name])
            if op is torch.ops.aten.uniform_.default and given["self"].dtype in LOW_DTYPES:
                _keep_below(given["self"], given.get("from", 0.0), given.get("to", 1.0))
            if returns_written:
                return given["out" if "out" in written else "self"]
            first = next(iter(tensors.values()))
            return result.to(first.device, first.dtype if result.is_floating_point() else result.dtype)

        return kernel

    def _cpu_generator(self, generator: torch.Generator) -> torch.Generator:
        """Stands in for one draw from a generator on the GPU, and advances that."""
        self.unequal.add(OWN_GENERATOR)
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        return torch.Generator().manual_seed(derive_seed(generator.initial_seed(), offset))


def _random_ops() -> Iterator[Any]:
    """The ops that do the drawing. Others, such as `rand_like` and `feature_dropout`, call these."""
    for full in dispatcher_ops():
        if full.startswith("aten::") and has_kernel(full, "CPU"):
            name, _, overload = full.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if any(argument.name == "generator" for argument in schema(op).arguments):
                yield op


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.dtype in LOW_DTYPES else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def _keep_below(values: torch.Tensor, low: float, high: float) -> None:
    """Rounding can reach the upper end of a uniform draw's range, which is excluded."""
    ends = torch.tensor([high, low], dtype=values.dtype, device="cpu")
    values.clamp_(max=torch.nextafter(ends[0], ends[1]).item())


@never_compile
def _dropout(values: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """`native_dropout`, with the draw that `dropout` makes on a CPU."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return (values * mask).mul_(1 / (1 - p) if p < 1 else 0.0), mask


def _unfused(op: Any, rate: str, unfused: Callable[[], AbstractContextManager[Any]]) -> Kernel:
    """A kernel that makes torch choose its plain implementation of `op`, which calls `dropout`, if there is dropout."""
    original = torch.library.get_kernel(op, "AutogradCUDA").call_boxed
    names = [argument.name for argument in schema(op).arguments]

    @never_compile
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if not (given.get(rate) and given.get("train", True)):
            return original(keys, *args, **kwargs)
        with unfused():
            return original(keys, *args, **kwargs)

    return kernel


def _math_attention() -> AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # `cudnn.flags` would also reset the flags that it is not given.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
