"""All that the launcher knows about GPUs. No other module of a real run calls `torch.cuda`."""

import os
from contextlib import AbstractContextManager

import torch

from launcher.errors import refusal


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def device_of(kind: str, index: int | None = None) -> torch.device:
    """The torch device for a value of the `device` key other than `auto`. Simulated GPUs are CUDA devices."""
    return torch.device("cpu") if kind == "cpu" else torch.device("cuda", index)


def choose_device(kind: str, slots: int | str) -> tuple[str, int]:
    """The device type and the slot count that `device` and `slots` come to on this machine."""
    if kind not in ("auto", "cpu", "cuda"):
        raise refusal(f"device={kind}", "device is one of auto, cpu, cuda.", "Use one of them.")
    gpus = torch.cuda.device_count() if kind != "cpu" else 0
    if gpus == 0 and (kind == "cuda" or slots == "auto"):
        what = "device=cuda" if kind == "cuda" else "slots=auto"
        why = "No GPU is visible." if kind != "cpu" else "auto counts GPUs, and this job runs on the CPU."
        raise refusal(what, why, "Use device=cpu with a number of slots, or check CUDA_VISIBLE_DEVICES.")
    count = gpus if slots == "auto" else int(slots)
    if 0 < gpus < count:
        why = f"Each slot needs a GPU of its own, and {gpus} can be seen."
        raise refusal(f"slots={count}", why, f"Use slots={gpus}, or device=cpu.")
    return ("cuda" if gpus else "cpu"), count


def set_device(device: torch.device) -> None:
    """Makes it the GPU that `.cuda()` and `device="cuda"` mean in this thread."""
    if is_gpu(device):
        torch.cuda.set_device(device)


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def gpu_formats(device: torch.device) -> dict[str, bool]:
    """Whether the GPU has instructions for "fp16", "bf16" and "tf32"."""
    if torch.version.hip:
        return {"fp16": True, "bf16": True, "tf32": False}
    capability = torch.cuda.get_device_capability(device)
    return {"fp16": capability >= (5, 3), "bf16": capability >= (8, 0), "tf32": capability >= (8, 0)}


def seed(device: torch.device, value: int) -> None:
    """Seeds the generator of the current GPU. The CPU's generator is left alone."""
    if is_gpu(device):
        torch.cuda.manual_seed(value)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, torch's generators for the CPU and for this device are as they were."""
    return torch.random.fork_rng([device] if is_gpu(device) else [])


def record_event(device: torch.device) -> torch.Event:
    """An event that is done when the GPU has finished all that is queued on the current stream."""
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def empty_cache(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.empty_cache()


def set_tf32(allowed: bool) -> None:
    """Allows or forbids TF32 in fp32 matrix products and convolutions."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def use_deterministic_kernels(device: torch.device) -> None:
    if is_gpu(device):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
