"""Accelerate. For several slots torchrun starts it, which its own launcher calls too."""

import itertools

from accelerate import Accelerator

from scripts.bench.jobs import peer_job

job = peer_job()
accelerator = Accelerator(cpu=job.device == "cpu", mixed_precision="no" if job.dtype == "fp32" else job.dtype)
job.model.to(accelerator.device)
model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader(sampler=False))
for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), job.batches):
    loss = job.loss(model, batch)
    accelerator.backward(loss)
    if job.clip_norm:
        accelerator.clip_grad_norm_(model.parameters(), job.clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    job.end_step(loss)
accelerator.end_training()
