"""In a hook, a sharded weight or gradient acts as the whole tensor. One rank may read it alone.

An op on such a DTensor runs on a gathered copy. If that changes the copy, each rank takes its own part back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.errors import TrainingError
from launcher.model.patching import patched
from launcher.model.places import fingerprint
from launcher.parallel.fsdp.requests import Requests
from launcher.torch_private import storage_users, tree_leaves, tree_map, without_torch_function

# The methods that need no values, and the properties that do.
_WITHOUT_VALUES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "__len__", "__hash__", "__dir__"}
    | {"requires_grad_", "is_floating_point", "is_complex", "is_contiguous", "storage_offset", "untyped_storage"}
    | {"data_ptr", "get_device", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "detach_"}
)
_WITH_VALUES = frozenset({"T", "mT", "H", "mH", "real", "imag"})


@dataclass
class _Copy:
    whole: torch.Tensor
    fingerprint: torch.Tensor
    users: int  # of its memory, when nothing else has a view of it


class WholeTensors:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._numbers: dict[int, int] = {}  # the place of each tensor in `requests.exposed`, by its `id`
        self._originals = WeakIdKeyDictionary()  # of what `.data` and `detach()` have returned
        self._copies: dict[int, _Copy] = {}

    @contextmanager
    def exposing(self, tensors: Sequence[Any]) -> Iterator[None]:
        """All ranks must give the same tensors, and must call `requests.serve` last inside."""
        requests = self._requests
        requests.exposed = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
        self._numbers = {id(tensor): number for number, tensor in enumerate(requests.exposed)}
        requests.before_using_shards = self._write_back
        try:
            with patched(DTensor, "__torch_function__", classmethod(lambda _, *call: self._call(*call))):
                yield
        finally:
            requests.exposed, requests.before_using_shards, self._numbers, self._copies = [], lambda: None, {}, {}

    def _number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(self._originals.get(value, value))) if isinstance(value, DTensor) else None

    def _call(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None
        with without_torch_function():
            if name == "detach" or (name, attribute) == ("__get__", "data"):
                alias = function(*args, **kwargs)
                if args and self._number_of(args[0]) is not None:
                    self._originals[alias] = self._originals.get(args[0], args[0])
                return alias
            if attribute == "data" and self._number_of(args[0]) is not None:
                return self._run(_set_data, args, kwargs)
            if name in _WITHOUT_VALUES or (attribute and attribute not in _WITH_VALUES):
                return function(*args, **kwargs)
            return self._run(function, args, kwargs)

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, DTensor)]
        numbers = [number for value in given if (number := self._number_of(value)) is not None]
        if not numbers:
            return function(*args, **kwargs)
        if len(numbers) < len(given):  # The hook has DTensors of its own, and works with those.
            self._write_back()
            return function(*args, **kwargs)
        self._write_back(only_unused=True)
        result = self._on_copies(function, (args, kwargs), list(zip(given, numbers, strict=True)))
        self._write_back(only_unused=True)
        return result

    def _on_copies(self, function: Callable[..., Any], arguments: Any, given: list[tuple[DTensor, int]]) -> Any:
        views = {id(value): self._whole(number).detach() for value, number in given}
        args, kwargs = tree_map(lambda value: views.get(id(value), value), arguments)
        result = function(*args, **kwargs)
        return next((value for value, _ in given if views[id(value)] is result), result)  # as after `p.mul_(2)`

    def _whole(self, number: int) -> torch.Tensor:
        if number not in self._copies:
            whole = self._requests.whole_tensor(number)
            self._copies[number] = _Copy(whole, fingerprint(whole), storage_users(whole))
        return self._copies[number].whole

    @torch.no_grad()
    def _write_back(self, only_unused: bool = False) -> None:
        """A copy stays for as long as the hook has a view of it."""
        for number, copy in list(self._copies.items()):
            if storage_users(copy.whole) <= copy.users:
                del self._copies[number]
            elif only_unused:
                continue
            before, copy.fingerprint = copy.fingerprint, fingerprint(copy.whole)
            if not torch.equal(before, copy.fingerprint):
                self._requests.wait_for_readers()
                with without_torch_function():
                    tensor = self._requests.exposed[number]
                    own = distribute_tensor(copy.whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
                    tensor.to_local().copy_(own.to_local())


def _set_data(whole: torch.Tensor, value: torch.Tensor) -> None:
    if (value.shape, value.dtype) != (whole.shape, whole.dtype):
        raise TrainingError(
            f"A sharded parameter of shape {tuple(whole.shape)} cannot become a {value.dtype} tensor of shape "
            f"{tuple(value.shape)}.\n  Give it its final shape and dtype before training starts."
        )
    whole.copy_(value.detach().clone())
