"""The host's time per step on GPUs. The tensors are tiny, so that the GPU's own work does not count.

As a script, it is the plain loop: DDP, GradScaler and fused AdamW.
"""

import argparse
import itertools
import os
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import launcher
from scripts.bench.jobs import Probed
from scripts.bench.measure import measure, print_table, spread, under_torchrun

_BATCH_SIZE = 16


class Layers(launcher.Recipe):
    def __init__(self, tensors: int = 4) -> None:
        self.tensors = tensors

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(self.tensors // 2)))

    def dataset(self, split: str) -> Any:
        return TensorDataset(torch.randn(65_536, 8)) if split == "train" else None

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch[0]).float().square().mean()


class ProbedLayers(Probed, Layers):
    pass


def host(flags: argparse.Namespace) -> None:
    """the host's ms per step in fp16 on GPUs, simulated unless --device cuda, beside DDP + GradScaler + fused AdamW"""
    device = "cuda" if flags.device == "cuda" else "simulated"

    def row(slots: int, tensors: int) -> list[object]:
        steps = flags.batches * (10 if tensors < 100 else 1)
        ours = [sys.executable, "-m", "launcher", f"recipe={__name__}:ProbedLayers", f"recipe.tensors={tensors}"]
        ours += [f"slots={slots}", f"device={device}", "amp=fp16", "amp.init_scale=1", "optimizer=adamw"]
        ours += [f"global_batch_size={_BATCH_SIZE}", f"max_length.steps={steps}"]
        plain = under_torchrun([__file__, str(tensors), str(steps)], slots, device)
        rounds = [[1000 * (measure(words, 1).step or 0) for words in (plain, ours)] for _ in range(flags.repeats)]
        times = (spread(column, 2) for column in zip(*rounds, strict=True))
        return [slots, tensors, *times, spread((ours / plain for plain, ours in rounds), 2)]

    cases = itertools.product(flags.slots or [1, 2], (4, 300))
    print_table(["slots", "tensors", "plain loop", "launcher", "ratio"], itertools.starmap(row, cases))


def plain_loop(tensors: int, steps: int) -> None:
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    recipe, slots = ProbedLayers(tensors), torch.distributed.get_world_size()
    model = recipe.build_model().to("cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=1)
    if slots > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    data = recipe.dataset("train")
    loader = DataLoader(data, _BATCH_SIZE // slots, sampler=DistributedSampler(data), pin_memory=True)
    for batch in itertools.islice(loader, steps):
        with torch.autocast("cuda", torch.float16):
            loss = recipe.loss(model, [batch[0].to("cuda", non_blocking=True)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    plain_loop(*map(int, sys.argv[1:]))
