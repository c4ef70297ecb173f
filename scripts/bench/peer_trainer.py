"""Transformers' Trainer, with its logging, checkpoints and progress bar off."""

from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from scripts.bench.jobs import peer_job

job = peer_job()


class JobTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        self.last_loss = job.loss(model, inputs["batch"])
        return self.last_loss

    def _get_train_sampler(self, *_: Any) -> Any:
        data: Any = self.train_dataset
        return RandomSampler(data) if job.shuffle else SequentialSampler(data)


class StepEnd(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        job.end_step(trainer.last_loss)


arguments = TrainingArguments(
    "trainer",
    use_cpu=job.device == "cpu",
    ddp_backend="gloo" if job.device == "cpu" and job.slots > 1 else None,
    ddp_find_unused_parameters=False,
    fp16=job.dtype == "fp16",
    bf16=job.dtype == "bf16",
    per_device_train_batch_size=job.batch_size,
    max_steps=job.batches,
    max_grad_norm=job.clip_norm or 0.0,
    lr_scheduler_type="constant",
    dataloader_pin_memory=job.device == "cuda",
    dataloader_num_workers=job.workers,
    remove_unused_columns=False,
    logging_strategy="no",
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = JobTrainer(
    job.model.to(arguments.device),
    arguments,
    data_collator=lambda examples: {"batch": default_collate(examples)},
    train_dataset=job.recipe.dataset("train"),
    optimizers=(job.optimizer(), None),
    callbacks=[StepEnd()],
)
trainer.train()
