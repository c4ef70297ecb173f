"""Seeing which means a loss is made of, and what each of them divides by."""

import inspect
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

    def means_in(self, scalar: Any) -> list[Mean]:
        return self._means[id(scalar)][1] if id(scalar) in self._means else []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.dim() == 0 and result.requires_grad:
            with torch.no_grad(), torch.autocast(result.device.type, enabled=False):
                self._means[id(result)] = result, self._means_of(func, args, kwargs or {}, abs(result.item()))
        return result

    def _means_of(self, func: Any, args: Any, kwargs: dict[str, Any], size: float) -> list[Mean]:
        name, inner = getattr(func, "__name__", ""), [mean for each in args for mean in self.means_in(each)]
        if func in _OF_CLASSES:
            return _of_classes(func, args, kwargs, size, self._paths)
        if name in _DIVISIONS and len(args) == 2 and not self.means_in(args[1]):
            # Means that are divided by the number of examples were those of single examples.
            if not any(mean.divisor for mean in inner) or float(args[1]) == self._examples:
                return [Mean(size, float(args[1]), is_counted=torch.is_tensor(args[1]))]
            return _scaled(inner, size)
        if name in _PRODUCTS:
            return _scaled(inner, size)
        is_mean = name == "mean" or kwargs.get("reduction") == "mean"
        if is_mean and not inner and args and torch.is_tensor(args[0]):
            return [Mean(size, args[0].numel(), is_counted=False)]
        return inner or [Mean(size, 0, is_counted=False)]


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
