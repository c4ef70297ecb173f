"""Watching one micro-batch: which ops ran where, and where each non-finite value came from."""

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from launcher.config.op_lists import plain_name
from launcher.precision.casting import Kernel
from launcher.precision.levels import TORCH_DTYPES, Precision
from launcher.torch_private import TorchDispatchMode, next_node_number, running_node, schema, tree_leaves

_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()} | {torch.float64: "fp64"}
_NAMES |= {getattr(torch, f"float8_{kind}"): "fp8" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}

# The worst kind of value in a tensor. Attention masks hold -inf on purpose, so that counts as the mildest.
_FINITE, _MINUS_INF, _INF, _NAN = range(4)
_TAKE_MASKS = ("softmax", "attention", "logsumexp")


@dataclass(frozen=True)
class OpRecord:
    """One call of an op.

    `module` is "" for the model itself and None for code outside it. `op_list` is "" where no list applied.
    `largest` is the largest magnitude among the results, and `limit` the largest that their dtype holds.
    `highest` and `highest_input` are the largest results and inputs with their sign.
    """

    module: str | None
    op: str
    op_list: str
    dtypes_in: tuple[str, ...]
    dtypes_out: tuple[str, ...]
    largest: float
    limit: float
    highest: float = field(default=0.0, compare=False)
    highest_input: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value began. With no `record`, it was there before the forward pass."""

    order: int
    record: OpRecord | None = None
    largest_input: float = 0.0
    backward: bool = False


def _floats(value: Any) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in tree_leaves(value)
        if isinstance(leaf, torch.Tensor) and leaf.dtype in _NAMES and leaf.layout == torch.strided
        if not leaf.is_nested and not leaf.is_meta and leaf.numel()
    ]


class _Measure(NamedTuple):
    state: int  # the worst kind of value
    largest: float  # magnitude
    highest: float


def _measure(tensor: torch.Tensor) -> _Measure:
    low, high = map(float, torch.aminmax(tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()))
    if math.isnan(low) or math.isnan(high):
        return _Measure(_NAN, math.nan, math.nan)
    state = _INF if high == math.inf else _MINUS_INF if low == -math.inf else _FINITE
    return _Measure(state, max(abs(low), abs(high)), high)


def _dtypes(tensors: list[torch.Tensor]) -> tuple[str, ...]:
    return tuple(_NAMES[tensor.dtype] for tensor in tensors)


class Recorder(TorchDispatchMode):
    """Records every op: listed ops under their names in the op lists, and others under the dispatcher's names.

    It tracks the origin of each non-finite tensor, so one that never reaches the loss, such as a mask, is not
    reported as the cause.
    """

    def __init__(self, model: torch.nn.Module, precision: Precision) -> None:
        super().__init__()
        self.records: list[OpRecord] = []
        self._model = model
        self._precision = precision
        self._stack: list[str | None] = [None]
        self._busy = False
        # Keyed by storage address, so that a view has the origin of its base.
        self._origins: dict[int, Origin] = {}
        # Pairs of an autograd node's number and the module that was running from that node on.
        self._spans: list[tuple[int, str | None]] = [(-1, None)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._entering(name), prepend=True))
                    stack.enter_context(module.register_forward_hook(self._leaving, always_call=True))
            stack.enter_context(self)
            yield

    def observe(self, name: str, kernel: Kernel) -> Kernel:
        """The `Observer` for `Precision.forward`."""
        op_list = self._precision.policy.list_of(name)
        return lambda *args, **kwargs: self._record(name, op_list, kernel, args, kwargs)

    def origin(self, tensor: torch.Tensor) -> Origin:
        """Where the non-finite values in `tensor` began."""
        return self._origins.get(tensor.untyped_storage().data_ptr(), Origin(order=-1))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__module__.startswith("torchao.float8") for kind in types):
            return NotImplemented  # That tensor is a wrapper. The ops on its values and its scale come here next.
        name = plain_name(schema(func).name)
        moves_shards = func.namespace in ("fsdp", "c10d")  # Their inputs include memory that is not yet written.
        if self._busy or func.is_view or "empty" in name or name == "_unsafe_view" or moves_shards:
            return func(*args, **(kwargs or {}))
        policy = self._precision.policy
        name = "to" if name == "_to_copy" else name.removeprefix("_").removeprefix("native_")
        listed = torch.is_autocast_enabled(self._precision.device.type)
        return self._record(name, policy.list_of(name) if listed else "", func, args, kwargs or {})

    def _entering(self, name: str) -> Callable[..., None]:
        def hook(*_: Any) -> None:
            self._stack.append(name)
            self._mark_span()

        return hook

    def _leaving(self, *_: Any) -> None:
        self._stack.pop()
        self._mark_span()

    def _mark_span(self) -> None:
        if (number := next_node_number()) >= self._spans[-1][0]:
            self._spans.append((number, self._stack[-1]))

    def _record(self, name: str, op_list: str, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        if self._busy:
            return kernel(*args, **kwargs)
        self._busy = True
        try:
            # Measured first, since an in-place op overwrites them.
            inputs = [(tensor, _measure(tensor)) for tensor in _floats((args, kwargs))]
            result = kernel(*args, **kwargs)
            if outputs := _floats(result):
                self._note(name, op_list, inputs, outputs)
            return result
        finally:
            self._busy = False

    def _note(
        self, name: str, op_list: str, inputs: list[tuple[torch.Tensor, _Measure]], outputs: list[torch.Tensor]
    ) -> None:
        measures = [_measure(tensor) for tensor in outputs]
        module, node = self._stack[-1], running_node()
        if node and module is None:
            name, module = node[0], self._spans[bisect.bisect(self._spans, node[1], key=lambda span: span[0]) - 1][1]
        limit = min(torch.finfo(tensor.dtype).max for tensor in outputs)
        dtypes_in = _dtypes([tensor for tensor, _ in inputs])
        highest = max(each.highest for each in measures), max((each.highest for _, each in inputs), default=0.0)
        record = OpRecord(module, name, op_list, dtypes_in, _dtypes(outputs), max(measures).largest, limit, *highest)
        self.records.append(record)

        harmless = _MINUS_INF if any(word in name for word in _TAKE_MASKS) else _FINITE
        suspects = [(each.state, self.origin(tensor)) for tensor, each in inputs if each.state > harmless]
        if suspects:
            origin = min(suspects, key=lambda suspect: (suspect[0] == _MINUS_INF, suspect[1].order))[1]
        else:
            largest = max((each.largest for _, each in inputs if each.state == _FINITE), default=0.0)
            origin = Origin(len(self.records), record, largest, backward=node is not None)
        for tensor, each in zip(outputs, measures, strict=True):
            if each.state != _FINITE:
                self._origins[tensor.untyped_storage().data_ptr()] = origin
