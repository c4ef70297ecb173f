"""Lightning's Trainer, which starts its own workers, with its logger, checkpoints and progress bar off."""

from typing import Any

import lightning
import torch

from scripts.bench.jobs import PeerJob

job = PeerJob()
flags = job.flags


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = job.model

    def training_step(self, batch: Any) -> torch.Tensor:
        return job.loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return job.optimizer()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # The Trainer's own clipping refuses a fused optimizer under a loss scale.
        if job.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), job.clip_norm)


precision: Any = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[flags.dtype]
lightning.Trainer(
    accelerator=flags.device,
    devices=flags.slots,
    strategy="ddp" if flags.slots > 1 else "auto",
    precision=precision,
    max_steps=flags.batches,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Module(), job.loader(sampler=False))
