"""LightningModules as people write them."""

import collections
import json
import os
import signal
from pathlib import Path

import lightning
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, get_worker_info
from torchmetrics import CatMetric, F1Score, MaxMetric, MeanMetric, MetricCollection, PearsonCorrCoef, Precision
from torchmetrics.classification import Accuracy

from tests.evaluation.recipes import Stream


class Template(lightning.LightningModule):
    """It has the parts of lightning-hydra-template's module."""

    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net = net
        self.train_acc, self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=3) for _ in range(3))
        self.train_loss, self.val_loss, self.val_acc_best = MeanMetric(), MeanMetric(), MaxMetric()
        macro = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        self.scores = MetricCollection({"f1": F1Score(**macro), "precision": Precision(**macro)}, prefix="train/")

    def forward(self, x):
        return self.net(x)

    def on_train_start(self):
        self.val_acc_best.reset()

    def model_step(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]), logits.argmax(1), batch[1]

    def training_step(self, batch, batch_idx):
        loss, predictions, targets = self.model_step(batch)
        self.train_loss(loss, weight=len(targets))
        self.train_acc(predictions, targets)
        self.scores.update(predictions, targets)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True)
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        if os.environ.get("STOP_IN_VALIDATION") == f"{self.current_epoch},{batch_idx}":
            os.kill(os.getpid(), signal.SIGTERM)
        loss, predictions, targets = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(predictions, targets)
        self.log("val/loss", self.val_loss, on_step=False, on_epoch=True)
        self.log("val/acc", self.val_acc, on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.test_acc(*self.model_step(batch)[1:])
        self.log("test/acc", self.test_acc)

    def predict_step(self, batch):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss", "frequency": 1}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Points(lightning.LightningDataModule):
    def __init__(self, batch_size=8, shuffle=False):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage):
        if self.hparams.batch_size % self.trainer.world_size:
            raise RuntimeError("The batch size is not divisible by the number of devices.")
        self.size = self.hparams.batch_size // self.trainer.world_size
        x = torch.randn(90, 4, generator=torch.Generator().manual_seed(1) if stage == "test" else None)
        self.sets = [TensorDataset(each, each[:, :3].argmax(1)) for each in x.split([37, 23, 30])]

    def train_dataloader(self):
        return DataLoader(self.sets[0], self.size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 5)

    def test_dataloader(self):
        return DataLoader(self.sets[2], 7)


class Rotating(Sampler):
    epoch = 0

    def __len__(self):
        return 45

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((7 * index + self.epoch) % 50 for index in range(45))


def as_dict(examples):
    return dict(zip("xy", map(torch.stack, zip(*examples, strict=True)), strict=True))


