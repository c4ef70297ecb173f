"""`shard_model` beside DDP and a hand-written FSDP2 loop, for a model that is mostly weights and AdamW state."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from launcher import Recipe
from scripts.bench.jobs import Probed
from scripts.bench.measure import measure, print_table, spread, under_torchrun

SLOTS, BATCH_SIZE, WIDTH, BLOCKS = 4, 32, 1024, 16
TOOLS = {
    "hand-written DDP": "ddp",
    "launcher, DDP": "exchange=ddp",
    "hand-written FSDP2": "fsdp",
    "launcher, shard_model=true": "shard_model=true",
}
_STEPS_FOR_MEMORY, _STEPS_FOR_TIME = 4, 24


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return states + self.down(self.up(states).tanh())


class Stack(Recipe):
    """67 million parameters, and few activations."""

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def dataset(self, split: str) -> Any:
        return torch.randn(BATCH_SIZE * _STEPS_FOR_TIME, WIDTH) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch).square().mean()

    def export(self, model: Any, folder: Path) -> None:
        save_file(model.state_dict(), folder / "exported.safetensors")


class ProbedStack(Probed, Stack):
    """Also notes by how much each worker's memory grows at its peak. Sampling from outside could miss that."""

    def build_model(self) -> torch.nn.Module:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.before = psutil.Process().memory_info().rss
        return super().build_model()

    def write(self) -> None:
        super().write()
        host = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - self.before
        device = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        Path(os.environ["PEAKS_FOLDER"], f"{os.getpid()}.json").write_text(json.dumps([host / 2**30, device / 2**30]))


def _command(tool: str, device: str, steps: int, save_every: int | None) -> list[str]:
    if "=" not in tool:
        arguments = [tool, "cuda" if device == "simulated" else device, str(steps), str(save_every or 0)]
        return under_torchrun([str(Path(__file__).with_name("peer_fsdp.py")), *arguments], SLOTS, device)
    words = [f"recipe={__name__}:ProbedStack", f"slots={SLOTS}", f"device={device}", f"max_length.steps={steps}"]
    words += [f"global_batch_size={BATCH_SIZE}", "optimizer=adamw", "optimizer.lr=0.0001", "clip_norm=1"]
    return [sys.executable, "-m", "launcher", *words, tool, f"checkpoint.every={save_every or 'null'}"]


def _run(words: list[str]) -> tuple[float | None, float, float]:
    """The milliseconds per step, and the GiB on the host and on the GPUs: the sums of the workers' peaks."""
    with tempfile.TemporaryDirectory() as folder:
        step = measure(["env", f"PEAKS_FOLDER={folder}", *words]).step
        peaks = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    if len(peaks) != SLOTS:
        sys.exit(f"Only {len(peaks)} workers of {' '.join(words)} noted their memory.")
    return step and 1000 * step, sum(host for host, _ in peaks), sum(device for _, device in peaks)


def sharding(flags: argparse.Namespace) -> None:
    """shard_model on 4 slots: memory beside DDP, with saving and exporting, and a step beside hand-written FSDP2"""
    place = 1 if flags.device == "cpu" else 2

    def one_round(tool: str) -> tuple[Any, Any]:
        memory = _run(_command(tool, flags.device, _STEPS_FOR_MEMORY, _STEPS_FOR_MEMORY // 2))[place]
        return memory, _run(_command(tool, flags.device, _STEPS_FOR_TIME, None))[0]

    rounds = [{name: one_round(tool) for name, tool in TOOLS.items()} for _ in range(flags.repeats)]
    memory, times = ({name: [each[name][column] for each in rounds] for name in TOOLS} for column in (0, 1))
    ddp, fsdp = statistics.median(memory["hand-written DDP"]), statistics.median(times["hand-written FSDP2"])
    print_table(
        ["tool", "peak GiB", "of hand-written DDP", "ms per step", "of hand-written FSDP2"],
        (
            [
                name,
                spread(memory[name], 2),
                f"{statistics.median(memory[name]) / ddp:.0%}",
                spread(times[name], 0),
                f"{statistics.median(times[name]) / fsdp:.2f}",
            ]
            for name in TOOLS
        ),
    )
