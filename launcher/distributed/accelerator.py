"""All that the launcher knows about GPUs. No other module of a real run calls `torch.cuda`."""

import importlib
import os
import socket
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from launcher.errors import Refusal, refusal

WITHOUT_A_GPU = "Check CUDA_VISIBLE_DEVICES, or use device=cpu with a number of slots, or device=simulated."
SHARED_GPU = "LAUNCHER_SHARED_GPU"  # With `slots_per_gpu`, this variable has the index of a worker's GPU.
_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def device_of(kind: str, index: int | None = None) -> torch.device:
    """The torch device for a value of the `device` key other than `auto`. Simulated GPUs are CUDA devices."""
    return torch.device("cpu" if kind == "cpu" else "cuda" if index is None else f"cuda:{index}")


def is_simulated() -> bool:
    """Whether the CUDA devices of this process are simulated."""
    return getattr(torch.cuda, "is_simulated", False)


def is_built() -> bool:
    """Whether this build of torch can use GPUs at all."""
    return torch.backends.cuda.is_built()


def count_gpus() -> int:
    """The GPUs that this process can see. Raises `Refusal` if there are some, but their driver cannot be used."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count()
    for warning in caught:
        if "driver" in str(warning.message).lower():
            raise _driver_refusal(warning.message)
        warnings.warn(warning.message, stacklevel=2)
    return gpus


def choose_device(kind: str) -> str:
    """The value of `device` on this machine: "cpu", "cuda" or "simulated"."""
    if kind not in ("auto", "cpu", "cuda", "simulated"):
        raise refusal(f"device={kind}", "device is one of auto, cpu, cuda, simulated.", "Use one of them.")
    if kind == "simulated":
        importlib.import_module("launcher.simulated").install()
    if kind != "cpu" and is_simulated():
        return "simulated"
    if kind != "cpu" and count_gpus():
        return "cuda"
    if kind == "cuda":
        raise refusal("device=cuda", "No GPU is visible.", WITHOUT_A_GPU)
    return "cpu"


def gpus_for(slots: int) -> int:
    """How many GPUs a job with that many slots can have on this node."""
    return importlib.import_module("launcher.simulated").gpus_for(slots) if is_simulated() else count_gpus()


def sharing_variables(rank: int, local_rank: int, slots_per_gpu: int) -> dict[str, str]:
    """The environment of a worker that shares its GPU. NCCL allows that only for ranks on different hosts."""
    if slots_per_gpu == 1:
        return {}
    return {
        SHARED_GPU: str(local_rank // slots_per_gpu),
        "NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}",
        "NCCL_IB_DISABLE": os.environ.get("NCCL_IB_DISABLE", "1"),
    }


def sees_fewer_gpus_than_ranks() -> bool:
    """True where a scheduler shows each rank only its own GPU, and also where the node has too few."""
    return count_gpus() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def take_device(kind: str) -> torch.device:
    """This rank's device, which becomes the current one. Call it before any code of the user's."""
    if kind == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get(SHARED_GPU) or os.environ.get("LOCAL_RANK") or 0)
    device = device_of(kind, index % max(1, count_gpus()))
    set_device(device)
    return device


def start_driver() -> None:
    """Loads the GPU driver, or raises `Refusal` with the reason. Counting the GPUs does not load it."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise _driver_refusal(error) from None


def _driver_refusal(error: object) -> Refusal:
    said = str(error).removeprefix("CUDA initialization: ").partition(". ")[0].partition("\n")[0].rstrip(".")
    why = f"torch {torch.__version__} cannot use the GPU: {said}."
    fix = "Update the driver, install torch for the CUDA version that nvidia-smi shows, or use device=cpu."
    return refusal("the GPU driver", why, fix)


def set_device(device: torch.device) -> None:
    """Makes it the GPU that `.cuda()` and `device="cuda"` mean in this thread."""
    if is_gpu(device):
        start_driver()
        torch.cuda.set_device(device)


