"""Deciding the `auto` settings of a config for this machine."""

import os
from dataclasses import replace

from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.distributed import accelerator
from launcher.errors import Refusal
from launcher.precision.levels import choose_dtype


def place(config: Config, is_one_of_the_workers: bool = False) -> Config:
    """The config with its device, slots and dtype decided."""
    # A script places its workers as it likes. A worker of srun or torchrun may see no GPU but its own.
    places_itself = config.script and config.slots != "auto" and config.device == "auto"
    keeps_slots = places_itself or is_one_of_the_workers
    device, slots = accelerator.choose_device(config.device, 1 if keeps_slots else config.slots or 1)
    if device == "simulated":
        # The workers inherit it.
        os.environ["LAUNCHER_SIMULATED_MEMORY_GB"] = str(config.simulated_memory_gb)
    amp = choose_dtype(config.amp, accelerator.device_of(device))
    placed = replace(config, device=device, slots=config.slots if keeps_slots else slots, amp=amp)
    if config.slots == "auto" and (problems := check_rules(placed)):
        raise Refusal(*problems)
    return placed
