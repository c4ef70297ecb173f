"""CUDA's `_foreach` kernels write through read-only pointers, so copy-on-write does not notice them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch

from launcher.torch_private import call_below_backend_select, dispatcher_ops, never_compile, unregister


@contextmanager
def seeing_foreach_writes() -> Iterator[None]:
    """Inside, they count as writes for `watch_for_writes` and `copy_on_write`. torch.compile sees no difference."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for op in _ops_in_place():
            library.impl(op, partial(_write, op), "BackendSelect", with_keyset=True)
        yield
    finally:
        unregister(library)


@cache
def _ops_in_place() -> list[Any]:
    names = filter(None, map(re.compile(r"aten::(_foreach_\w+_)(?:\.(\w+))?").fullmatch, dispatcher_ops()))
    return [getattr(getattr(torch.ops.aten, name[1]), name[2] or "default") for name in names]


@never_compile
def _write(op: Any, keys: Any, targets: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    for each in targets:
        with suppress(RuntimeError):  # A sparse tensor has no memory of its own.
            each.data_ptr()
    return call_below_backend_select(op, keys, targets, *args, **kwargs)