class Own(pytorch_lightning.LightningModule):
    """It has its own loaders, and its weights depend on every counter."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
        self.register_buffer("best", torch.tensor(99.0))
        self.x, self.errors, self.kept = torch.randn(50, 4), [], []

    def setup(self, stage):
        self.points = TensorDataset(self.x, self.x.sum(1, keepdim=True))

    def train_dataloader(self):
        return DataLoader(self.points, 6, sampler=Rotating(), collate_fn=as_dict, drop_last=True)

    def val_dataloader(self):
        return [DataLoader(self.points, 16), DataLoader(TensorDataset(*self.points[:9]), 4)]

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)
        self.factor = 1 + self.current_epoch / 2

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"x": 2 * batch["x"]} if self.trainer.training else batch

    def training_step(self, batch, batch_idx):
        errors = self.net(batch["x"]) - batch["y"]
        self.errors.append(errors.abs())
        loss = errors.square().mean() * self.factor * (1 + batch_idx / 10) / (1 + self.global_step / 10)
        self.log("loss", loss, on_epoch=True)
        self.log("examples", float(len(errors)), on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("median", torch.cat(self.errors).median())
        self.errors.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        error = (self.net(batch[0]) - batch[1]).abs()
        self.kept.append(error.mean() * batch_idx)
        self.log("val_mae", error.mean())
        self.log("worst", error.max(), reduce_fx="max")

    def on_validation_epoch_end(self):
        self.best.copy_(torch.minimum(self.best, torch.stack(self.kept).mean()))
        self.log("best", self.best)
        self.kept.clear()

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.SGD(self.parameters(), 0.02, momentum=0.5), torch.optim.lr_scheduler
        cosine = schedulers.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, schedulers.StepLR(optimizer, 1, 0.7)]


class Small(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.x = torch.nn.Linear(4, 1), torch.randn(14, 4)

    def train_dataloader(self):
        return DataLoader(self.x, 4)

    def training_step(self, batch):
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Opened(Dataset):
    """It can be read only after `open_rows`."""

    rows, factor = None, 1.0

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.rows[index] * self.factor


def open_rows(number):
    dataset = get_worker_info().dataset
    dataset.rows = dataset.file


class Collecting(Small):
    """Its steps collect in many ways. In epoch `counts_from`, validation begins to keep a sum of its own."""

    def __init__(self, counts_from):
        super().__init__()
        self.counts_from, self.outputs, self.recent, self.total = counts_from, collections.defaultdict(list), [], 0.0
        self.train_r, self.val_r, self.mean = PearsonCorrCoef(), PearsonCorrCoef(), MeanMetric()
        self.values = MetricCollection({"a": CatMetric(), "b": CatMetric()})

    def prepare_data(self):
        self.rows = torch.randn(20, 4)

    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return DataLoader(Opened(self.rows), 6, num_workers=1, worker_init_fn=open_rows)

    def val_dataloader(self):
        return DataLoader(Opened(self.rows), 4, num_workers=1, worker_init_fn=open_rows)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.factor = 1 + self.current_epoch / 4
        self.optimizers().optimizer.param_groups[0]["lr"] = 1 / (self.steps + self.current_epoch)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch + self.global_step / 10

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.mean.reset()
            self.recent = []
        outputs = self.net(batch)[:, 0]
        self.mean.update(outputs)
        self.recent.append(outputs)
        self.outputs[self.trainer.state.stage.value].extend(outputs.tolist())
        self.train_r(outputs, batch[:, 0])
        self.log("train_r", self.train_r, on_step=False, on_epoch=True)
        return (outputs - 1).square().mean()

    def on_train_epoch_end(self):
        self.log_dict({"mean": self.mean.compute(), "recent": torch.cat(self.recent).cumsum(0).mean()})
        self.log("seventh", self.outputs.pop("train")[7])

    def validation_step(self, batch, batch_idx):
        with open("validated", "a") as file:
            file.write(str(self.current_epoch))
        outputs = self.net(batch)[:, 0]
        self.val_r.update(outputs, batch[:, 0])
        self.values.update(outputs)
        self.outputs["val"].append(outputs)
        self.log("val_r", self.val_r)
        self.log("val_loss", outputs.square().mean(), on_step=True, on_epoch=True)
        if self.current_epoch >= self.counts_from:
            self.total += outputs.sum().item()

    def on_validation_epoch_end(self):
        self.log_dict({name: each.cumsum(0).mean() for name, each in self.values.compute().items()})
        self.log_dict({"in_order": torch.cat(self.outputs.pop("val")).cumsum(0).mean(), "total": self.total})
        self.values.reset()


class Traced(Small):
    """It notes each hook with its counters and the rate, and averages its weights after each batch."""

    def __init__(self, loader, file):
        super().__init__()
        self.loader, self.file, self.trace = loader, file, []
        self.register_buffer("average", torch.zeros(1, 4))

    def train_dataloader(self):
        if self.loader == "stream":
            return DataLoader(Stream(self.x), 4, drop_last=True)
        return DataLoader(self.x, batch_sampler=[[3, 1], [0, 2, 4, 5, 6], [13]])

    def val_dataloader(self):
        return DataLoader(self.x, 8)

    def validation_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [{"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}]

    def note(self, hook, *more):
        self.trace.append([hook, self.current_epoch, self.global_step, self.optimizers().param_groups[0]["lr"], *more])

    def on_train_batch_start(self, batch, batch_idx):
        self.note("on_train_batch_start", batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("on_train_batch_end", batch_idx)
        self.average.lerp_(self.net.weight.detach() * outputs["loss"], 0.5)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.note("on_validation_batch_end", batch_idx, len(batch), self.training)

    def teardown(self, stage):
        if self.trainer.is_global_zero:
            Path(self.file).write_text(json.dumps(self.trace))


for moment in ("start", "epoch_start", "epoch_end", "end"):
    for name in (f"on_train_{moment}", f"on_validation_{moment}"):
        setattr(Traced, name, lambda self, name=name: self.note(name))
