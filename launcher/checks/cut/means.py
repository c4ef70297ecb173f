"""Seeing which means a loss is made of, and what each of them divides by."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from launcher.torch_private import view_base

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)
_DIVISIONS = ("div", "div_", "__truediv__", "__itruediv__", "true_divide", "divide")
_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__", "multiply")
_KEEP_WEIGHTS = (*_PRODUCTS, "where", "nan_to_num", "float", "to", "view", "reshape", "flatten", "unsqueeze")


@dataclass(frozen=True)
class Mean:
    """`size` is its absolute value, as a part of the loss. The last four are known for a cross entropy."""

    size: float
    divisor: float  # 0 for a part that is no mean
    is_counted: bool  # whether the divisor was computed from values, and not from a shape
    targets: torch.Tensor | None = None  # flat, and on the CPU
    ignored: int = -100
    class_weights: tuple[float, ...] | None = None
    source: str | None = None  # the path of the batch's tensor, if the targets are a view of it


class MeanRecorder(TorchFunctionMode):
    """Follows each mean through the scalar ops that come after it. The pass has these `tensors` and `examples`."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], examples: float) -> None:
        super().__init__()
        self._paths, self._examples = {id(tensor): path for path, tensor in tensors.items()}, examples
        self._means: dict[int, tuple[torch.Tensor, list[Mean]]] = {}  # It holds each scalar, so its id stays its own.
        # Weights that were divided by their own sum or mean, and their products: each with the sum that they had.
        self._weighted: dict[int, tuple[torch.Tensor, float]] = {}

    def means_in(self, scalar: Any) -> list[Mean]:
        return self._means[id(scalar)][1] if id(scalar) in self._means else []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is not torch.Tensor or result.is_nested:
            return result
        parts = [part for each in args for part in (each if isinstance(each, list | tuple) else [each])]
        # A stack of losses is followed too, but not a mean that is spread over a larger tensor.
        terms = sum(each.numel() for each in parts if any(mean.divisor for mean in self.means_in(each)))
        with torch.no_grad(), torch.autocast(result.device.type, enabled=False):
            if result.requires_grad and (0 < result.numel() <= terms or not result.dim()):
                self._means[id(result)] = result, self._means_of(func, parts, kwargs or {}, result.abs().sum().item())
            elif result.dim():
                self._follow_weights(getattr(func, "__name__", ""), parts, result)
        return result

    def _follow_weights(self, name: str, args: Any, result: torch.Tensor) -> None:
        """As in `mask /= mask.mean()` and then `(errors * mask).mean()`."""
        if name in _KEEP_WEIGHTS and (known := [self._weighted[id(e)] for e in args if id(e) in self._weighted]):
            self._weighted[id(result)] = result, known[0][1]
        elif name in _DIVISIONS and not result.requires_grad and _has_single_divisor(args) and torch.is_tensor(args[1]):
            total = result.double().sum().item() if result.is_floating_point() else 0.0
            if any(math.isclose(total, each, rel_tol=1e-3) for each in (1, result.numel())):
                self._weighted[id(result)] = result, total * args[1].item()

    def _means_of(self, func: Any, args: Any, kwargs: dict[str, Any], size: float) -> list[Mean]:
        name, inner = getattr(func, "__name__", ""), [mean for each in args for mean in self.means_in(each)]
        if name in ("sum", "mean") and args and id(args[0]) in self._weighted:
            return [Mean(size, self._weighted[id(args[0])][1], is_counted=True)]
        if func in _OF_CLASSES:
            return _of_classes(func, args, kwargs, size, self._paths)
        if name in _DIVISIONS and _has_single_divisor(args) and not self.means_in(args[1]):
            # Means that are divided by the number of examples were those of single examples.
            if not any(mean.divisor for mean in inner) or float(args[1]) == self._examples:
                return [Mean(size, float(args[1]), is_counted=torch.is_tensor(args[1]))]
            return _scaled(inner, size)
        if name in (*_PRODUCTS, *_DIVISIONS):  # The other factor may be a weight that is learned.
            of_means = [means for means in map(self.means_in, args) if any(mean.divisor for mean in means)]
            return _scaled([mean for means in of_means for mean in means] or inner, size)
        is_mean = name == "mean" or kwargs.get("reduction") == "mean"
        if is_mean and args and torch.is_tensor(args[0]):
            is_of_examples = args[0].dim() and args[0].numel() == self._examples and not _have_equal_divisors(inner)
            if not inner or is_of_examples:
                return [Mean(size, args[0].numel(), is_counted=False)]
            return _scaled(inner, size)
        return inner or [Mean(size, 0, is_counted=False)]


def _has_single_divisor(args: Any) -> bool:
    return len(args) == 2 and (not torch.is_tensor(args[1]) or args[1].numel() == 1)


def _have_equal_divisors(means: list[Mean]) -> bool:
    """As the losses of several heads do, and unlike those of single examples."""
    return len(means) > 1 and len({mean.divisor for mean in means}) == 1


def _scaled(means: list[Mean], size: float) -> list[Mean]:
    before = sum(mean.size for mean in means) or 1.0
    return [replace(mean, size=mean.size * size / before) for mean in means]


def _of_classes(func: Any, args: Any, kwargs: dict[str, Any], size: float, paths: Mapping[int, str]) -> list[Mean]:
    given = inspect.signature(func).bind(*args, **kwargs)
    given.apply_defaults()
    targets, weights, ignored, reduction = itemgetter("target", "weight", "ignore_index", "reduction")(given.arguments)
    if reduction != "mean":
        return [Mean(size, 0, is_counted=False)]
    if targets.is_floating_point():  # probabilities
        return [Mean(size, targets.numel() / max(1, targets.shape[min(1, targets.dim() - 1)]), is_counted=False)]
    source, targets = paths.get(id(view_base(targets))), targets.flatten().cpu()
    kept = targets[targets != ignored].long()
    divisor = len(kept) if weights is None else weights.double().cpu()[kept].sum().item()
    return [Mean(size, divisor, True, targets, ignored, None if weights is None else tuple(weights.tolist()), source)]
