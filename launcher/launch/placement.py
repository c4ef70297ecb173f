"""Deciding the `auto` settings of a config for this machine."""

import math
import os
from dataclasses import replace

from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.distributed import accelerator
from launcher.distributed.slots import too_few_workers
from launcher.errors import Refusal, refusal
from launcher.launch.simulation import SHARE_GPUS
from launcher.precision.levels import choose_dtype
from launcher.reporting.terminal import Hardware


def place(config: Config, is_one_of_the_workers: bool = False) -> Config:
    """The config with its device, slots and dtype decided. `slots` does not depend on the number of GPUs."""
    device = accelerator.choose_device(config.device)
    if device == "simulated":
        # The workers inherit it.
        os.environ["LAUNCHER_SIMULATED_MEMORY_GB"] = str(config.simulated_memory_gb)
    placed = replace(config, device=device, amp=choose_dtype(config.amp, accelerator.device_of(device)))
    if is_one_of_the_workers:  # A worker of srun or torchrun may see no GPU but its own.
        return placed
    if config.slots == "auto":
        if device == "cpu":
            why = "auto counts GPUs, and this job runs on the CPU." if config.device == "cpu" else "No GPU is visible."
            raise refusal("slots=auto", why, accelerator.WITHOUT_A_GPU)
        placed = replace(placed, slots=accelerator.count_gpus() * config.slots_per_gpu)
        if problems := check_rules(placed):
            raise Refusal(*problems)
    slots, workers = int(placed.slots or 1), count_workers(placed)
    if workers < slots:
        enough = math.ceil(slots / accelerator.gpus_for(slots))
        if os.environ.get(SHARE_GPUS):
            return replace(placed, slots_per_gpu=enough)
        for key, is_given, other in (
            (f"script={config.script}", config.script, "For a script that uses no GPU, add device=cpu."),
            ("sync_batchnorm=true", config.sync_batchnorm, ""),
            ("loader.streams=per_slot", config.loader.streams == "per_slot", ""),
            ("device=cuda", config.device == "cuda", "With device=auto, fewer workers run all the slots."),
        ):
            if is_given:
                raise too_few_workers(f"{key} with slots={slots}", slots, workers, enough, other)
    return placed


def count_workers(placed: Config) -> int:
    """On this node: one for each slot, or as many as the GPUs have room for."""
    slots = int(placed.slots or 1)
    return slots if placed.device == "cpu" else min(slots, accelerator.gpus_for(slots) * placed.slots_per_gpu)


def hardware_of(placed: Config, workers: int) -> Hardware:
    if placed.device == "cpu":
        return Hardware(workers)
    is_fp32 = not (placed.script or placed.amp.enabled)
    tf32 = accelerator.ops_in_tf32(accelerator.device_of(placed.device), placed.tf32) if is_fp32 else []
    return Hardware(workers, math.ceil(workers / placed.slots_per_gpu), tuple(tf32))
