"""Running a model in the middle of a training run, without leaving any trace in it."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from launcher.distributed import accelerator
from launcher.precision.casting import LOW_DTYPES
from launcher.structure import is_dtensor


@contextmanager
def isolated(model: torch.nn.Module, device: torch.device, widen: bool = False) -> Iterator[None]:
    """Runs eagerly on copies of the model's tensors, then restores its attributes and all random generators.

    The real parameters take no part. So their gradients stay, and so do the hooks that DDP has on them, which a
    change of dtype would remove. With `widen`, the copies of 16-bit tensors are in fp32. Sharded weights are not
    copied, since a pass runs on gathered copies of them anyway.
    """
    copies: dict[int, torch.Tensor] = {}
    with ExitStack() as stack:
        stack.enter_context(accelerator.forked_generators(device))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        parameters = [parameter for parameter in model.parameters() if not is_dtensor(parameter)]
        for module in model.modules():
            stack.enter_context(restoring_attributes(module))
            for name, tensor in _own_tensors(module):
                if id(tensor) not in copies:
                    copies[id(tensor)] = _copy(tensor, widen)
                setattr(module, name, copies[id(tensor)])
                # A scripted module keeps its tensors outside its attributes.
                stack.callback(setattr, module, name, tensor)
        # The loss may hold references of its own to the real parameters.
        stack.enter_context(frozen(parameters))
        yield


@contextmanager
def restoring_attributes(owner: Any) -> Iterator[None]:
    """Afterwards the object has its old attributes, and its own containers and generators have their old contents."""
    attributes = getattr(owner, "__dict__", {})
    saved = dict(attributes)
    containers = (value for value in saved.values() if isinstance(value, list | deque | dict | set))
    contents = [(value, dict(value) if isinstance(value, dict) else list(value)) for value in containers]
    states = [(value, value.get_state()) for value in saved.values() if isinstance(value, torch.Generator)]
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(saved)
        for generator, state in states:
            generator.set_state(state)
        for container, old in contents:
            if (container or old) and _items(container) != _items(old):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(old)


@contextmanager
def frozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    paused = [parameter.requires_grad_(False) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in paused:
            parameter.requires_grad_(True)


def _items(container: Any) -> list[int]:
    """What tells whether a container has changed. One that has not is left alone, since it may be read-only."""
    return [*map(id, container), *(map(id, container.values()) if isinstance(container, dict) else ())]


def _own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [
        *(each for each in module.named_parameters(recurse=False, remove_duplicate=False) if not is_dtensor(each[1])),
        *module.named_buffers(recurse=False, remove_duplicate=False),
        *((name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor)),
    ]


def _copy(tensor: torch.Tensor, widen: bool) -> torch.Tensor:
    values = tensor.detach().float() if widen and tensor.dtype in LOW_DTYPES else tensor.detach().clone()
    if not isinstance(tensor, torch.nn.Parameter):
        return values
    parameter = torch.nn.Parameter(values, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter
