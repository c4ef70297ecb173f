"""Accelerate, started by torchrun, which its own launcher calls too."""

import itertools

from accelerate import Accelerator

from scripts.bench.jobs import PeerJob

job = PeerJob()
flags = job.flags
accelerator = Accelerator(cpu=flags.device == "cpu", mixed_precision="no" if flags.dtype == "fp32" else flags.dtype)
job.model.to(accelerator.device)
model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader(sampler=False))
for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), flags.batches):
    accelerator.backward(job.loss(model, batch))
    if job.clip_norm:
        accelerator.clip_grad_norm_(model.parameters(), job.clip_norm)
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
