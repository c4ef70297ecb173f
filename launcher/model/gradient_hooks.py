"""The user's hooks on a parameter's gradient, where the launcher runs other passes or uses other tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from launcher.torch_private import gradient_hooks, post_accumulate_hooks


@contextmanager
def only_with_gradients(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """For a backward pass that reaches parameters without giving them a gradient. torch would call their hooks too."""
    originals = [
        (hooks, key, hook, partial(wrapper, hook))
        for hooks_of, wrapper in ((gradient_hooks, _if_given), (post_accumulate_hooks, _if_accumulated))
        for hooks in filter(None, map(hooks_of, parameters))
        for key, hook in hooks.items()
    ]
    for hooks, key, _, wrapped in originals:
        hooks[key] = wrapped
    try:
        yield
    finally:
        for hooks, key, hook, _ in originals:
            if key in hooks:  # A hook may remove itself.
                hooks[key] = hook


def _if_given(hook: Callable[..., Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _if_accumulated(hook: Callable[..., Any], parameter: torch.Tensor) -> Any:
    return None if parameter.grad is None else hook(parameter)


def call_hooks(original: torch.Tensor, shard: torch.Tensor, whole: torch.Tensor) -> None:
    """A pass has given `whole` a gradient. The user's hooks are on the `original` parameter, or on its `shard`.

    FSDP2 calls only the shard's post-accumulate hooks.
    """
    for hook in [*(gradient_hooks(original) or {}).values(), *(gradient_hooks(shard) or {}).values()]:
        if (changed := _if_given(hook, whole.grad)) is not None:
            whole.grad = changed
    for hook in list((post_accumulate_hooks(original) or {}).values()):
        _if_accumulated(hook, whole)


def share_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """For a parameter that replaces another."""
    requires_grad = new.requires_grad  # torch registers no hook on a frozen one.
    for hook in (gradient_hooks(old) or {}).values():
        new.requires_grad_(True).register_hook(hook)
    for hook in (post_accumulate_hooks(old) or {}).values():
        new.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    new.requires_grad_(requires_grad)
