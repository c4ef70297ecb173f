"""Simulated GPUs: tensors on a `cuda` device whose arithmetic runs on the CPU. See docs/guides/simulated-gpus.md.

Only a process that uses them imports this package, and importing it does not import torch.
"""

import importlib
import os
import sys
from typing import Any

from launcher.errors import refusal
from launcher.simulated.build import load_library

_MAX_GPUS = 127  # torch stores a device index in one signed byte


class _BeforeTorchCuda:
    """An import hook that adds the CUDA functions to `torch._C` just before `torch.cuda` looks for them."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch.cuda":
            importlib.import_module("launcher.simulated.bindings").add_cuda_functions()


def is_installed() -> bool:
    return "launcher.simulated.nccl" in sys.modules


def install() -> None:
    """Imports torch with simulated GPUs. They stay for the life of the process."""
    # Transformers would download compiled CUDA kernels, which cannot run here.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    if is_installed():
        return
    if "torch" in sys.modules:
        why = "Simulated GPUs must be set up before torch is imported, and this process has imported it already."
        raise refusal("device=simulated", why, "Start it with: python -m launcher script=FILE device=simulated")
    load_library()
    hook: Any = _BeforeTorchCuda()
    sys.meta_path.insert(0, hook)
    try:
        importlib.import_module("torch")
    finally:
        sys.meta_path.remove(hook)
    from launcher.simulated import bindings, cuda_only_ops, nccl

    bindings.complete_torch()
    cuda_only_ops.register()
    nccl.register()


def gpus_for(slots: int) -> int:
    """Each slot gets a GPU, unless CUDA_VISIBLE_DEVICES names the ones that there are."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible and not visible.startswith("-"):
        return load_library().count_devices()
    if slots > _MAX_GPUS:
        raise refusal(f"slots={slots}", f"A node has at most {_MAX_GPUS} simulated GPUs.", "Use fewer slots.")
    return slots