def gpu_identity(device: torch.device) -> str:
    """A name that no other GPU has, whatever index each process sees it at."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"


def gpu_memory(device: torch.device) -> int:
    """In bytes."""
    return torch.cuda.get_device_properties(device).total_memory


def memory_fraction(device: torch.device) -> float:
    """The share of the GPU's memory that `set_per_process_memory_fraction` leaves to this process."""
    return torch.cuda.get_per_process_memory_fraction(device)


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if is_gpu(device) else "gloo"


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def gpu_formats(device: torch.device) -> dict[str, bool]:
    """Whether the GPU has instructions for "fp16", "bf16", "tf32" and "fp8"."""
    start_driver()
    if torch.version.hip:
        has_fp8 = torch.cuda.get_device_properties(device).gcnArchName.startswith(("gfx94", "gfx95", "gfx12"))
        return {"fp16": True, "bf16": True, "tf32": False, "fp8": has_fp8}
    capability = torch.cuda.get_device_capability(device)
    since = {"fp16": (5, 3), "bf16": (8, 0), "tf32": (8, 0), "fp8": (8, 9)}
    return {name: capability >= first for name, first in since.items()}


def seed(device: torch.device, value: int) -> None:
    """Seeds the generator of this GPU, or of the current one. The CPU's generator is left alone."""
    if is_gpu(device) and device.index is not None and torch.cuda.is_initialized():
        torch.cuda.default_generators[device.index].manual_seed(value)  # This is several times quicker.
    elif is_gpu(device):
        torch.cuda.manual_seed(value)


def generator_offset(device: torch.device) -> int:
    """How far the GPU's generator has advanced since it was seeded."""
    return torch.cuda.default_generators[device.index].get_offset()


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, torch's generators for the CPU and for this device are as they were."""
    return torch.random.fork_rng([device] if is_gpu(device) else [])


def record_event(device: torch.device) -> torch.Event:
    """An event that is done when the GPU has finished all that is queued on the current stream."""
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def on_new_stream(device: torch.device) -> AbstractContextManager[object]:
    """Inside, this thread's work does not wait for what is queued on the GPU, such as a collective that cannot end."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if is_gpu(device) else nullcontext()


def synchronize(device: torch.device) -> None:
    """Waits until the GPU has finished the work of all its streams."""
    if is_gpu(device):
        torch.cuda.synchronize(device)


def pin(address: int, size: int) -> Callable[[], object] | None:
    """Pins host memory. Returns the function that undoes it, or None if the driver refuses.

    torch's own pinned tensors are rounded up to a power of two, which could double a checkpoint's memory.
    """
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(address, size, _PORTABLE)) == 0:
        return partial(runtime.cudaHostUnregister, address)
    with suppress(RuntimeError):  # CUDA would report the error once more, at the next launch.
        torch.ones(1, device="cuda")
    return None


def empty_cache(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.empty_cache()


def set_tf32(allowed: bool) -> None:
    """Allows or forbids TF32 in fp32 matrix products and convolutions."""
    cudnn: Any = torch.backends.cudnn
    # torch has an older and a newer set of flags, and raises when it reads flags that disagree. So set both.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"


def turn_default_tf32_off() -> None:
    """torch starts with TF32 on for cuDNN. Call this before the user's code, which may then turn it on again."""
    torch.backends.cudnn.allow_tf32 = False


def keep_chosen_tf32() -> None:
    """Call this after `turn_default_tf32_off` and the user's code."""
    cudnn: Any = torch.backends.cudnn
    chosen = {cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision}
    if "tf32" in chosen and "ieee" not in chosen:
        # The newer flags were used. The older one goes back to torch's default, so that they agree.
        cudnn.allow_tf32 = True


def ops_in_tf32(device: torch.device, setting: bool | str | None = None) -> list[str]:
    """The fp32 ops that use TF32 on this device: by torch's flags, or by the `tf32` key's value if that is given."""
    if not (is_gpu(device) and gpu_formats(device)["tf32"]):
        return []
    backends: Any = torch.backends
    ops = {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
    return [name for name, op in ops.items() if setting is True or (setting is None and op.fp32_precision == "tf32")]


def use_deterministic_kernels(device: torch.device) -> None:
    """CUBLAS_WORKSPACE_CONFIG stays unset: torch no longer needs it, and would parse it for every matrix product."""
    if is_gpu(device):
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
        # Filling costs a kernel for each new tensor, and changes only what a program must not read.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
