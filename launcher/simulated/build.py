"""Compiling the simulator's C++ library, once per torch version, and loading it. Nothing here imports torch."""

import ctypes
import fcntl
import hashlib
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.errors import Refusal, refusal

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-DUSE_DISTRIBUTED")
_COMPILERS = ("c++", "g++", "clang++")


def _refusal(why: str, fix: str) -> Refusal:
    return refusal("device=simulated", why, fix)


def _torch_folder() -> Path:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None, "torch is a dependency"
    return Path(spec.origin).parent


def _torch_version() -> dict[str, Any]:
    return runpy.run_path(str(_torch_folder() / "version.py"))


def unsuitable_torch() -> Refusal | None:
    """Why this torch cannot have simulated GPUs, or None if it can."""
    if sys.platform != "linux":
        return _refusal("Simulated GPUs work only on Linux.", "Use a Linux container, or device=cpu.")
    version = _torch_version()
    if any(version.get(platform_name) for platform_name in ("cuda", "hip", "xpu")):
        why = f"torch {version['__version__']} is built for real GPUs. Simulated GPUs need the CPU build."
        fix = 'Install the CPU build of torch in another environment (choose "CPU" on PyTorch\'s install page).'
        return _refusal(why, fix)
    return None


def build_library() -> Path:
    """The library in the user's cache. Of several processes that find it missing, one compiles and the others wait."""
    if unsuitable := unsuitable_torch():
        raise unsuitable
    library = _cached_path()
    if library.exists():
        return library
    compiler = _find_compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(compiler, library)
    except OSError as error:
        why = f"The simulator cannot be built in {library.parent}: {error.strerror}."
        raise _refusal(why, "Set XDG_CACHE_HOME to a folder that you can write to.") from None
    return library


@cache
def load_library() -> ctypes.CDLL:
    path = build_library()
    # The library names torch's libraries without a path, so that one build serves every environment with this torch.
    ctypes.CDLL(str(_torch_folder() / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(_torch_folder() / "lib" / "libtorch_cpu.so"))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise _refusal(f"The simulator cannot be loaded: {error}.", f"Delete {path}, and it is built again.") from None
    library.count_launches.restype = library.count_syncs.restype = ctypes.c_int64
    library.get_memory_fraction.restype = ctypes.c_double
    library.set_memory_fraction.argtypes = [ctypes.c_double, ctypes.c_int]
    library.keep_busy.argtypes = [ctypes.c_double]
    library.pin.argtypes, library.unpin.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int], [ctypes.c_void_p]
    library.new_graph.restype = ctypes.c_void_p
    for may_fail in (library.keep_busy, library.begin_capture, library.end_capture, library.replay_graph):
        may_fail.restype, may_fail.errcheck = ctypes.c_char_p, _raise_error
    return library


def _raise_error(message: Any, *_: Any) -> Any:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


def _cached_path() -> Path:
    version = _torch_version()
    # A home folder may be shared by machines of several kinds.
    inputs = [version["git_version"], _FLAGS, platform.machine(), platform.libc_ver()]
    inputs += [source.read_bytes() for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")])]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "amp-launcher"
    return folder / f"simulated-torch-{version['__version__']}-{digest}.so"


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [[name] for name in _COMPILERS]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    why = f"The simulator is built on first use with a C++ compiler, and {missing}."
    raise _refusal(why, "Install g++ 11 or later (as in `apt install g++`), or set CXX to your compiler.")


def _compile(compiler: list[str], library: Path) -> None:
    version, torch_folder, partial = _torch_version()["__version__"], _torch_folder(), library.with_suffix(".partial")
    print(f"Building the simulated GPU for torch {version}. This takes about a minute, once.", file=sys.stderr)
    command = [*compiler, *_FLAGS, f"-I{torch_folder / 'include'}", str(_SOURCES / "library.cpp"), "-o", str(partial)]
    command += [f"-idirafter{sys.prefix}/include"]  # conda's torch has its headers there.
    command += [f"-L{torch_folder / 'lib'}", "-ltorch_cpu", "-lc10"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        log = library.with_suffix(".log")
        log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
        first = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
        why = f"{compiler[0]} cannot build the simulator for torch {version}: {first}. All its output is in {log}."
        raise _refusal(why, "Use g++ 11 or later and torch 2.13, with which it is tested.")
    partial.replace(library)
