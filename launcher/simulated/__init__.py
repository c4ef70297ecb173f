"""Simulated GPUs: tensors on a `cuda` device whose arithmetic runs on the CPU. See docs/simulated-gpus.md.

Only a process that uses them imports this package, and importing it does not import torch.
"""

import importlib
import sys
from typing import Any

from launcher.errors import refusal
from launcher.simulated.build import load_library

MEMORY_VARIABLE = "LAUNCHER_SIMULATED_MEMORY_GB"


class _BeforeTorchCuda:
    """An import hook. `torch.cuda` looks for the CUDA functions of `torch._C` as it is imported, so they go in first."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch.cuda":
            importlib.import_module("launcher.simulated.bindings").add_cuda_functions()


def is_installed() -> bool:
    return "launcher.simulated.nccl" in sys.modules


def install() -> None:
    """Imports torch with simulated GPUs. They stay for the life of the process."""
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
