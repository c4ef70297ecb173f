"""torchrun + DistributedDataParallel + GradScaler, written with care. One slot goes without DDP."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from scripts.bench.jobs import DTYPES, PeerJob

job = PeerJob()
flags = job.flags
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if flags.device == "cuda" else torch.device("cpu")
if flags.device == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if flags.device == "cuda" else "gloo")
model = job.model.to(device)
optimizer = job.optimizer()
if flags.slots > 1:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
scaler = torch.amp.GradScaler(flags.device, enabled=flags.dtype == "fp16")


def epochs() -> Iterator[Any]:
    loader: Any = job.loader(sampler=True)
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


for batch in itertools.islice(epochs(), flags.batches):
    with torch.autocast(flags.device, DTYPES[flags.dtype], enabled=flags.dtype != "fp32"):
        loss = job.loss(model, [tensor.to(device, non_blocking=True) for tensor in batch])
    scaler.scale(loss).backward()
    if job.clip_norm:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip_norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
del model  # DDP holds the process group, whose threads can abort the process if they outlive the interpreter.
dist.barrier()
dist.destroy_process_group()
