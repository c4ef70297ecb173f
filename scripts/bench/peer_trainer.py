"""Transformers' Trainer under torchrun, with its logging, checkpoints and progress bar off."""

from typing import Any

import torch
from torch.utils.data import default_collate
from transformers import Trainer, TrainingArguments

from scripts.bench.jobs import PeerJob

job = PeerJob()
flags = job.flags


class JobTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        return job.loss(model, inputs["batch"])


arguments = TrainingArguments(
    "trainer",
    use_cpu=flags.device == "cpu",
    ddp_backend="gloo" if flags.device == "cpu" and flags.slots > 1 else None,
    ddp_find_unused_parameters=False,
    fp16=flags.dtype == "fp16",
    bf16=flags.dtype == "bf16",
    per_device_train_batch_size=job.batch_size,
    max_steps=flags.batches,
    max_grad_norm=job.clip_norm or 0.0,
    lr_scheduler_type="constant",
    dataloader_pin_memory=flags.device == "cuda",
    remove_unused_columns=False,
    logging_strategy="no",
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
JobTrainer(
    job.model.to(arguments.device),
    arguments,
    data_collator=lambda examples: {"batch": default_collate(examples)},
    train_dataset=job.recipe.dataset("train"),
    optimizers=(job.optimizer(), None),
).train()
