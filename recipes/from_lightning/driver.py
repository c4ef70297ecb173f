"""A LightningModule with its data: setting both up, calling their hooks, and collecting what they log."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from launcher.api.progress import Progress, current_progress, current_run
from launcher.build.adapter import lightning_base
from launcher.config.schema import Config
from launcher.data.seeding import preserving_generators
from launcher.distributed.slots import seeming_to_be
from launcher.errors import refusal
from launcher.model.attribute_uses import uses_of
from launcher.recipes.from_lightning import hooks
from launcher.recipes.from_lightning.logged import Entry, Totals, entry_of
from launcher.recipes.from_lightning.optimization import SchedulerConfig
from launcher.recipes.from_lightning.side_effects import SideEffects
from launcher.recipes.from_lightning.trainer import Trainer

LOADER_HOOKS = {split: f"{split}_dataloader" for split in ("train", "test", "predict")} | {
    "validation": "val_dataloader"
}
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


@dataclass
class Counters:
    """Where training stands, as Lightning counts it. The field names are stored in checkpoints."""

    steps: int = 0
    epoch: int = 0
    batches: int = 0  # of this epoch
    examples: int = 0  # of this epoch
    has_begun_epoch: bool = False
    owes: str | None = None  # "step" or "epoch": that has ended, and its hooks wait for the validation


class Driver:
    """`data` may be None. To the module, each rank looks like the only one."""

    def __init__(self, module: Any, data: Any, config: Config) -> None:
        self.module, self.data, self.config = module, data, config
        self.counters, self.stage, self.hook, self.is_loading = Counters(), "train", "", False
        self.optimizers: list[Any] = []
        self.schedulers: list[SchedulerConfig] = []
        self.latest: dict[str, Any] = {}  # Lightning's `callback_metrics`
        self.effects = SideEffects(module)
        self.shares_validation = not config.reproducible  # Joining a metric's states may round differently.
        self.is_reading = False  # a training batch, which may be far ahead of training
        self._entries: list[Entry] | None = None
        self._loaders: dict[str, Any] = {}
        self._set_up: str | None = None
        # `setup` goes on with the random numbers after those of the constructors, as in a Lightning script.
        self._random = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._compiled: dict[str, Any] = {}
        if config.compile:  # Inductor's own random numbers would depend on how the graph is split.
            self._compiled["training_step"] = torch.compile(module.training_step, options={"fallback_random": True})
        self._trainer = Trainer(self)
        self._attach()

    @property
    def progress(self) -> Progress:
        return current_progress()

    @property
    def owners(self) -> list[Any]:
        return [self.module] if self.data is None else [self.data, self.module]

    def _attach(self) -> None:
        def log(*arguments: Any, **options: Any) -> None:
            """Unlike a method, it leads neither a copy of the module nor the search for its state to the driver."""
            self._log(*arguments, **options)

        for each in self.module.modules():
            if lightning_base(type(each)):
                vars(each).update(
                    log=torch.compiler.disable(log) if self.config.compile else log, _trainer=self._trainer
                )
        if self.data is not None:
            self.data.trainer = self._trainer
        self.effects.find_metrics()

    def owner_of(self, hook: str) -> Any:
        """For a hook that both may have. The data module comes first. None if neither has it."""
        return next((each for each in self.owners if hooks.overrides(each, hook)), None)

    def given_loaders(self, split: str) -> Any:
        """What the split's hook returns, or None. The first call sets the module and the data up for that split."""
        if split not in self._loaders:
            with self._loading():
                if self._set_up is None:
                    self._set_up = split if split in ("test", "predict") else "fit"
                    for each in self.owners:
                        _prepare_attributes(each)
                    for each in self.owners:
                        each.setup(self._set_up)
                    self.module.configure_model()
                    self._attach()
                owner = self.owner_of(LOADER_HOOKS[split])
                if split not in self._loaders:  # `setup` may have asked for it.
                    self._loaders[split] = None if owner is None else getattr(owner, LOADER_HOOKS[split])()
            vars(self._trainer)["_loaders"] = dict(self._loaders)
        return self._loaders[split]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.is_loading:
                stack.enter_context(preserving_generators(torch.device("cpu")))
                if torch.distributed.is_initialized() and "RANK" in os.environ:
                    stack.enter_context(seeming_to_be(0, 1))
                stack.callback(setattr, self, "is_loading", False)
                self.is_loading = True
                torch.set_rng_state(self._random[0])
                np.random.set_state(self._random[1])
                random.setstate(self._random[2])
            yield
            self._random = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def teardown(self) -> None:
        for each in self.owners:
            each.teardown(self._set_up)

    def before_transfer(self, batch: Any, loader: int = 0) -> Any:
        owner = self.owner_of("on_before_batch_transfer")
        return batch if owner is None else hooks.call(owner.on_before_batch_transfer, batch, loader)

    def after_transfer(self, batch: Any, loader: int = 0) -> Any:
        """The launcher has moved the tensors that it could find."""
        if (owner := self.owner_of("transfer_batch_to_device")) is not None:
            batch = hooks.call(owner.transfer_batch_to_device, batch, self.module.device, loader)
        owner = self.owner_of("on_after_batch_transfer")
        return batch if owner is None else hooks.call(owner.on_after_batch_transfer, batch, loader)

    def call(self, hook: str, *arguments: Any) -> tuple[Any, list[Entry]]:
        """The result of the module's hook, and what it has logged."""
        entries: list[Entry] = []
        self.hook, self._entries = hook, entries
        try:
            return hooks.call(getattr(self.module, hook), *arguments, compiled=self._compiled.get(hook)), entries
        finally:
            self.hook, self._entries = "", None

    def call_on_all_ranks(self, hook: str, *arguments: Any) -> tuple[Any, list[Entry]]:
        """`call` for a hook that every rank runs on the same values. A collective there has only the rank itself."""
        if not hooks.overrides(self.module, hook):
            return None, []
        engine: Any = current_run().engine()
        with engine.context.alone():
            return self.call(hook, *arguments)

    def _log(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        """It takes the place of the module's `log`."""
        if self._entries is None:
            why = "It is called outside the steps and the hooks of an epoch."
            raise refusal(f"self.log({name!r})", why, "Lightning cannot log there either. Move the call.")
        options |= zip(_LOG_OPTIONS, positional, strict=False)
        in_training_batch = self.hook == "training_step" or self.hook.startswith("on_train_batch")
        self._entries.append(entry_of(name, value, options, in_training_batch, self.effects.metrics))

    def show(self, values: dict[str, float]) -> dict[str, float]:
        """Makes them part of `trainer.callback_metrics`."""
        self.latest.update(values)
        return values

    def end_epoch(self, totals: Totals, call: Any) -> tuple[dict[str, float], dict[str, float]]:
        """The results of the epoch, and what the hook at its end logs. `call()` calls that hook."""
        metrics, logged = self.effects.metrics, set(totals.objects.values())
        results = self.show(totals.take(metrics))
        for entry in call()[1]:
            totals.add(entry, 1)
        logged |= set(totals.objects.values())
        more = self.show(totals.take(metrics))
        for name in logged:
            metrics[name].reset()
        return results, more


def _prepare_attributes(owner: Any) -> None:
    """`prepare_data` has run in one process. What it assigns is needed in all, as on Lightning's one device."""
    if hooks.overrides(owner, "prepare_data") and uses_of([type(owner)], ["prepare_data"]).assigned:
        world = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
        for rank in range(world.size() if world else 1):  # in turn, since it may write files
            if not world or rank == world.rank():
                owner.prepare_data()
            if world:
                torch.distributed.barrier()
