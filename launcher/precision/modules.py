"""Precision by module: low-precision weights, modules kept in fp32, and casts of the model's inputs and outputs."""

import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from launcher.errors import Problem, Refusal, nearest
from launcher.precision.casting import CASTABLE, LOW_DTYPES
from launcher.precision.float8 import Product, weight_by_inputs
from launcher.precision.registry import installed
from launcher.structure import is_dtensor, map_tensors
from launcher.torch_private import BatchNorm, in_backward

# By name, so that a library's own layers, such as LlamaRMSNorm, count too.
_NORM_CLASS = re.compile(r"[A-Za-z]\w*Norm(\dd)?")
# An attribute of the modules whose tensors were built in 16 bits. The user's code may still give them such inputs.
CAME_IN_16_BITS = "_came_in_16_bits"


@dataclass(eq=False)
class Scope:
    """The state that all modules wrapped by one `Precision` share."""

    owner: str
    device_type: str
    dtype: torch.dtype
    low_model: bool
    rounds_inputs: bool
    in_forward: bool = False
    in_model: bool = False
    may_mix_dtypes: bool = False  # whether frozen weights may have stayed in 16 bits, beside converted ones
    float8_product: Product | None = None
    forwards: list["CastForward"] = field(default_factory=list)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scope":
        # A copy of the model, such as an EMA or a teacher, runs under the same precision.
        return self

    def lower(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype) if tensor.dtype == torch.float32 else tensor


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in LOW_DTYPES else tensor


class CastForward:
    """A wrapper that replaces a module's `forward`, and casts its inputs and outputs.

    Unlike a pair of hooks it can hold a `with` block around the call, which the compiler understands, and it keeps
    the module on the fast path of `Module.__call__`.
    """

    def __init__(self, module: nn.Module, scope: Scope, role: str) -> None:
        self.module = module
        self.scope = scope
        self.role = role
        self.replaced = vars(module).get("forward")
        self.inner: Callable[..., Any] = module.forward
        self.was_outermost = False
        self.came_in_16_bits = CAME_IN_16_BITS in vars(module) and not scope.low_model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        # Libraries read forward's signature to decide what to pass.
        return self.inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = self.scope
        # Activation checkpointing turns autocast on again when it recomputes, so the casts apply there too.
        is_cast = installed.owner == scope.owner and torch.is_autocast_enabled(scope.device_type)
        if not is_cast:
            if scope.may_mix_dtypes and not (scope.in_forward or scope.in_model or self._is_recomputed()):
                return self._run_outside_a_pass(args, kwargs)
            if self.came_in_16_bits:
                args, kwargs = map_tensors(self._like_weights, (args, kwargs))
            return self.inner(*args, **kwargs)
        if scope.in_model or not self._is_boundary():
            return self._run(args, kwargs) if self.role else self.inner(*args, **kwargs)
        if scope.rounds_inputs and self.role not in ("kept", "fp32_norm"):
            args, kwargs = map_tensors(scope.lower, (args, kwargs))
        scope.in_model = True
        try:
            return map_tensors(_widen, self._run(args, kwargs))
        finally:
            scope.in_model = False

    def _is_recomputed(self) -> bool:
        return not torch.compiler.is_compiling() and in_backward()

    def _run_outside_a_pass(self, args: Any, kwargs: Any) -> Any:
        """For a hook that calls the model. Weights of two dtypes work together only under autocast."""
        scope, is_mixed = self.scope, any(weight.dtype in LOW_DTYPES for weight in self.module.parameters())
        scope.in_model = True
        try:
            with torch.autocast(scope.device_type, scope.dtype, cache_enabled=False) if is_mixed else nullcontext():
                return map_tensors(_widen, self(*args, **kwargs))
        finally:
            scope.in_model = False

    def _like_weights(self, tensor: torch.Tensor) -> torch.Tensor:
        """Without autocast, a layer needs its inputs in the dtype of its weights."""
        weight = next(self.module.parameters(recurse=False), None)
        if weight is None or weight.dtype not in LOW_DTYPES:
            return _widen(tensor)
        is_layer = next(self.module.children(), None) is None
        return tensor.to(weight.dtype) if is_layer and tensor.dtype in CASTABLE else tensor

    def _is_boundary(self) -> bool:
        # Activation checkpointing recomputes from the middle of the model, and must cast as the first pass did.
        if self.scope.in_forward and not self._is_recomputed():
            self.was_outermost = True
        return self.was_outermost

    def _run(self, args: Any, kwargs: Any) -> Any:
        if self.role == "float8":
            return self._run_in_float8(*args, *kwargs.values())
        if self.role == "low_norm":
            args, kwargs = map_tensors(self.scope.lower, (args, kwargs))
        elif self.role:
            args, kwargs = map_tensors(_widen, (args, kwargs))
            with torch.autocast(self.scope.device_type, enabled=False):
                result = self.inner(*args, **kwargs)
            return result if self.role == "kept" else map_tensors(self.scope.lower, result)
        return self.inner(*args, **kwargs)

    def _run_in_float8(self, rows: torch.Tensor) -> torch.Tensor:
        # The scale comes from the largest value. An expert that gets no token has none.
        if rows.is_nested or rows.layout is not torch.strided or not rows.numel():
            return self.inner(rows)
        assert self.scope.float8_product is not None
        layer: Any = self.module
        return self.scope.float8_product(rows, weight_by_inputs(layer), layer.bias)


