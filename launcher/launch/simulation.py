"""Which jobs run on simulated GPUs. Other jobs never import the simulator, and nothing here imports torch."""

import importlib
import sys

# While the pytest plugin has set this variable, a job gets the `slots_per_gpu` that gives each slot a worker.
SHARE_GPUS = "LAUNCHER_TEST_SHARES_GPUS"


def needs_simulator(device: str) -> bool:
    """In a process that has simulated GPUs itself, as under `pytest --simulate-gpus`, they are what `cuda` means."""
    simulator = sys.modules.get("launcher.simulated")
    return device == "simulated" or (device == "cuda" and simulator is not None and simulator.is_installed())


def build_simulator(device: str) -> None:
    """Compiles the simulator if this device needs it and the cache lacks it. Raises `Refusal` if that fails."""
    if needs_simulator(device):
        importlib.import_module("launcher.simulated.build").build_library()


def install_simulator(device: str) -> None:
    """For a process that will do a job's work itself, before it imports torch."""
    if device == "simulated":
        importlib.import_module("launcher.simulated").install()
