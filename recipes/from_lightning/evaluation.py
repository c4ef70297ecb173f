"""Lightning's validation and test loops.

The ranks share the batches if what those leave in the module can be joined. Otherwise every rank runs them all.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from launcher.api.progress import current_run
from launcher.checks.cut.trial import trial
from launcher.data.seeding import derive_seed, seed_generators
from launcher.engine.engine import Engine
from launcher.errors import Refusal
from launcher.model.attribute_uses import uses_of
from launcher.model.watched_values import Values
from launcher.recipes.from_lightning import loaders
from launcher.recipes.from_lightning.driver import LOADER_HOOKS, Driver
from launcher.recipes.from_lightning.logged import Entry, Totals, examples_in, recorded_name
from launcher.recipes.from_lightning.side_effects import Additions, of_all_ranks
from launcher.structure import copy_batch
from launcher.torch_private import versions_of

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


@dataclass(frozen=True)
class _Batch:
    """What the module has left of one batch. It has `additions` if those are not in the module."""

    index: int
    examples: int
    entries: list[Entry]
    loss: torch.Tensor | None
    additions: Additions | None = None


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
        tasks, ranks = loaders.tasks_of(loader, driver.config), engine.context.size

        def run(tasks: Any, keep: Callable[[_Batch], None], around: Any = nullcontext) -> None:
            batches: Any = loaders.batches_of(loader, driver.config, partial(self._seed, "read", number), tasks)
            with engine.for_validation(batches) as batches:
                for index, batch in batches:
                    with around() as additions:
                        done = self._batch(batch, index, number, has_several)
                    keep(replace(done, additions=additions))
                    engine.context.heartbeat.beat()

        add = partial(self._add, number, has_several)
        if tasks and len(tasks) > ranks > 1 and driver.shares_validation and not engine.sharded:
            run(tasks[:1], add)  # It may fill a cache, or log an example.
            tasks, own = tasks[1:], list[_Batch]()
            share = partial(run, tasks[engine.context.rank :: ranks], own.append, driver.effects.taken_out)
            driver.shares_validation = all(engine.context.gather(self._only_adds(share, own)))
            if driver.shares_validation:
                for each in sorted(of_all_ranks(own, engine.context), key=lambda each: each.index):
                    add(each)
                return
        run(tasks, add)

    def _only_adds(self, share: Callable[[], None], done: list[_Batch]) -> bool:
        """Whether this rank's batches do no more than to log, to update metrics, and to append to unread lists."""
        module, run = self._driver.module, current_run()
        kind: type = type(module)
        with trial(self._engine.runner, {"model": module}), _as_rank_0(), torch.compiler.set_stance("default"):
            values, run.was_used = Values({"model": module}, all_files=False), False
            tensors = [each for each in values.tensors if not each.is_inference()]
            versions = versions_of(tensors)
            try:
                share()
            except (Refusal, LookupError):  # It needs the other batches. A real mistake shows again with those.
                return False
            if run.was_used or values.changed() or versions_of(tensors) != versions:
                return False
        steps = [f"{self._stage}_step", f"on_{self._stage}_batch_start", f"on_{self._stage}_batch_end"]
        read, added = _names_read(kind, *steps), [each.additions for each in done if each.additions]
        return not any(each.emptied or any(path[0] in read for path in each.items) for each in added)

    def _batch(self, batch: Any, index: int, number: int, has_several: bool) -> _Batch:
        driver, stage, place = self._driver, self._stage, (index, number) if has_several else (index,)
        examples = examples_in(batch)
        batch = copy_batch(driver.before_transfer(batch, number), self._engine.context.device)

        def run() -> _Batch:
            ready = driver.after_transfer(batch, number)
            _, before = driver.call_on_all_ranks(f"on_{stage}_batch_start", ready, *place)
            outputs, entries = driver.call_on_all_ranks(f"{stage}_step", ready, *place)
            _, after = driver.call_on_all_ranks(f"on_{stage}_batch_end", outputs, ready, *place)
            loss = loss_in(outputs)
            return _Batch(index, examples, before + entries + after, None if loss is None else loss.detach())

        return self._engine.runner.run(run, self._seed(number, index))

    def _add(self, number: int, has_several: bool, batch: _Batch) -> None:
        if batch.additions:
            self._driver.effects.add([batch.additions])
        for entry in batch.entries:
            suffix = f"/dataloader_idx_{number}" if has_several and entry.add_dataloader_idx else ""
            for name in [entry.name, f"{entry.name}_epoch"] if entry.on_step and entry.on_epoch else [entry.name]:
                self._totals.add(replace(entry, name=name + suffix), batch.examples)
        if number == 0:
            self._examples += batch.examples
            if batch.loss is not None:
                self._returned.add(Entry("loss", batch.loss, None, False, True, "mean", None, False), batch.examples)

    def finish(self) -> dict[str, Any]:
        """`loss` is the one that is logged under a usual name, or else the one that the step returns."""
        results, more = self._driver.end_epoch(self._totals, partial(self._run, "epoch_end"))
        self.hook("end")
        metrics = results | more | self._totals.take(self._driver.effects.metrics)
        logged = (value for name, value in metrics.items() if _LOSS.fullmatch(name))
        loss = next(logged, self._returned.take({}).get("loss"))
        named = {recorded_name(name, "val"): value for name, value in metrics.items() if name != "loss"}
        return {"loss": loss, "count": self._examples, **named}


@cache
def _names_read(kind: type, *methods: str) -> set[str]:
    return uses_of([kind], methods).read


@contextmanager
def _as_rank_0() -> Iterator[None]:
    """For a function with Lightning's `rank_zero_only`, which must not miss the batches of the other ranks."""
    attributes = vars(sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only)
    rank, attributes["rank"] = attributes["rank"], 0
    try:
        yield
    finally:
        attributes["rank"] = rank
