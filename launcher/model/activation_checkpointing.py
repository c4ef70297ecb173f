"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

torch's `checkpoint` repeats the random numbers and the autocast state of the first pass. The second pass here also
gets the arguments, buffers, attributes and settings that the first one had, and what it changes is thrown away.
"""

import copy
import dataclasses
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.errors import TrainingError, refusal
from launcher.model.recomputation import Surroundings
from launcher.torch_private import buffer_slots, version_of

# The attributes in which every module keeps its parameters, its children and its hooks.
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
# A larger tensor that has no floats is a mask or a quantized weight, and not state.
_MAX_COPIED_INTEGERS = 1 << 16


def checkpoint_blocks(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Replaces each block's `forward`. The modules, their names and their hooks stay."""
    if not blocks:
        why = "The model has no repeated modules in a ModuleList or a Sequential."
        raise refusal("activation_checkpointing=true", why, "Define blocks(model) in the recipe, to name them.")
    names = {module: name or "the model" for name, module in model.named_modules()}
    for block in blocks:
        if isinstance(block, torch.jit.ScriptModule):
            why = f"{names[block]} is compiled with TorchScript, so its forward() cannot be replaced."
            raise refusal("activation_checkpointing=true", why, "Leave it out of the recipe's blocks(model).")
        vars(block)["forward"] = CheckpointedForward(block, names[block], device)


def stop_checkpointing(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), CheckpointedForward):
            del vars(module)["forward"]
            if forward.replaced is not None:
                vars(module)["forward"] = forward.replaced


class CheckpointedForward:
    """A block's `forward` under activation checkpointing."""

    def __init__(self, block: nn.Module, name: str, device: torch.device) -> None:
        self.block, self.name = block, name
        self.replaced = vars(block).get("forward")
        self.inner: Callable[..., Any] = block.forward
        # `checkpoint` saves the generators of the devices that its positional arguments are on.
        self.on_device = torch.empty(0, device=device)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        return checkpoint(_Call(self, args, kwargs).run, self.on_device, use_reentrant=False)


class _Call:
    """One call of a block. The first `run` is the forward pass, and each later one repeats it."""

    def __init__(self, forward: CheckpointedForward, args: Any, kwargs: Any) -> None:
        self._forward, self._args, self._kwargs = forward, args, kwargs
        self._start: _BlockState | None = None

    def run(self, _: torch.Tensor) -> Any:
        forward, args, kwargs = self._forward, self._args, self._kwargs
        if torch.compiler.is_compiling():
            # The compiler repeats only what has no side effects. It leaves any other block to the code below.
            return forward.inner(*args, **kwargs)
        if self._start is None:
            # The graph holds this object, so this object must not hold the graph, as a cache in the arguments does.
            copier = _Copier(clones=False)
            self._args, self._kwargs = copier.copy((args, kwargs))
            self._versions = [(tensor, version_of(tensor)) for tensor in copier.inputs]
            self._start = _BlockState(forward.block)
            return forward.inner(*args, **kwargs)
        if any(version_of(tensor) != version for tensor, version in self._versions):
            raise TrainingError(
                f"activation_checkpointing=true cannot run {forward.name} again, because its input was changed in "
                "place.\n  Write x = x + ... for x += ..., and use inplace=False in the block's first activation. "
                "Or leave that block out of the recipe's blocks(model)."
            )
        args, kwargs = _Copier(clones=False).copy((args, kwargs))
        with self._start.restored():
            return forward.inner(*args, **kwargs)


class _BlockState:
    """What a block's forward pass may read and change besides its arguments, as it is now."""

    def __init__(self, block: nn.Module) -> None:
        modules = [module for module in block.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._holders = [holder for module in modules for holder in (vars(module), buffer_slots(module))]
        self._values = _Copier(clones=True).copy([_own_entries(holder) for holder in self._holders])
        self._generators = random.getstate(), np.random.get_state()
        self._surroundings = Surroundings(modules)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The block works on copies of that state. Afterwards it has the very objects that it had."""
        now = [_own_entries(holder) for holder in self._holders], (random.getstate(), np.random.get_state())
        self._put(_Copier(clones=True).copy(self._values), self._generators)
        try:
            with self._surroundings.restored():
                yield
        finally:
            self._put(*now)

    def _put(self, values: list[dict[str, Any]], generators: tuple[Any, Any]) -> None:
        for holder, entries in zip(self._holders, values, strict=True):
            for name in holder.keys() - entries.keys() - _MODULE_INTERNALS:
                del holder[name]
            holder.update(entries)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _own_entries(holder: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in holder.items() if name not in _MODULE_INTERNALS}


class _Copier:
    """Copies containers, dataclasses, generators and caches, such as the key-value cache of Transformers.

    Tensors lose their graph. With `clones`, those that may be state are copied too. `inputs` collects the tensors
    outside of caches.
    """

    def __init__(self, clones: bool) -> None:
        self._clones, self._copies = clones, dict[int, Any]()
        self.inputs: list[torch.Tensor] = []

    def copy(self, value: Any, in_cache: bool = False) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for a container that holds itself
            self._copies[id(value)] = self._new(value, in_cache)
        return self._copies[id(value)]

    def _new(self, value: Any, in_cache: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return self._new_tensor(value, in_cache)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            items = [self.copy(item, in_cache) for item in value]
            return tuple(items) if type(value) is tuple else type(value)(*items)
        if isinstance(value, list | deque | dict):
            new = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                new[key] = self.copy(item, in_cache)
            return new
        if callable(value) or not hasattr(value, "__dict__"):
            return value
        is_cache = any("Cache" in kind.__name__ for kind in type(value).__mro__)
        # A dataclass among a module's attributes is a config, and is left alone.
        if is_cache or (dataclasses.is_dataclass(value) and not self._clones):
            new = copy.copy(value)
            vars(new).update({name: self.copy(item, in_cache or is_cache) for name, item in vars(value).items()})
            return new
        return value

    def _new_tensor(self, tensor: torch.Tensor, in_cache: bool) -> torch.Tensor:
        if tensor.grad_fn is not None:
            tensor = tensor.detach().requires_grad_()
        elif self._clones and not tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            is_constant = not tensor.is_floating_point() and tensor.numel() > _MAX_COPIED_INTEGERS
            if tensor.layout is torch.strided and not (is_constant or 0 in tensor.stride()):
                tensor = tensor.clone()
        if not in_cache and not tensor.is_inference():
            self.inputs.append(tensor)
        return tensor
