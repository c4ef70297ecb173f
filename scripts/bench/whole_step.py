"""What a loss over the whole step costs."""

import argparse
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from launcher.recipes.contrastive import Contrastive
from scripts.bench.costs import quiet_train
from scripts.bench.measure import print_table, spread

_EXAMPLES, _STEPS = 256, 6


def _resident_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


class _Measured(Contrastive):
    """Writes the time of a step, and how far the peak memory rose above the memory before the first step."""

    def dataset(self, split: str) -> Any:
        return super().dataset(split) if split == "train" else None

    def on_start(self, model: Any) -> None:
        self.before, self.times = _resident_mib("VmRSS"), list[float]()

    def after_step(self, model: Any, result: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == _STEPS and self.progress.rank == 0:
            seconds = (self.times[-1] - self.times[0]) / (_STEPS - 1)
            Path(self.progress.run_dir, "measured").write_text(f"{_resident_mib('VmHWM') - self.before} {seconds}")


def batch_loss(flags: argparse.Namespace) -> None:
    """The memory and the time of a contrastive step over 256 examples, whole and in micro-batches."""

    def measured(slots: int, micro: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            sizes = f"global_batch_size={_EXAMPLES}", f"micro_batch_size={micro}", f"max_length.steps={_STEPS}"
            run_dir = Path(folder, "run")
            quiet_train(_Measured(width=128), *sizes, slots=slots, device="cpu", run_dir=run_dir)
            return [*map(float, (run_dir / "measured").read_text().split())]

    rows = []
    for slots, micro in (1, _EXAMPLES), (1, 8), (3, 8):
        memory, seconds = zip(*(measured(slots, micro) for _ in range(flags.repeats)), strict=True)
        rows.append((slots, micro, spread(memory, 0), spread(seconds, 2)))
    print_table(["Slots", "Micro-batch", "MiB that a slot's steps add", "s per step"], rows)
