"""Changing a tensor class while a hook runs. That costs the same for any number of tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def patched(kind: type, name: str, value: Any) -> Iterator[None]:
    before = vars(kind).get(name)
    setattr(kind, name, value)
    try:
        yield
    finally:
        delattr(kind, name) if before is None else setattr(kind, name, before)


@contextmanager
def before_first_use_of_grad(kinds: Iterable[type], prepare: Callable[[], None]) -> Iterator[None]:
    """Inside, `prepare` is called when `.grad` is first read or set on a tensor of one of these classes."""

    def ready(tensor: torch.Tensor) -> torch.Tensor:
        patches.close()
        prepare()
        return tensor

    lazy = property(lambda tensor: ready(tensor).grad, lambda tensor, value: setattr(ready(tensor), "grad", value))
    with ExitStack() as patches:
        for kind in kinds:
            patches.enter_context(patched(kind, "grad", lazy))
        yield
