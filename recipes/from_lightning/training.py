"""Lightning's training loop, as the parts that go around the launcher's steps."""

import warnings
from bisect import bisect_right
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from launcher.api.progress import current_run
from launcher.api.step_result import StepResult
from launcher.build.adapter import RunningStep
from launcher.data.batches import MicroBatch, StepData
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.recipes.from_lightning import hooks
from launcher.recipes.from_lightning.driver import Driver
from launcher.recipes.from_lightning.evaluation import loss_in
from launcher.recipes.from_lightning.logged import Entry, Totals, examples_in, joined, recorded_name
from launcher.recipes.from_lightning.once_per_batch import refusing_changes
from launcher.recipes.from_lightning.side_effects import Additions, of_all_ranks
from launcher.recipes.from_lightning.trainer import AsTensors, Missing

_ONLY_IN_THE_STEP = "The batch is cut into micro-batches, which only training_step gets. Move that code there."


@dataclass(frozen=True)
class _Pass:
    """What `training_step` has left of one micro-batch."""

    offset: int
    batch_idx: int
    items: float
    examples: int
    entries: list[Entry]
    additions: Additions


class Training:
    """All ranks must make the same calls, except those of `run_pass`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.totals, self.of_hooks = Totals(), Totals()  # of the batches, and of the hooks that begin an epoch
        self.all_totals = self.totals, self.of_hooks
        self._step = RunningStep()

    @property
    def is_in_step(self) -> bool:
        return self._step.data is not None

    def hook(self, name: str, *arguments: Any) -> Any:
        result, entries = self._driver.call_on_all_ranks(name, *arguments)
        for entry in entries:
            if name.startswith("on_train_batch"):
                self._add(entry, self._driver.config.global_batch_size, is_recorded=False)
            else:
                self.of_hooks.add(entry, 1)
        return result

    def begin_epoch(self) -> None:
        if not (counters := self._driver.counters).has_begun_epoch:
            counters.has_begun_epoch = True
            # After a resume it comes from another of the launcher's hooks, which has another seed.
            seed_generators(derive_seed(self._driver.config.seed, "epoch", counters.epoch), self._driver.module.device)
            self.hook("on_train_epoch_start")
            self._driver.effects.find_metrics()

    def before_step(self, step: StepData) -> None:
        counters = self._driver.counters
        if step.epoch > counters.epoch:  # A stream may show its end only now.
            self._step_schedulers("epoch", on_plateau=False)
            self.end_epoch()
        self.begin_epoch()
        batch = Missing("the batch of on_train_batch_start", {}, _ONLY_IN_THE_STEP)
        if self.hook("on_train_batch_start", batch, counters.batches) == -1:
            raise refusal("on_train_batch_start returned -1", hooks.NOT_SERVED, "Shorten the epoch with a sampler.")
        self._step.data, self._step.passes = step, {}

    def run_pass(self, batch: Any, micro: MicroBatch | None, ranks: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """The loss, and the metrics for the step's record. `micro` is None for the pass that shapes lazy layers."""
        driver, counters, examples = self._driver, self._driver.counters, examples_in(batch)
        current_run().was_used = True  # A CUDA graph could not replay what follows.
        index = counters.batches
        if self._step.data and micro:
            ends = list(accumulate(each.examples for each in self._step.data.batches))
            index += bisect_right(ends, micro.offset - counters.examples, hi=len(ends) - 1)
        is_cut = self._step.data and (ranks > 1 or self._step.data.micro_batches_per_batch > 1)
        with driver.effects.taken_out() as additions, refusing_changes(driver) if is_cut else nullcontext():
            outputs, entries = driver.call("training_step", driver.after_transfer(batch), index)
        if (loss := loss_in(outputs)) is None:
            what = f"training_step returned {'no scalar loss' if outputs is not None else None}"
            raise refusal(what, "The launcher needs a loss for every batch.", "Return it, or a dict with a 'loss'.")
        if micro:
            self._step.passes[micro.offset] = _Pass(micro.offset, index, micro.count, examples, entries, additions)
        batches = driver.config.aggregation_frequency
        if batches > 1 and driver.config.average_aggregated_gradients and loss.requires_grad:
            loss = loss.clone()  # As in Lightning, each batch has the same weight, also in a shorter step.
            loss.register_hook(lambda gradient: gradient / batches)
        means = (entry for entry in entries if entry.value is not None and entry.reduction == "mean")
        return loss, {recorded_name(entry.name, "train"): entry.value for entry in means}

    def after_step(self, step: StepData, result: StepResult, context: Context, ends_epoch: bool) -> None:
        driver, counters = self._driver, self._driver.counters
        passes = self._of_all_ranks(step, context)
        for index in sorted({each.batch_idx for each in passes}):
            of_batch = [each for each in passes if each.batch_idx == index]
            parts = ((entry, each.items, each.examples) for each in of_batch for entry in each.entries)
            for entry in joined(parts, driver.config.global_batch_size):
                self._add(entry, 0, is_recorded=entry.reduction == "mean")
            driver.effects.add([each.additions for each in of_batch])
        counters.steps, counters.batches = counters.steps + 1, counters.batches + len(step.batches)
        counters.examples, counters.owes = counters.examples + step.examples, "epoch" if ends_epoch else "step"
        self._step_schedulers("step", on_plateau=False)
        if ends_epoch:
            self._step_schedulers("epoch", on_plateau=False)
        loss = {"loss": lambda: torch.tensor(result.loss or 0.0)}
        outputs = Missing("the outputs of on_train_batch_end", loss, "They have only the loss. Log other values.")
        batch = Missing("the batch of on_train_batch_end", {}, _ONLY_IN_THE_STEP)
        self.hook("on_train_batch_end", outputs, batch, counters.batches - 1)

    def _of_all_ranks(self, step: StepData, context: Context) -> list[_Pass]:
        own, self._step.data, self._step.passes = self._step.passes, None, {}
        passes = [own[micro.offset] for micro in step.local_micro_batches() if micro.offset in own]
        return sorted(of_all_ranks(passes, context), key=lambda each: each.offset)

    def _add(self, entry: Entry, examples: int, is_recorded: bool) -> None:
        """For an entry of a whole batch. `is_recorded` says that the step's record has its value already."""
        if entry.on_step and entry.value is not None:
            self._driver.show({entry.name + suffix: float(entry.value) for suffix in ("", "_step" * entry.on_epoch)})
            if not is_recorded:
                self._driver.progress.log(entry.name, entry.value)
        if entry.on_epoch:
            self.totals.add(entry, examples)

    def after_validation(self) -> bool:
        """What Lightning does after a step and its validation, if it has one. Returns whether an epoch has ended."""
        counters = self._driver.counters
        owes, counters.owes = counters.owes, None
        if owes:
            self._step_schedulers("step", on_plateau=True)
        if owes == "epoch":
            self.end_epoch()
        return owes == "epoch"

    def end_epoch(self, is_whole: bool = True) -> None:
        driver = self._driver
        early = driver.show(self.of_hooks.take(driver.effects.metrics))

        def call() -> Any:
            driver.latest.update({f"{name}_epoch": driver.latest[name] for name in names})
            return driver.call_on_all_ranks("on_train_epoch_end")

        names = [*self.totals.numbers, *self.totals.objects]
        results, more = driver.end_epoch(self.totals, call)
        for name, value in (early | {f"{name}_epoch": value for name, value in results.items()} | more).items():
            driver.progress.log(name, value)
        if is_whole:
            self._step_schedulers("epoch", on_plateau=True)
        counters = driver.counters
        counters.epoch, counters.batches, counters.examples, counters.has_begun_epoch = counters.epoch + 1, 0, 0, False

    def _step_schedulers(self, interval: str, on_plateau: bool) -> None:
        driver = self._driver
        done = driver.counters.batches if interval == "step" else driver.counters.epoch + 1
        for each in driver.schedulers:
            if (each.interval, each.reduce_on_plateau) == (interval, on_plateau) and done % each.frequency == 0:
                value = each.monitored(AsTensors(driver.latest)) if on_plateau else None
                if value is not None or not on_plateau:
                    with warnings.catch_warnings():  # After a resume or an overflow, torch has not seen a step.
                        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                        driver.module.lr_scheduler_step(each.scheduler, value)
