"""The recipe that trains a LightningModule as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from launcher import Phase, Refusal, StepResult, refusal
from launcher.api.progress import current_run
from launcher.build.adapter import Adapter
from launcher.config.lightning import OF_THE_MODULE
from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.engine.engine import Engine
from launcher.optim.schedule import Schedule
from launcher.recipes.from_lightning import hooks, loaders
from launcher.recipes.from_lightning.driver import LOADER_HOOKS, Counters, Driver
from launcher.recipes.from_lightning.evaluation import evaluate, loss_in
from launcher.recipes.from_lightning.once_per_batch import refuse_moving_averages
from launcher.recipes.from_lightning.optimization import read_optimizers
from launcher.recipes.from_lightning.training import Training
from launcher.recipes.from_lightning.worker_init import dataset_of


class Lightning(Adapter):
    """Trains the LightningModule `module`, on the LightningDataModule `data` or on its own loaders."""

    def __init__(self, module: Any = None, data: Any = None) -> None:
        self.module, self.data = module, data

    def configure(self, config: Config) -> None:
        hooks.require_served(self.module, self.data, config.aggregation_frequency)
        self._driver = Driver(self.module, self.data, config)
        self._training = Training(self._driver)
        self._loader: Any = None  # whose batches the launcher makes
        self._split, self._trains = "validation", False
        self._schedule: Schedule | None = None  # It only keeps the schedulers' state.

    def prepare(self) -> None:
        for each in self._driver.owners:
            each.prepare_data()

    def settled(self, config: Config) -> Config:
        if self._trains:
            self._driver.config = replace(config, global_batch_size=self._driver.config.global_batch_size)
            return self._driver.config
        if config.optimizer != OF_THE_MODULE:
            why = "A LightningModule makes its own optimizer, so those keys would have no effect."
            raise refusal("optimizer with recipe=lightning", why, "Use its own arguments, as in recipe.module.lr=0.01.")
        if self._driver.owner_of("train_dataloader") is None:
            why = f"{' and '.join(type(each).__name__ for each in self._driver.owners)} must have one."
            raise refusal("there is no train_dataloader", why, "Define it, or add recipe.data._target_=FILE.py:CLASS.")
        loader = self._loader = loaders.single_loader(self._driver.given_loaders("train"), "train_dataloader")
        config = self._driver.config = replace(config, global_batch_size=loaders.batch_size_of(loader, config))
        if problems := [each for each in check_rules(config) if "global_batch_size" in each.what + each.fix]:
            raise Refusal(*problems)
        self._dataset = dataset_of(loader, config.seed)
        if not loaders.is_stream(loader):
            vars(self)["order"] = partial(loaders.order_of, loader, config)
        self._trains = True
        return config

    def for_engine(self, config: Config) -> Config:
        loader, config = self._loader, super().for_engine(config)
        workers = config.loader.workers or (0 if loaders.is_stream(loader) else loader.num_workers)
        drop_last = config.drop_last or loaders.drops_last(loader)
        # Only `training_step` is compiled, and not the code around it.
        return replace(config, compile=False, drop_last=drop_last, loader=replace(config.loader, workers=workers))

    def dataset(self, split: str) -> Any:
        """Of several loaders for validation, it is the first one's. `validate` reads them all."""
        if split not in LOADER_HOOKS:
            raise refusal(f"the split {split}", "Lightning has none such.", f"Use one of {', '.join(LOADER_HOOKS)}.")
        if self._trains and split == "train":
            return self._dataset
        given = loaders.loaders_in(self._driver.given_loaders(split), LOADER_HOOKS[split])
        if not self._trains:
            self._split, self._loaders, self._loader = split, given, next(iter(given), None)
        is_used = not self._trains or hooks.overrides(self.module, "validation_step")
        return dataset_of(given[0], self._driver.config.seed) if given and is_used else None

    def collate(self, examples: Sequence[Any]) -> Any:
        is_batched = self._loader.batch_sampler is not None
        if not is_batched and len(examples) > 1:
            raise refusal("a loader with batch_size=None", "Each of its items is a batch.", "Add global_batch_size=1.")
        batch = self._loader.collate_fn(examples if is_batched else examples[0])
        self._driver.is_reading = self._trains
        try:
            return self._driver.before_transfer(batch)
        finally:
            self._driver.is_reading = False

    def build_model(self) -> torch.nn.Module:
        return self.module

    def phases(self, model: Any) -> list[Phase]:
        return [Phase("main", model, self.loss, optimizer=self._build_optimizer)]

    def _build_optimizer(self, groups: Any) -> Any:
        optimizer, schedulers = read_optimizers(self.module.configure_optimizers())
        self._driver.optimizers, self._driver.schedulers = [optimizer], schedulers
        self._schedule = Schedule(optimizer, [each.scheduler for each in schedulers])
        return optimizer

    def loss(self, model: Any, batch: Any) -> Any:
        engine: Any = current_run().engine()
        if engine is None:
            return self._training.run_pass(batch, None, 1)
        if self._training.is_in_step:
            return self._training.run_pass(batch, engine.runner.current_micro_batch, engine.context.size)
        with self._driver.effects.taken_out():  # This is no part of a validation, but a trial or a comparison.
            step = "test_step" if self._split == "test" else "validation_step"
            return loss_in(self._driver.call(step, self._driver.after_transfer(batch), 0, 0)[0])

    def validate(self, engine: Engine) -> dict[str, Any] | None:
        step = "test_step" if self._split == "test" else "validation_step"
        if not hooks.overrides(self.module, step):
            raise refusal(f"{type(self.module).__name__} has no {step}", "So nothing is measured.", "Define it.")
        self._tell_device(engine)
        if not self._trains:
            self._driver.counters.epoch = self.progress.epoch  # The checkpoint is from after that epoch's end.
        # The extra validation at the end of a run must not count, or a run would differ if it is extended later.
        record = evaluate(self._driver, engine, self._split, lasts=current_run().loop.validation_owed)
        if not self._trains:
            self._driver.teardown()
        return record

    def _tell_device(self, engine: Engine) -> None:
        vars(self.module)["_device"] = engine.context.device  # A sharded model gets there without its `to`.

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        hooks.require_served_in_predict(self.module)
        if len(self._loaders) > 1:
            why = "predict writes the examples of one."
            raise refusal(f"{LOADER_HOOKS[self._split]}() gave several loaders", why, "Return one DataLoader.")
        engine: Any = current_run().engine()
        self._tell_device(engine)
        self._driver.stage = "predict"
        outputs, _ = self._driver.call("predict_step", self._driver.after_transfer(batch), 0)
        if isinstance(outputs, tuple):
            return {f"prediction_{number}": each for number, each in enumerate(outputs)}
        return dict(outputs) if isinstance(outputs, Mapping) else {"prediction": outputs}

    def on_start(self, model: Any) -> None:
        self._tell_device(current_run().engine())  # type: ignore[arg-type]
        self._training.hook("on_fit_start")
        self._training.hook("on_train_start")
        self._driver.effects.find_metrics()
        if self._trains and hooks.overrides(self.module, "on_save_checkpoint"):
            self.state_dict()  # A refusal at the first save would cost all training before it.

    def before_reading(self, model: Any) -> None:
        run: Any = current_run()
        is_stopped = run.engine().context.sum([run.stop_called])[0] or run.ended_by
        if not (is_stopped or (run.step and run.position.has_reached(self._driver.config.max_length))):
            self._training.begin_epoch()

    def before_step(self, model: Any) -> None:
        self._training.before_step(current_run().data)

    def after_step(self, model: Any, result: StepResult) -> None:
        run: Any = current_run()
        if run.data.micro_batches_per_batch > 1:
            refuse_moving_averages(run.engine())
        self._training.after_step(run.data, result, run.engine().context, run.position.epoch > run.data.epoch)
        if not run.loop.validation_owed:
            self.after_validation(model, {})

    def after_validation(self, model: Any, metrics: dict[str, Any]) -> None:
        if self._training.after_validation():
            self.before_reading(model)  # The next epoch's hook may change the dataset.

    def on_end(self, model: Any) -> None:
        if self._driver.counters.batches:
            self._training.end_epoch(is_whole=False)
        self._training.hook("on_train_end")
        self._training.hook("on_fit_end")
        self._driver.teardown()

    def state_dict(self) -> dict[str, Any]:
        """The module's own attributes are saved as those of any model."""
        driver, training = self._driver, self._training
        checkpoint = _Checkpoint(epoch=driver.counters.epoch, global_step=driver.counters.steps)
        self.module.on_save_checkpoint(checkpoint)
        return {
            "counters": asdict(driver.counters),
            "latest": dict(driver.latest),
            "totals": [{name: dict(part) for name, part in vars(each).items()} for each in training.all_totals],
            "schedulers": self._schedule and self._schedule.state_dict(),
            "data": None if self.data is None else self.data.state_dict(),
            "checkpoint": dict(checkpoint),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._driver.counters, self._driver.latest = Counters(**state["counters"]), dict(state["latest"])
        for totals, saved in zip(self._training.all_totals, state["totals"], strict=True):
            vars(totals).update(saved)
        if self._schedule:
            self._schedule.load_state_dict(state["schedulers"])
        if state["data"]:
            self.data.load_state_dict(state["data"])
        self.module.on_load_checkpoint(_Checkpoint(state["checkpoint"]))


class _Checkpoint(dict[str, Any]):
    """What `on_save_checkpoint` and `on_load_checkpoint` get."""

    def __missing__(self, key: str) -> Any:
        why = "The dict has only the epoch, the global_step, and the keys that the module adds."
        raise refusal(f"checkpoint[{key!r}] in a hook", why, "Remove that. The launcher saves the rest itself.")
