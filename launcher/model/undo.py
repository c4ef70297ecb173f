"""Undoing what a failed step has written to tensors. Only few bytes are copied for that, since every step pays."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from launcher.model.places import Copies, is_dense
from launcher.torch_private import address_of

MAX_BYTES = 1 << 20  # in one step

_WRITES_FIRST = re.compile(r"(?!requires_grad_)[a-z]\w*_|__(i[a-z]+(?<!int)(?<!iter)(?<!index)(?<!invert)|setitem)__")
# These write to other arguments, or give access to the memory.
_WRITES_ANY = re.compile(r"^_[a-z]\w*_$|numpy|array|dlpack|ptr|storage|embedding|(batch|instance)_norm|fake_quant")


class CannotUndo(Exception):
    """Its text completes the sentence "The step cannot be saved, because"."""


class WriteLog(TorchFunctionMode):
    """While active, it copies each tensor before torch writes to it. Code that does not use torch pays nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._bytes = 0

    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "")
            sets_data = name == "__set__" and function.__self__.__name__ == "data"
            count = 1 if sets_data or keywords.get("inplace") else _written_arguments(name)
            self._copy(([*arguments, *keywords.values()][:count], keywords.get("out")))
        return function(*arguments, **keywords)

    def _copy(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            for each in value:
                self._copy(each)
        elif is_dense(value) and id(value) not in self._copies:
            self._bytes += value.nbytes
            if self._bytes <= MAX_BYTES:
                self._copies[id(value)] = value, value.data, value.detach().clone()

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether it has seen a write to that tensor's memory."""
        addresses = {address_of(data) for _, data, _ in self._copies.values()}
        return id(tensor) in self._copies or address_of(tensor) in addresses

    @property
    def is_complete(self) -> bool:
        return self._bytes <= MAX_BYTES

    def undo(self) -> None:
        for tensor, data, copy in reversed(self._copies.values()):
            tensor.data = data.copy_(copy)


@cache
def _written_arguments(name: str) -> int | None:
    """How many of its first arguments a function of that name may write to. None means all."""
    return None if _WRITES_ANY.search(name) else 1 if _WRITES_FIRST.fullmatch(name) else 0


def copier_of(tensors: Sequence[torch.Tensor]) -> Callable[[bool], None] | None:
    """A function that copies the tensors, or with True copies them back. None if they are too large for that."""
    if sum(each.nbytes for each in tensors) > MAX_BYTES:
        return None
    copies = Copies()
    for each in tensors:
        copies.add(torch.empty_like(each, requires_grad=False), each)
    return copies.run