def running_modules(error: BaseException) -> list[tuple[nn.Module, bool]]:
    """The modules that were running when `error` was raised, outermost first, and whether autocast was on for each.

    They are read from the traceback, so that a forward pass pays nothing for it.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (frame.f_locals for frame in frames if frame.f_code is CastForward.__call__.__code__)
    return [(call["self"].module, call["is_cast"]) for call in calls]


def kept_modules(model: nn.Module, patterns: Sequence[str], key: str = "amp.keep_fp32") -> set[nn.Module]:
    """The modules that the patterns of `key` name, and all inside them."""
    named = dict(model.named_modules(remove_duplicate=False)) if patterns else {}
    kept: set[nn.Module] = set()
    problems = []
    for pattern in map(str, patterns):
        matches = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        kept.update(inner for module in matches for inner in module.modules())
        if not matches:
            guess = nearest(pattern, filter(None, named), cutoff=0.3)
            fix = (f"Did you mean {guess}? " if guess else "") + "`python -m launcher ops` prints the modules' names."
            problems.append(Problem(f"{key} names {pattern}", "No module of the model matches it.", fix))
    if problems:
        raise Refusal(*problems)
    return kept


def fp32_modules(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """The modules whose weights O2 does not round."""
    return kept_modules(model, patterns) | set(filter(_is_norm, model.modules()))


def prepare(
    model: nn.Module, scope: Scope, level: str, kept: set[nn.Module], in_float8: set[nn.Module], round_weights: bool
) -> None:
    """Casts the weights as the level asks, and wraps the `forward` of every module that may need a cast."""
    modules = [each for each in model.modules() if scope.dtype in LOW_DTYPES or CAME_IN_16_BITS in vars(each)]
    scope.may_mix_dtypes = scope.dtype in LOW_DTYPES and any(CAME_IN_16_BITS in vars(each) for each in modules)
    norms = {module for module in modules if _is_norm(module)} if scope.low_model else set()
    if scope.low_model and round_weights:
        _lower_weights(modules, scope.dtype, kept | norms if level == "O2" else kept, buffers=level == "O3")
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            continue
        role = ""
        if module in kept:
            role = "kept"
        elif module in in_float8:
            role = "float8"
        elif module in norms and level == "O3":
            role = "low_norm"
        elif module in norms and not isinstance(module, BatchNorm):
            # Only batch norm has kernels for low-precision inputs with fp32 weights on every device.
            role = "fp32_norm"
        forward = vars(module)["forward"] = CastForward(module, scope, role)
        scope.forwards.append(forward)


def release(scope: Scope) -> None:
    """Gives the modules their own `forward` back."""
    while scope.forwards:
        forward = scope.forwards.pop()
        attributes = vars(forward.module)
        # If other code has wrapped our wrapper since, ours stays in place but no longer casts.
        if attributes.get("forward") is forward:
            del attributes["forward"]
            if forward.replaced is not None:
                attributes["forward"] = forward.replaced


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _is_norm(module: nn.Module) -> bool:
    named = any(_NORM_CLASS.fullmatch(kind.__name__) for kind in type(module).__mro__)
    return isinstance(module, BatchNorm) or (named and next(module.children(), None) is None)


def _lower_weights(modules: list[nn.Module], dtype: torch.dtype, in_fp32: set[nn.Module], buffers: bool) -> None:
    def tensors(module: nn.Module) -> list[torch.Tensor]:
        return own_tensors(module) if buffers else [*module.parameters(recurse=False)]

    # A weight that is tied to one in an fp32 module stays fp32.
    stay = {id(tensor) for module in in_fp32 for tensor in tensors(module)}
    for module in modules:
        for tensor in tensors(module):
            if id(tensor) not in stay and tensor.dtype in (torch.float32, *LOW_DTYPES) and not is_dtensor(tensor):
                tensor.data = tensor.data.to(dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
