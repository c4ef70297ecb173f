"""The host's time per step on GPUs. The tensors are tiny, so that the GPU's own work does not count.

As a script, it is the plain loop: DDP, GradScaler and fused AdamW.
"""

import argparse
import itertools
import json
import operator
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
from scripts.bench.clock import WARM_UP_STEPS, after_launcher_steps
from scripts.bench.measure import describe_replays, print_table, running, spread, under_torchrun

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


class Turns:
    """Lets the other program run after every `turn` steps. So both meet the same noise of the machine.

    `folder` has a named pipe for each program, and gets the seconds per step of each turn. They leave out the time in
    `CUDAGraph.replay`, where a simulated GPU does the graph's work on the host.
    """

    def __init__(self, turn: int, folder: str, name: str) -> None:
        self.turn, self.folder, self.name = turn, Path(folder), name
        self.steps, self.started, self.seconds = 0, 0.0, list[float]()
        replay = torch.cuda.CUDAGraph.replay

        def untimed_replay(graph: torch.cuda.CUDAGraph) -> None:
            before = time.perf_counter()
            replay(graph)
            self.started += time.perf_counter() - before

        torch.cuda.CUDAGraph.replay = untimed_replay  # type: ignore[method-assign, assignment]

    def end_step(self, _: object = None) -> None:
        self.steps += 1
        if (steps := self.steps - WARM_UP_STEPS) < 0 or os.environ["RANK"] != "0":
            return
        if steps % self.turn == 0:
            self._change_turns(has_run=steps > 0)
        if steps % self.turn == 1:  # The first step of a turn has cold caches.
            self.started = time.perf_counter()

    def _change_turns(self, has_run: bool) -> None:
        if has_run:
            self.seconds.append((time.perf_counter() - self.started) / (self.turn - 1))
            (self.folder / f"{self.name}.json").write_text(json.dumps(self.seconds))
            (self.folder / next(other for other in _PROGRAMS if other != self.name)).write_bytes(b".")
        if len(self.seconds) < _TURNS:
            with (self.folder / self.name).open("r+b", buffering=0) as pipe:
                if not select.select([pipe], [], [], _PATIENCE_SECONDS)[0]:
                    raise TimeoutError("The other program did not end its turn.")
                pipe.read(1)


class InTurns(Layers):
    def __init__(self, tensors: int, turn: int, folder: str) -> None:
        super().__init__(tensors)
        self.turn, self.folder = turn, folder

    def on_start(self, model: Any) -> None:
        after_launcher_steps(Turns(self.turn, self.folder, "launcher").end_step)


def host(flags: argparse.Namespace) -> None:
    """the host's ms per step in fp16 on GPUs, simulated unless --device cuda, beside DDP + GradScaler + fused AdamW"""
    device = "cuda" if flags.device == "cuda" else "simulated"

    def row(slots: int, tensors: int, graphs: bool) -> list[object]:
        turn = max(2, flags.batches // _TURNS) * (10 if tensors < 100 else 1)
        rounds = [_milliseconds(slots, tensors, graphs, turn, device) for _ in range(flags.repeats)]
        plain, ours, summaries = zip(*rounds, strict=True)
        cells = [spread(plain, 2), spread(ours, 2), spread(map(operator.truediv, ours, plain), 2)]
        calls = summaries[0].get("device_calls") or {}  # A real GPU has no such counts.
        cells += [calls.get("launches", ""), calls.get("syncs", "")]
        return [slots, tensors, describe_replays(summaries[0]) if graphs else "off", *cells]

    cases = [(slots, *case) for slots in flags.slots or [1, 2] for case in ((4, False), (300, False), (300, True))]
    header = ["slots", "tensors", "cuda_graphs", "plain loop", "launcher", "ratio", "launches", "syncs"]
    print_table(header, itertools.starmap(row, cases))


def _milliseconds(slots: int, tensors: int, graphs: bool, turn: int, device: str) -> tuple[float, float, Any]:
    """The mean step of each program, without the turns in which the other one starts or ends; and our summary."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ours = [sys.executable, "-m", "launcher", f"recipe={__name__}:InTurns", f"recipe.tensors={tensors}"]
        ours += [f"recipe.turn={turn}", f"recipe.folder={folder}", f"slots={slots}", f"device={device}", "amp=fp16"]
        ours += [f"amp.init_scale={_SCALE}", "optimizer=adamw", f"global_batch_size={_BATCH_SIZE}"]
        ours += [f"max_length.steps={WARM_UP_STEPS + _TURNS * turn}", f"cuda_graphs={graphs}", "run_dir=run"]
        plain = under_torchrun([__file__, str(tensors), str(turn), folder], slots, device)
        for name in _PROGRAMS:
            os.mkfifo(Path(folder, name))
            stack.enter_context(Path(folder, name).open("r+b", buffering=0))  # so that a write never waits
        Path(folder, _PROGRAMS[0]).write_bytes(b".")
        with running(plain, folder, 1) as first, running(ours, folder, 1) as second:
            first.wait()
            second.wait()
        *turns, summary = (json.loads(Path(folder, f"{name}.json").read_text()) for name in (*_PROGRAMS, "run/summary"))
        plain_step, our_step = (1000 * statistics.mean(seconds[1:-1]) for seconds in turns)
        return plain_step, our_step, summary


def plain_loop(tensors: int, turn: int, folder: str) -> None:
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    recipe, turns, slots = Layers(tensors), Turns(turn, folder, "plain"), torch.distributed.get_world_size()
    model = recipe.build_model().to("cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=_SCALE)
    if slots > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    data = recipe.dataset("train")
    loader = DataLoader(data, _BATCH_SIZE // slots, sampler=DistributedSampler(data), pin_memory=True)
    for batch in itertools.islice(loader, WARM_UP_STEPS + _TURNS * turn):
        with torch.autocast("cuda", torch.float16):
            loss = recipe.loss(model, [batch[0].to("cuda", non_blocking=True)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        turns.end_step()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    plain_loop(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
