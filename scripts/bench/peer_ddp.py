"""torchrun + DistributedDataParallel + GradScaler, written with care. One slot goes without DDP.

Without torchrun, it is a plain loop.
"""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from scripts.bench.jobs import DTYPES, peer_job

job = peer_job()
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if job.device == "cuda" else torch.device("cpu")
if job.device == "cuda":
    torch.cuda.set_device(device)
if is_distributed := "RANK" in os.environ:
    dist.init_process_group("nccl" if job.device == "cuda" else "gloo")
model = job.model.to(device)
optimizer = job.optimizer()
if job.slots > 1:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
scaler = torch.amp.GradScaler(job.device, enabled=job.dtype == "fp16")
loss_of = torch.compile(job.loss, mode=job.compile_mode) if job.compile_mode else job.loss


def epochs() -> Iterator[Any]:
    loader: Any = job.loader(sampler=is_distributed)
    for epoch in itertools.count():
        if is_distributed:
            loader.sampler.set_epoch(epoch)
        yield from loader


for batch in itertools.islice(epochs(), job.batches):
    with torch.autocast(job.device, DTYPES[job.dtype], enabled=job.dtype != "fp32"):
        loss = loss_of(model, [tensor.to(device, non_blocking=True) for tensor in batch])
    scaler.scale(loss).backward()
    if job.clip_norm:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip_norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    job.end_step(loss)
del model  # DDP holds the process group, whose threads can abort the process if they outlive the interpreter.
if is_distributed:
    dist.barrier()
    dist.destroy_process_group()
