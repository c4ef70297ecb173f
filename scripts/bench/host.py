"""The host's time per step on GPUs. The tensors are tiny, so that the GPU's own work does not count.

As a script, it is the plain loop: DDP, GradScaler and fused AdamW.
"""

import argparse
import itertools
import json
import os
import select
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import launcher
from scripts.bench.measure import print_table, running, spread, under_torchrun

_BATCH_SIZE = 16
_SCALE = 128  # No step overflows, and each one has to unscale its gradients.
_PROGRAMS = ("plain", "launcher")
_TURNS = 20
_PATIENCE_SECONDS = 300


class Layers(launcher.Recipe):
    def __init__(self, tensors: int = 4) -> None:
        self.tensors = tensors

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(self.tensors // 2)))

    def dataset(self, split: str) -> Any:
        return TensorDataset(torch.randn(65_536, 8)) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch[0]).float().square().mean()


class InTurns(Layers):
    """Runs `turn` steps, and then lets the other program run. So both meet the same noise of the machine.

    `folder` has a named pipe for each program, and gets the seconds per step of each turn.
    """

    def __init__(self, tensors: int, turn: int, folder: str, name: str = "launcher") -> None:
        super().__init__(tensors)
        self.turn, self.folder, self.name = turn, Path(folder), name
        self.calls, self.started, self.seconds = 0, 0.0, list[float]()

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        if self.calls % self.turn == 0 and os.environ["RANK"] == "0":
            self._change_turns()
        if self.calls % self.turn == 1:  # The first step of a turn has cold caches.
            self.started = time.perf_counter()
        self.calls += 1
        return super().loss(model, batch)

    def _change_turns(self) -> None:
        if self.calls:
            self.seconds.append((time.perf_counter() - self.started) / (self.turn - 1))
            (self.folder / f"{self.name}.json").write_text(json.dumps(self.seconds))
            (self.folder / next(other for other in _PROGRAMS if other != self.name)).write_bytes(b".")
        if len(self.seconds) < _TURNS:
            with (self.folder / self.name).open("r+b", buffering=0) as pipe:
                if not select.select([pipe], [], [], _PATIENCE_SECONDS)[0]:
                    raise TimeoutError("The other program did not end its turn.")
                pipe.read(1)


def host(flags: argparse.Namespace) -> None:
    """the host's ms per step in fp16 on GPUs, simulated unless --device cuda, beside DDP + GradScaler + fused AdamW"""
    device = "cuda" if flags.device == "cuda" else "simulated"

    def row(slots: int, tensors: int) -> list[object]:
        turn = max(2, flags.batches // _TURNS) * (10 if tensors < 100 else 1)
        rounds = [_milliseconds(slots, tensors, turn, device) for _ in range(flags.repeats)]
        times = (spread(column, 2) for column in zip(*rounds, strict=True))
        return [slots, tensors, *times, spread((ours / plain for plain, ours in rounds), 2)]

    cases = itertools.product(flags.slots or [1, 2], (4, 300))
    print_table(["slots", "tensors", "plain loop", "launcher", "ratio"], itertools.starmap(row, cases))


def _milliseconds(slots: int, tensors: int, turn: int, device: str) -> list[float]:
    """The mean step of each program, without the turns in which the other one starts or ends."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ours = [sys.executable, "-m", "launcher", f"recipe={__name__}:InTurns", f"recipe.tensors={tensors}"]
        ours += [f"recipe.turn={turn}", f"recipe.folder={folder}", f"slots={slots}", f"device={device}", "amp=fp16"]
        ours += [f"amp.init_scale={_SCALE}", "optimizer=adamw", f"global_batch_size={_BATCH_SIZE}"]
        ours += [f"max_length.steps={_TURNS * turn + 1}"]
        plain = under_torchrun([__file__, str(tensors), str(turn), folder], slots, device)
        for name in _PROGRAMS:
            os.mkfifo(Path(folder, name))
            stack.enter_context(Path(folder, name).open("r+b", buffering=0))  # so that a write never waits
        Path(folder, _PROGRAMS[0]).write_bytes(b".")
        with running(plain, folder, 1) as first, running(ours, folder, 1) as second:
            first.wait()
            second.wait()
        turns = (json.loads(Path(folder, f"{name}.json").read_text()) for name in _PROGRAMS)
        return [1000 * statistics.mean(seconds[1:-1]) for seconds in turns]


def plain_loop(tensors: int, turn: int, folder: str) -> None:
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    recipe, slots = InTurns(tensors, turn, folder, "plain"), torch.distributed.get_world_size()
    model = recipe.build_model().to("cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=_SCALE)
    if slots > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    data = recipe.dataset("train")
    loader = DataLoader(data, _BATCH_SIZE // slots, sampler=DistributedSampler(data), pin_memory=True)
    for batch in itertools.islice(loader, _TURNS * turn + 1):
        with torch.autocast("cuda", torch.float16):
            loss = recipe.loss(model, [batch[0].to("cuda", non_blocking=True)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    plain_loop(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
