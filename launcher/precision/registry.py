"""Installing kernels in torch's dispatcher. A process has one dispatcher, so one `Precision` owns it at a time."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from launcher.precision.casting import Kernel
from launcher.torch_private import unregister


class _Installed:
    """Which `Precision` has its kernels installed, and how to remove them."""

    # A string, so that compiled code is guarded by its value and is never reused under another policy.
    owner = ""
    undo = ExitStack()


installed = _Installed()


def install(
    owner: str, tag: str, key: str, casts: Iterable[tuple[Any, Kernel]], cpu: Iterable[tuple[Any, Kernel]]
) -> None:
    """Replaces whatever is installed with `casts` at the autocast `key`, and `cpu` at the CPU key.

    They stay until the next call or `uninstall`, as the backward pass needs them too.
    """
    uninstall()
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        libraries: dict[str, torch.library.Library] = {}
        for where, kernels in ((key, casts), ("CPU", cpu)):
            for op, kernel in kernels:
                if op.namespace not in libraries:
                    libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
                    undo.callback(unregister, libraries[op.namespace])
                libraries[op.namespace].impl(op, kernel, where, with_keyset=where == "CPU", allow_override=True)

        # In eval mode attention would run as one fused op, which the op lists do not cover.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

        # The compiler's disk cache cannot see our kernels, and would reuse code compiled under other op lists.
        config = torch.compiler.config
        undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += tag
        installed.owner, installed.undo = owner, undo.pop_all()


def uninstall() -> None:
    installed.owner = ""
    installed.undo.close()
