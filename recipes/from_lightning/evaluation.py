"""Lightning's validation and test loops. Every rank runs all batches, since the module may keep anything of them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from launcher.data.seeding import derive_seed, seed_generators
from launcher.engine.engine import Engine
from launcher.recipes.from_lightning import loaders
from launcher.recipes.from_lightning.driver import LOADER_HOOKS, Driver
from launcher.recipes.from_lightning.logged import Entry, Totals, examples_in, recorded_name
from launcher.structure import copy_batch

_LOSS = re.compile(r"((val|valid|validation|test)[_/])?loss(/dataloader_idx_0)?")


def loss_in(outputs: Any) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point() else None


def evaluate(driver: Driver, engine: Engine, split: str, lasts: bool) -> dict[str, Any] | None:
    """The validation's record, or None after a stop signal. Only with a record and `lasts` the module stays changed."""
    stage, context = "test" if split == "test" else "validation", engine.context
    undo, latest = driver.effects.undo_from_now(), dict(driver.latest)
    record, driver.stage = None, stage
    try:
        with engine.evaluating(keeps_changes=True), torch.no_grad():
            loop = _Loop(driver, engine, stage)
            loop.hook("start")
            loop.hook("epoch_start")
            sets = loaders.loaders_in(driver.given_loaders(split), LOADER_HOOKS[split])
            for number, loader in enumerate(sets):
                loop.read(loader, number, len(sets) > 1)
            own = None if any(context.gather(context.heartbeat.stop_signal)) else loop.finish()
        # A GPU's kernels may round differently on each rank, and a scheduler must get one value.
        record, driver.latest = context.gather((own, driver.latest))[0]
    finally:
        driver.stage = "train"
        if record is None or not lasts:
            undo()
            driver.latest = latest
    return record


class _Loop:
    def __init__(self, driver: Driver, engine: Engine, stage: str) -> None:
        self._driver, self._engine, self._stage = driver, engine, stage
        self._totals, self._returned, self._examples = Totals(), Totals(), 0
        self._seed = partial(derive_seed, engine.settings.seed, stage)

    def _run(self, moment: str) -> tuple[Any, list[Entry]]:
        with self._engine.context.heartbeat.long_timeout():
            hook = partial(self._driver.call_on_all_ranks, f"on_{self._stage}_{moment}")
            return self._engine.runner.run(hook, self._seed(moment))

    def hook(self, moment: str) -> None:
        for entry in self._run(moment)[1]:
            self._totals.add(entry, 1)

    def read(self, loader: Any, number: int, has_several: bool) -> None:
        driver, engine = self._driver, self._engine
        loaders.set_epoch(loader, driver.counters.epoch)
        seed_generators(self._seed("read", number), engine.context.device)
        numbered: Any = enumerate(loaders.batches_of(loader, driver.config, partial(self._seed, "read", number)))
        batches: Any
        with engine.for_validation(numbered) as batches:
            for index, batch in batches:
                self._batch(batch, index, number, has_several)
                engine.context.heartbeat.beat()

    def _batch(self, batch: Any, index: int, number: int, has_several: bool) -> None:
        driver, stage, place = self._driver, self._stage, (index, number) if has_several else (index,)
        examples = examples_in(batch)
        batch = copy_batch(driver.before_transfer(batch, number), self._engine.context.device)

        def run() -> tuple[Any, list[Entry]]:
            ready = driver.after_transfer(batch, number)
            _, before = driver.call_on_all_ranks(f"on_{stage}_batch_start", ready, *place)
            outputs, entries = driver.call_on_all_ranks(f"{stage}_step", ready, *place)
            _, after = driver.call_on_all_ranks(f"on_{stage}_batch_end", outputs, ready, *place)
            return outputs, before + entries + after

        outputs, entries = self._engine.runner.run(run, self._seed(number, index))
        for entry in entries:
            suffix = f"/dataloader_idx_{number}" if has_several and entry.add_dataloader_idx else ""
            self._totals.add(replace(entry, name=entry.name + suffix), examples)
        if number == 0:
            self._examples += examples
            if (loss := loss_in(outputs)) is not None:
                self._returned.add(Entry("loss", loss, None, False, True, "mean", None, False), examples)

    def finish(self) -> dict[str, Any]:
        """`loss` is the one that is logged under a usual name, or else the one that the step returns."""
        results, more = self._driver.end_epoch(self._totals, partial(self._run, "epoch_end"))
        self.hook("end")
        metrics = results | more | self._totals.take(self._driver.effects.metrics)
        logged = (value for name, value in metrics.items() if _LOSS.fullmatch(name))
        loss = next(logged, self._returned.take({}).get("loss"))
        named = {recorded_name(name, "val"): value for name, value in metrics.items() if name != "loss"}
        return {"loss": loss, "count": self._examples, **named}
