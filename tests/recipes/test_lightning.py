"""`recipe=lightning`, against Lightning's own Trainer."""

import importlib
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from safetensors.torch import load_file
from torch.utils.data import DataLoader, get_worker_info

import launcher
from launcher.build.engine import build_recipe
from launcher.config.compose.composer import Request, compose
from launcher.config.schema import Config, flatten
from launcher.config.targets import Given
from launcher.data.forking import CheckedForks
from launcher.distributed.context import Context
from launcher.recipes.from_lightning import Lightning
from launcher.recipes.from_lightning.loaders import batches_of
from launcher.recipes.from_lightning.optimization import read_optimizers
from launcher.runs.ownership import TOKEN_VARIABLE, FolderToken
from launcher.training.run import run_recipe
from tests.toys import records, same_weights

MODULES = "tests.recipes.lightning_modules"
TEMPLATE = {
    "module": {
        "_target_": f"{MODULES}.Template",
        "net": {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 3},
        "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True, "lr": 0.3},
        "scheduler": {
            "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
            **{"_partial_": True, "patience": 0, "factor": 0.5, "threshold": 0.5},
        },
    },
    "data": {"_target_": f"{MODULES}.Points"},
}
OWN = {"module": {"_target_": f"{MODULES}.Own"}}


@pytest.fixture
def modules(toys_on_path):
    pytest.importorskip("torchmetrics")
    pytest.importorskip("lightning")
    return importlib.import_module(MODULES)


@pytest.fixture
def train_here(modules, monkeypatch):
    """Trains on one slot in this process, which has imported Lightning already. It returns the weights."""

    def train_here(*overrides, module=None):
        folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        config = compose(Request([*overrides, "device=cpu", "slots=1", f"run_dir={folder}"])).config
        monkeypatch.setenv(TOKEN_VARIABLE, FolderToken.create(folder).value)
        recipe = build_recipe(config, lambda: Given(module and Lightning(module)))
        run_recipe(recipe, config, Context(torch.device("cpu")))
        return load_file(folder / "model.safetensors")

    return train_here


def job(recipe):
    """The overrides."""
    values = [f"{key}={value}" for key, value in flatten({"recipe": recipe}).items()]
    return ["recipe=lightning", f"python_path=[{Path(__file__).parents[2]}]", *values]


def fit(recipe, **arguments):
    """Lightning's module after its own training, its Trainer, and the metrics after each epoch."""
    torch.manual_seed(0)
    module, data = instantiate(recipe["module"]), instantiate(recipe.get("data"))
    package = pytest.importorskip("pytorch_lightning" if recipe is OWN else "lightning.pytorch")
    epochs = []

    class Keep(package.callbacks.Checkpoint):  # Lightning calls those after the module's hook.
        def on_train_epoch_end(self, trainer, module):
            epochs.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(accelerator="cpu", num_sanity_val_steps=0, callbacks=[Keep()], **quiet, **arguments)
    trainer.fit(module, datamodule=data)
    return module, trainer, epochs


def metrics_by_epoch(result):
    logged = {each["step"]: each["numbers"] for each in records(result.run_dir, "logged.jsonl")}
    validations = [each for each in records(result.run_dir) if each["kind"] == "validation"]
    return [each | logged[each["step"]] for each in validations]


