"""Giving memory and first values to a model that was built on the meta device.

The values depend on the seed and on the blocks, and not on the slots or the device.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from launcher.data.seeding import derive_seed, seed_generators
from launcher.errors import refusal
from launcher.model.adapters import adapter_initializers
from launcher.model.gradient_hooks import share_hooks
from launcher.structure import is_dtensor

T = TypeVar("T", bound=torch.Tensor)


def has_meta_tensors(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors(model).values())


def allocate(model: nn.Module, tensors: Sequence[T], device: torch.device) -> list[T]:
    """Replaces those of the model's `tensors` that are on the meta device with empty ones. Ties are kept."""
    new = {id(tensor): _like(tensor, device) for tensor in tensors if tensor.is_meta}
    _replace(model, new)
    return [new.get(id(tensor), tensor) for tensor in tensors]


class MetaInitializer:
    """Keeps a copy of a model on the meta device, in which it initializes one block at a time, on the CPU.

    A module is initialized by its `reset_parameters()`. Those of the modules around it run afterwards, as their
    constructors would. So the model's own `reset_parameters()` has the last word.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        tensors = _tensors(model)
        self._needed = {name for name, tensor in tensors.items() if tensor.is_meta}
        self._saved = set(model.state_dict(keep_vars=True))
        self._copy = copy.deepcopy(
            model, {id(tensor): _like(tensor, torch.device("meta")) for tensor in tensors.values()}
        )
        self._adapters = list(adapter_initializers(self._copy))
        self._blocks = [name for name, module in model.named_modules() if name and module in set(blocks)]

    def initialize(self, model: nn.Module, seed: int, is_loaded_later: bool, only_unsaved: bool) -> None:
        """Fills the tensors that `allocate` has made since. Of a DTensor, it fills this rank's part.

        With `only_unsaved`, it leaves out those in the `state_dict`.
        """
        names = self._needed - self._saved if only_unsaved else self._needed
        self.fill(model, seed, names, may_be_unset=self._saved if is_loaded_later else ())

    def fill(self, model: nn.Module, seed: int, wanted: Collection[str], may_be_unset: Collection[str] = ()) -> None:
        """`initialize` for the tensors with these names."""
        targets = _tensors(model)
        by_block: dict[str, list[str]] = {}
        for name in targets:
            if name in self._needed and name in wanted:
                block = max((each for each in self._blocks if name.startswith(f"{each}.")), key=len, default="")
                by_block.setdefault(block, []).append(name)
        for block, names in by_block.items():
            for name, value in self._values(block, names, seed):
                if name not in may_be_unset:
                    _require_values(name, value, self._copy)
                _copy_own_part(targets[name], value)

    @torch.no_grad()
    def _values(self, block: str, names: list[str], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        before = _tensors(self._copy)
        for tensor in allocate(self._copy, [before[name] for name in names], torch.device("cpu")):
            tensor.fill_(_unset(tensor))
        owners = {name.rpartition(".")[0] for name in names}
        # The adapters come last, since a Transformers model would fill them as any other layer.
        adapters = [each for each in self._adapters if any(name.startswith(f"{each[0]}.") for name in names)]
        for prefix, initialize in [*_initializers(self._copy, "", None, owners), *adapters]:
            seed_generators(derive_seed(seed, "initialize", block, prefix))
            initialize()
        after = _tensors(self._copy)
        yield from ((name, after[name]) for name in names)
        _replace(self._copy, {id(t): _like(t, torch.device("meta")) for t in after.values() if not t.is_meta})


def _initializers(
    module: nn.Module, prefix: str, of_library: Callable[[nn.Module], None] | None, owners: set[str]
) -> Iterator[tuple[str, Callable[[], None]]]:
    """The functions that initialize the modules named in `owners` and those around them, the inner ones first."""
    # A Transformers model has one function for all its modules.
    of_library = getattr(module, "_init_weights", of_library)
    for name, child in module.named_children():
        inner = f"{prefix}.{name}".lstrip(".")
        if any(f"{owner}.".startswith(f"{inner}.") for owner in owners):
            yield from _initializers(child, inner, of_library, owners)
    # torch's attention modules have only the second name.
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(own):
        yield prefix, own
    if of_library:
        yield prefix, lambda: of_library(module)


def _unset(tensor: torch.Tensor) -> float:
    """A value that shows that no code has written the element."""
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max - 1


def _require_values(name: str, value: torch.Tensor, model: nn.Module) -> None:
    is_unset = value.isnan().any() if math.isnan(_unset(value)) else value.numel() and (value == _unset(value)).all()
    if is_unset:
        kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
        why = "It was built on the meta device, and no reset_parameters() fills it."
        fix = f"Give {kind} a reset_parameters() that does, or make this tensor with device='cpu'."
        raise refusal(f"{name} has no values", why, fix)


@torch.no_grad()
def _copy_own_part(target: Any, value: torch.Tensor) -> None:
    if is_dtensor(target):  # Each rank has computed the whole value, so nothing is sent.
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.detach(), target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _like(tensor: Any, device: torch.device) -> Any:
    new = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
        vars(new).update(vars(tensor))
        share_hooks(tensor, new)
    return new


def _replace(model: nn.Module, new: dict[int, torch.Tensor]) -> None:
    for module in model.modules() if new else ():
        own: Iterable[tuple[str, torch.Tensor]] = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for name, tensor in own:
            if id(tensor) in new:
                setattr(module, name, new[id(tensor)])
