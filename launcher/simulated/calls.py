"""Counting what a piece of code asks of the simulated GPU, and finding the user's lines that wait for it."""

import ctypes
import inspect
import site
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from launcher.simulated import nccl
from launcher.simulated.build import load_library

_LAUNCHER = f"{Path(__file__).parents[1]}/"
_BUILT_IN_RECIPES = f"{_LAUNCHER}recipes/"
_TORCH = f"{Path(torch.__file__).parent}/"
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


@dataclass(frozen=True, order=True)
class DeviceCalls:
    """Kernel launches and copies, waits of the host for the device, and collectives on device tensors."""

    launches: int
    syncs: int
    collectives: int

    def __sub__(self, earlier: "DeviceCalls") -> "DeviceCalls":
        return DeviceCalls(
            self.launches - earlier.launches, self.syncs - earlier.syncs, self.collectives - earlier.collectives
        )


def device_calls() -> DeviceCalls:
    """The totals of this process so far."""
    library = load_library()
    return DeviceCalls(library.count_launches(), library.count_syncs(), nccl.collectives)


@contextmanager
def watching_syncs(found: Callable[[str], None]) -> Iterator[None]:
    """Calls `found("FILE:LINE")` whenever the user's code makes the host wait for the device."""

    def notify() -> None:
        if line := _users_line():
            found(line)

    callback = ctypes.CFUNCTYPE(None)(notify)
    load_library().call_on_sync(callback)
    try:
        yield
    finally:
        load_library().call_on_sync(None)


def _users_line() -> str | None:
    """The innermost line of the user's own files. If there is none, the line of the library that was called."""
    in_library, frame = None, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    while frame is not None:
        file = frame.f_code.co_filename
        line, frame = f"{file}:{frame.f_lineno}", frame.f_back
        if file.startswith(_BUILT_IN_RECIPES):
            return line
        if file.startswith(_LAUNCHER):
            # The launcher's hooks and op wrappers also run inside the user's model, so the search goes on past them.
            if any(part in file for part in ("/precision/", "/model/activation_checkpointing", "/simulated/")):
                continue
            break
        if not file.startswith((*_INSTALLED, *_PYTHON, _TORCH)):
            return line
        if file.startswith(_INSTALLED) and not file.startswith(_TORCH):
            in_library = line
    return in_library
