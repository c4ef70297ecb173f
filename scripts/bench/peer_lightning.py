"""Lightning's Trainer, which starts its own workers, with its logger, checkpoints and progress bar off."""

from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from scripts.bench.jobs import peer_job

job = peer_job()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = job.model

    def training_step(self, batch: Any) -> torch.Tensor:
        return job.loss(self.model, batch)

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        job.end_step(outputs["loss"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return job.optimizer()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # The Trainer's own clipping refuses a fused optimizer under a loss scale, whose gradients it leaves scaled.
        if job.clip_norm:
            if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters(), job.clip_norm)


precision: Any = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[job.dtype]
lightning.Trainer(
    accelerator=job.device,
    devices=job.slots,
    strategy="ddp" if job.slots > 1 else "auto",
    precision=precision,
    plugins=[LightningEnvironment()],  # Otherwise it starts MPI to look for a cluster, if mpi4py is installed.
    max_steps=job.batches,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Module(), job.loader(sampler=False))
