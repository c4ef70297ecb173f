"""The model's forward and backward passes alone. Each process has one resident batch, and no exchange or optimizer."""

import os

import torch

from launcher import AMPConfig
from launcher.memory import reuse_freed_memory
from launcher.precision.levels import Precision
from scripts.bench.jobs import peer_job

job = peer_job()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if job.device == "cuda" else torch.device("cpu")
reuse_freed_memory()
precision = Precision(AMPConfig() if job.dtype == "fp32" else AMPConfig(dtype=job.dtype), device)
precision.apply(job.model.to(device))
batch = [tensor.to(device) for tensor in next(iter(job.loader(sampler=False)))]
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()  # None may run its passes while another is still starting.
for _ in range(job.batches):
    with precision.forward():
        loss = job.loss(job.model, batch)
    loss.backward()
    job.model.zero_grad()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