def assert_as_lightning(result, module, epochs):
    torch.testing.assert_close(result.state_dict(), dict(module.state_dict()), rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(metrics_by_epoch(result), epochs, strict=True):
        names = [name for name in theirs if not name.endswith("_step")]
        assert {name: ours.get(f"{name}_epoch", ours.get(name)) for name in names} == pytest.approx(
            {name: theirs[name] for name in names}, rel=1e-4
        )


@pytest.mark.long
@pytest.mark.parametrize("slots", [1, 3])
def test_the_templates_module_ends_as_in_lightning(modules, train, slots):
    module, trainer, epochs = fit(TEMPLATE, max_epochs=4)
    result = train(*job(TEMPLATE), "max_length.epochs=4", slots=slots)
    assert_as_lightning(result, module, epochs)
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.1 and len(epochs[0]) == 7
    assert result.validation["loss"] == result.validation["val/loss"] and result.validation["count"] == 23
    assert "global_batch_size: 8" in (result.run_dir / "config.yaml").read_text()


@pytest.mark.long
def test_own_loaders_counters_and_aggregation_are_as_in_lightning(modules, train):
    module, _, epochs = fit(OWN, max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=2.0)
    result = train(*job(OWN), "max_length.epochs=3", slots=3, aggregation_frequency=2, clip_norm=2.0)
    assert_as_lightning(result, module, epochs)
    assert result.summary["steps"] == 12 and "val_mae/dataloader_idx_1" in epochs[0]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The variance of predictions")
def test_what_the_steps_collect_is_joined_and_the_slots_share_a_validation_that_allows_it(modules, train):
    recipe = {"module": {"_target_": f"{MODULES}.Collecting", "counts_from": 2}}
    module, _, epochs = fit(recipe, max_epochs=4)
    Path("validated").unlink()
    assert_as_lightning(train(*job(recipe), "max_length.epochs=4", slots=2), module, epochs)
    # Both slots run the first of 5 batches. In epoch 2 they find the sum, and from then on both run all.
    assert [Path("validated").read_text().count(epoch) for epoch in "0123"] == [6, 6, 14, 10]


@pytest.mark.long
def test_a_generator_from_worker_init_fn_follows_the_data_and_not_the_workers(modules, train_here):
    class Noise(modules.Opened):
        def __getitem__(self, index):
            return torch.randn(4, generator=self.generator)

    def init(number):
        get_worker_info().dataset.generator = torch.Generator().manual_seed(number)

    def weights(workers):
        torch.manual_seed(0)
        loader = DataLoader(Noise(None), 4, num_workers=workers, worker_init_fn=init)
        module = type("Mine", (modules.Small,), {"train_dataloader": lambda self: loader})()
        return train_here("recipe=lightning", module=module)

    torch.testing.assert_close(weights(1), weights(2), rtol=0, atol=0)


def test_a_validation_streams_processes_are_forked_with_the_check(modules):
    loader = DataLoader(modules.Stream(torch.arange(3)), 2, num_workers=1)
    assert [(index, batch.tolist()) for index, batch in batches_of(loader, Config(), int, None)] == [
        (0, [0, 1]),
        (1, [2]),
    ]
    assert isinstance(loader.multiprocessing_context, CheckedForks)


@pytest.mark.long
def test_the_first_batch_gets_the_data_and_the_mode_that_its_epochs_hook_has_set(modules, train_here):
    def on_train_epoch_start(self):
        self.eval().x.fill_(self.current_epoch)

    def training_step(self, batch):
        assert not self.training and not self.net.training and batch.eq(self.current_epoch).all()
        return self.net(batch).mean()

    members = {"on_train_epoch_start": on_train_epoch_start, "training_step": training_step}
    train_here("recipe=lightning", "max_length.epochs=2", module=type("Mine", (modules.Small,), members)())


@pytest.mark.long
def test_the_logger_takes_tensorboards_calls(modules, train_here):
    def on_train_start(self):
        assert self.trainer.max_epochs == 1 and not hasattr(self.logger.experiment, "log_image")
        self.logger.experiment.add_scalars("both", {"a": 1, "b": 2}, 0)
        self.logger.experiment.add_scalar(tag="one", scalar_value=3, global_step=0)

    train_here("recipe=lightning", module=type("Mine", (modules.Small,), {"on_train_start": on_train_start})())
    (file,) = Path().glob("*/logged.jsonl")
    assert records(file.parent, file.name)[0]["numbers"] == {"both/a": 1, "both/b": 2, "one": 3}


@pytest.mark.long
@pytest.mark.parametrize("loader", ["batch_sampler", "stream"])
def test_the_hooks_come_in_lightnings_order_with_its_counters(train_here, loader):
    def traced(file):
        return {"module": {"_target_": f"{MODULES}.Traced", "loader": loader, "file": file}}

    module, _, _ = fit(traced("theirs.json"), max_epochs=2)
    weights = train_here(*job(traced("ours.json")), "max_length.epochs=2", "micro_batch_size=3")
    torch.testing.assert_close(weights, dict(module.state_dict()))
    assert json.loads(Path("ours.json").read_text()) == json.loads(Path("theirs.json").read_text())


@pytest.mark.long
def test_a_stop_in_a_validation_and_other_slots_change_no_bit(modules, train, run):
    words = [*job(TEMPLATE), "recipe.data.shuffle=true", "max_length.epochs=3"]
    words += ["amp=fp16", "reproducible=true", "micro_batch_size=3", "resume=auto"]
    whole = train(*words, "run_dir=whole", slots=1)
    assert run(*words, "run_dir=parts", "+env_set.STOP_IN_VALIDATION='1,2'", slots=2).status == "stopped"
    parts = train(*words, "run_dir=parts", slots=1)
    assert same_weights(whole, parts) and metrics_by_epoch(whole) == metrics_by_epoch(parts)
    assert launcher.evaluate(parts.run_dir, weights="last", slots=1) == {
        name: value for name, value in whole.validation.items() if name not in ("kind", "step")
    }


@pytest.mark.long
@pytest.mark.gpus(2)
def test_on_gpus_it_ends_as_in_lightning(modules, train):
    module, _, epochs = fit(OWN, max_epochs=2)
    result = train(*job(OWN), "max_length.epochs=2", device="cuda", tf32=False, cuda_graphs=True)
    assert_as_lightning(result, module, epochs)


def counts(self, batch):
    self.calls += 1
    return self.net(batch).mean() * self.calls


class Meter:
    total = 0.0

    def add(self, value):
        self.total += value.item()
        return value


def lowers_the_rate(self, batch):
    self.optimizers().param_groups[0]["lr"] /= 2
    return self.net(batch).mean()


def moves_a_teacher(self, batch):
    self.teacher.data.lerp_(self.net.bias.data, 0.1)
    return self.net(batch).mean()


def computes_a_metric(self, batch):
    self.mean.update(batch.mean())
    return self.net(batch).mean() * self.mean.compute()


@pytest.mark.long
@pytest.mark.parametrize(
    ("members", "override", "named"),
    [
        ({"automatic_optimization": False}, "", "Mine.automatic_optimization=False"),
        ({"on_after_backward": lambda self: None}, "", "Mine.on_after_backward"),
        ({"optimizer_step": lambda self: None}, "", "Mine.optimizer_step"),
        ({"validation_epoch_end": lambda self, outputs: None}, "", "Mine.validation_epoch_end"),
        ({"on_train_batch_end": lambda self: None}, "aggregation_frequency=2", "on_train_batch_end with aggregation"),
        ({"on_train_batch_start": lambda self, batch, index: batch[0]}, "", "the batch of on_train_batch_start[0]"),
        ({"on_fit_start": lambda self: self.trainer.checkpoint_callback}, "", "self.trainer.checkpoint_callback"),
        ({"on_fit_start": lambda self: self.logger.experiment.add_figure}, "", "self.logger.experiment.add_figure"),
        ({"training_step": lambda self, batch: self.all_gather(batch)}, "", "all_gather in training_step"),
        ({"training_step": lambda self, batch: None}, "", "training_step returned None"),
        ({"training_step": computes_a_metric}, "", "self.mean.compute() in training_step"),
        ({"training_step": counts}, "micro_batch_size=2", "training_step changes self.calls"),
        ({"training_step": lambda self, x: self.meter.add(self.net(x).mean())}, "micro_batch_size=2", "meter.total"),
        ({"training_step": lowers_the_rate}, "micro_batch_size=2", "training_step changes the learning rate"),
        ({"training_step": moves_a_teacher}, "micro_batch_size=2", "training_step changes self.teacher"),
        ({"log": lambda self, name, value: None}, "", "Mine.log"),
        ({"train_dataloader": lambda self: [DataLoader(self.x)]}, "", "train_dataloader() gave a list"),
        ({"train_dataloader": lambda self: DataLoader(self.x, sampler=[1, 0])}, "shuffle=false", "shuffle=false"),
        ({}, "optimizer.lr=0.5", "optimizer with recipe=lightning"),
        ({}, "optimizer=adamw", "optimizer with recipe=lightning"),
        ({}, "micro_batch_size=5", "micro_batch_size=5 with global_batch_size=4"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(modules, train_here, members, override, named):
    module = type("Mine", (modules.Small,), members)()
    module.mean, module.teacher = modules.MeanMetric(), torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    module.calls, module.meter = 0, Meter()
    with pytest.raises(launcher.Refusal, match=re.escape(named)):
        train_here("recipe=lightning", *override.split(), module=module)


@pytest.mark.parametrize("override", ["scheduler=cosine", "shuffle=true", "drop_last=false", "recipe.module=lit.Net"])
def test_a_key_without_an_effect_is_refused(override):
    with pytest.raises(launcher.Refusal, match=re.escape(override.partition("=")[0])):
        compose(Request(["recipe=lightning", override]))


def test_every_form_of_configure_optimizers_is_read():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    step, plateau = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    often = {"scheduler": step, "interval": "step", "frequency": 2}
    for given, expected in [
        (optimizer, []),
        ((optimizer,), []),
        ({"optimizer": optimizer}, []),
        (([optimizer], [step, often]), [(step, "epoch", 1, None), (step, "step", 2, None)]),
        ([{"optimizer": optimizer, "lr_scheduler": often}], [(step, "step", 2, None)]),
        ({"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "mae"}, [(plateau, "epoch", 1, "mae")]),
    ]:
        found, configs = read_optimizers(given)
        assert found is optimizer
        assert [(each.scheduler, each.interval, each.frequency, each.monitor) for each in configs] == expected
    for given, named in [
        (None, "no optimizer"),
        ([optimizer, optimizer], "SGD, SGD"),
        (([optimizer], [plateau]), "monitor"),
        ({"optimizer": optimizer, "scheduler": step}, "the key 'scheduler'"),
    ]:
        with pytest.raises(launcher.Refusal, match=named):
            read_optimizers(given)
