"""The kernels that cast each op's inputs as a policy says. They are registered at torch's autocast dispatch keys."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch

from launcher.config import op_lists as lists
from launcher.precision.policy import Action, Policy
from launcher.torch_private import dispatcher_ops, has_kernel, never_compile, schema

Kernel = Callable[..., Any]
# Given an op's name and its kernel, returns a kernel that also watches the call.
Observer = Callable[[str, Kernel], Kernel]

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
LOW_DTYPES = (torch.float16, torch.bfloat16)
# fp64 is always deliberate, so it is never cast.
CASTABLE = frozenset({torch.float32, *LOW_DTYPES})

# Torch's CUDA kernels for these promote or refuse, where our lists say low or fp32.
_AUTOCAST_DIFFERS = frozenset({"bilinear", "dot", "vdot", "tensordot", "grid_sampler", "binary_cross_entropy"})
# In place, these refuse a source of another dtype. At O2 they meet both 16-bit results and the model's fp32 inputs.
_IN_PLACE = [f"{name}_" for name in sorted(lists.SAME_DTYPE | lists.LOW)]
# Private, in-place, backward, view, vendor, quantized and sparse ops.
_NEEDS_NO_LIST = re.compile(
    r"::|^_|_$|backward|(?<!index)_copy$|cudnn|miopen|mkldnn|fbgemm|mps|overrideable|quantiz|qparams|^q_|int_repr|sparse"
)


def names_in_torch() -> dict[str, list[str]]:
    """Every op that torch knows now, as the lists would spell it, with its overloads."""
    found = defaultdict(list)
    for full in dispatcher_ops():
        name, _, overload = full.partition(".")
        found[lists.plain_name(name)].append(overload or "default")
    return dict(found)


_aten_names = cache(names_in_torch)


def overloads(name: str) -> tuple[Any, ...]:
    """The overloads of an op that may be cast: they take tensors, and neither change nor alias them."""
    # Custom ops can be defined or removed at any time, so only aten's are cached.
    return _castable(name, names_in_torch()) if "::" in name else _aten_overloads(name)


@cache
def _aten_overloads(name: str) -> tuple[Any, ...]:
    return _castable(name, _aten_names())


def _castable(name: str, known: dict[str, list[str]]) -> tuple[Any, ...]:
    namespace, _, short = name.rpartition("::")
    found = []
    for overload in known.get(name, ()):
        op = getattr(getattr(getattr(torch.ops, namespace or "aten"), short), overload)
        signature = schema(op)
        if signature.is_mutable or any(result.alias_info for result in signature.returns):
            continue
        if any("Tensor" in str(argument.type) for argument in signature.arguments):
            found.append(op)
    return tuple(found)


def computing_ops(names: Iterable[str]) -> set[str]:
    """Those of aten's `names` that belong in an op list."""
    return {
        name
        for name in names
        if not _NEEDS_NO_LIST.search(name)
        if any("Tensor" in str(result.type) for op in overloads(name) for result in schema(op).returns)
    }


@cache
def unlisted_ops() -> frozenset[str]:
    """The ops that this torch has added since the lists were written."""
    return frozenset(computing_ops(_aten_names().keys() - lists.LIST_OF.keys()))


@cache
def _covered_by_autocast(name: str, key: str) -> frozenset[Any]:
    """The overloads that torch's own autocast covers. The first call must precede our own kernel for `name`."""
    return frozenset(op for op in overloads(name) if has_kernel(op.name(), key))


def warm() -> None:
    for name in (*lists.LIST_OF, *unlisted_ops()):
        for key in KEYS.values():
            _covered_by_autocast(name, key)


def kernels(
    policy: Policy, device_type: str, dtype: torch.dtype, observer: Observer | None = None
) -> Iterator[tuple[Any, Kernel]]:
    """Each overload whose autocast kernel must be replaced, with its replacement."""
    for name, action in policy.actions.items():
        built_in = frozenset() if "::" in name else _covered_by_autocast(name, KEYS[device_type])
        if observer and action == "native" and name not in lists.EXACT and name not in lists.PROMOTING:
            # Observe it here, where it has its public name. Below autocast, torch decomposes it into other ops.
            action = "as_is"
        if action == "native":
            yield from ((op, torch.library.fallthrough_kernel) for op in built_in)
            continue
        # Torch's kernel is faster than one in Python, and casts a weight once however often it is used.
        agrees = action in ("low", "fp32") and lists.LIST_OF.get(name) == action and name not in _AUTOCAST_DIFFERS
        for op in overloads(name):
            if observer:
                yield op, _kernel(op, action, device_type, dtype, lambda run, name=name: observer(name, run))  # type: ignore[misc]
            elif not (agrees and op in built_in):
                yield op, _kernel(op, action, device_type, dtype)
    for name in _IN_PLACE if policy.casts_in_place else ():
        for overload in _aten_names().get(name, ()):
            op = getattr(getattr(torch.ops.aten, name), overload)
            yield op, _without_autocast(partial(_call_in_place, op, device_type), device_type)


def _call_in_place(op: Any, device_type: str, destination: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if destination.dtype in CASTABLE:
        args = _cast(args, destination.dtype, device_type)
    return op(destination, *args, **kwargs)


def _kernel(
    op: Any, action: Action, device_type: str, low: torch.dtype, watch: Callable[[Kernel], Kernel] | None = None
) -> Kernel:
    target = torch.float32 if action == "fp32" else low

    def run(*args: Any, **kwargs: Any) -> Any:
        # A dtype that the caller passed explicitly wins, as it does under torch's own autocast.
        if action == "as_is" or kwargs.get("dtype") is not None:
            return op(*args, **kwargs)
        given = _widest([*args, *kwargs.values()]) if action in ("widest", "round_trip") else None
        dtype = given if action == "widest" else target
        if dtype is not None:
            args = _cast(args, dtype, device_type)
            kwargs = kwargs and {key: _cast(value, dtype, device_type) for key, value in kwargs.items()}
        result = op(*args, **kwargs)
        return _cast(result, given, device_type) if action == "round_trip" and given else result

    return _without_autocast(watch(run) if watch else run, device_type)


def _without_autocast(call: Kernel, device_type: str) -> Kernel:
    # After a graph break the compiler would treat this frame, inside the dispatcher, as the user's code.
    @never_compile
    def kernel(*args: Any, **kwargs: Any) -> Any:
        # With autocast off the call goes on to the real kernel, and whatever that calls is not cast again.
        torch.set_autocast_enabled(device_type, False)
        try:
            return call(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device_type, True)

    return kernel


def _cast(value: Any, dtype: torch.dtype, device_type: str) -> Any:
    if isinstance(value, torch.Tensor):
        wanted = value.dtype is not dtype and value.dtype in CASTABLE
        return value.to(dtype) if wanted and (value.is_cpu if device_type == "cpu" else value.is_cuda) else value
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype, device_type) for item in value])
    return value


def _widest(values: Any) -> torch.dtype | None:
    """The narrowest dtype that holds all the castable tensors among `values`."""
    widest = None
    for value in values:
        dtype = _widest(value) if type(value) is list else value.dtype if isinstance(value, torch.Tensor) else None
        if dtype in CASTABLE:
            widest = dtype if widest in (None, dtype) else torch.float32
    return widest
