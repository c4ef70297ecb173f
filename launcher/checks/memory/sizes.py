"""Measuring the tensors that a job keeps between its passes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from launcher.parallel.optimizer_list import parameters_of
from launcher.parallel.strategy import ParallelOptimizer


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """Memory that several of them share counts once."""
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors if t.layout is torch.strided})


def reducer_bytes(parallel: ParallelOptimizer, slots: int) -> float:
    """One slot's part of the tensors in which the reducer of a parallel strategy sums the gradients."""
    reducer, weights = parallel.reducer, [*parallel.parameters, *parallel.weights]
    found: list[Any] = [reducer]
    seen = {id(reducer)}
    for each in found:
        inner = vars(each) if type(each).__module__.startswith("launcher.parallel.reducers") else each
        for value in inner.values() if isinstance(inner, dict) else inner if isinstance(inner, list | tuple) else ():
            found += [] if id(value) in seen else [value]
            seen.add(id(value))
    size = bytes_of([*weights, *filter(torch.is_tensor, found)]) - bytes_of(weights)
    if reducer.name == "DDP":  # Its buckets are in C++.
        return max(size, sum(parameter.nbytes for parameter in parallel.parameters))
    return size / slots if reducer.name == "shared memory" else size


def state_bytes(optimizer: torch.optim.Optimizer) -> float:
    """An optimizer makes its state during its first step, so what it holds now counts only if a trial fails."""
    multiple = state_per_weight(type(optimizer), getattr(optimizer, "defaults", {}))
    if multiple is None:
        return sum(v.nbytes for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))
    return multiple * sum(parameter.nbytes for parameter in parameters_of(optimizer))


def state_per_weight(kind: Callable[..., Any], arguments: dict[str, Any]) -> float | None:
    """An optimizer's state as a multiple of its weights, from one step on a small matrix. None if that fails."""
    weight = torch.nn.Parameter(torch.ones(256, 256))
    weight.grad = torch.ones(256, 256)
    try:
        accepted = inspect.signature(kind).parameters
        optimizer = kind([weight], **{key: value for key, value in arguments.items() if key in accepted})
        optimizer.step()
        return sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value)) / weight.nbytes
    except Exception:
        return None
