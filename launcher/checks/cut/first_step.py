"""The trials of the loss in a run's first step, for a recipe that has neither `count` nor `batch_loss`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from launcher.checks.cut.count_rule import Fit, best_rule, fitting_rules, rules_for_missing_floats, weak_fits, weak_rule
from launcher.checks.cut.halves import MORE_SEEDS, FixedBatchNorm, difference
from launcher.checks.cut.means import MeanRecorder
from launcher.checks.cut.trial import trial
from launcher.data.batches import MicroBatch, StepData
from launcher.data.examples import Examples as Which
from launcher.data.named_sets import dataset_name
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.engine.engine import Engine
from launcher.engine.item_count import CountRule, tensors_by_path
from launcher.engine.loss import LossFunction, call_loss
from launcher.engine.step import OutOfMemory, is_out_of_memory
from launcher.errors import refusal

_MAX_PASSES = 8  # of all ranks together
_MAX_STEPS_WITHOUT_PADDING = 8
_MAX_EXAMPLES = 8  # A loss that couples the examples shows that most clearly on a few.

# The first examples of the training data, at most so many. All ranks call it.
Examples = Callable[[int], Sequence[Any]]


class LossTrials:
    """`losses` are by the phase's name, and `owner` is their recipe. All ranks must make the same calls."""

    def __init__(
        self, engine: Engine, losses: dict[str, LossFunction], collate: Callable[[Any], Any], owner: object = None
    ) -> None:
        self._engine, self._losses, self._collate, self._owner = engine, losses, collate, owner

    def in_first_step(self, examples: Examples | None, step: StepData) -> None:
        """It comes after the hooks, which may set what the loss needs. Without `examples`, it only finds the count."""
        with self._engine.context.heartbeat.long_timeout():
            if self.find_count(step.micro_steps, step.number):
                self._engine.counter.find = None
                if examples:
                    size = math.ceil(step.batches[0].examples / step.micro_batches_per_batch)
                    self._require_same_loss_on_halves(examples, max(2, size))

    def _trial(self) -> AbstractContextManager[Callable[[], None]]:
        roots = {"recipe": self._owner, "model": self._engine.model, "losses": self._losses}
        return trial(self._engine.runner, roots)

    def find_count(self, micro_steps: Sequence[MicroBatch | None], step: int) -> bool:
        """Gives the engine's counter its rule. False if these micro-batches lack the items or the padding to tell."""
        engine, context = self._engine, self._engine.context
        # The first ones of the cut, however they are dealt. All ranks run the last round, since the loss may call a
        # collective.
        busy = context.gather([place for place, micro in enumerate(micro_steps) if micro])
        tried = sorted((place, rank) for rank, places in enumerate(busy) for place in places)[:_MAX_PASSES]
        micro_steps = micro_steps[: tried[-1][0] + 1 if tried else 0]
        own_mask = any(_may_have_mask(micro.batch) for micro in micro_steps if micro)
        has_mask, is_sorted = context.sum([own_mask, any(micro and micro.places for micro in micro_steps)])
        if not has_mask:
            return True
        own, out_of_memory = [], False
        with ExitStack() as stack:
            start_again = None
            for place, micro in enumerate(micro_steps):
                try:
                    if micro and start_again:
                        start_again()
                    elif micro:
                        start_again = stack.enter_context(self._trial())
                    own += [((place, context.rank), each) for each in self._fits(micro, step)]
                except (RuntimeError, MemoryError) as error:
                    if not (engine.settings.shrink_on_out_of_memory and is_out_of_memory(error)):
                        raise
                    out_of_memory = True
                if engine.sharded:  # What a rank does for the others while it waits must not be undone.
                    start_again = None
                    stack.close()
                engine.wait_for_passes()
        gathered = context.gather(None if out_of_memory else own)
        if None in gathered:
            raise OutOfMemory
        passes = [each for of_rank in gathered for key, each in of_rank if key in tried]
        if passes:
            rule, per_example = best_rule(passes)
            if is_sorted and not rule and (weak := weak_rule(passes)):
                if len({each[weak].per_example for each in passes}) > 1:
                    engine.counter.rule = weak
                return step >= _MAX_STEPS_WITHOUT_PADDING
            engine.counter.rule, engine.counter.per_example = rule, None if is_sorted else per_example
            if rule and per_example is None and context.rank == 0 and step:  # Step 0 is a validation.
                print(f"The loss is a mean over {rule}, so those count as a micro-batch's items.")
        return bool(passes)

    def _fits(self, micro: MicroBatch | None, step: int) -> list[dict[CountRule, Fit]]:
        """For each phase, the rules that fit its loss."""
        engine, fits = self._engine, []

        def record(function: LossFunction, examples: float, model: Any, batch: Any) -> Any:
            with MeanRecorder(tensors_by_path(batch), examples) as recorder:
                loss = call_loss(function, model, batch)[0]
            return recorder.means_in(loss)

        for name, function in self._losses.items():
            with engine.strategy.collectives.micro_step(name, step, is_idle=micro is None):
                if micro:
                    means = engine.runner.call(partial(record, function, micro.count), micro)
                    # A mean over no items shows nothing.
                    if not any(mean.is_counted and not mean.divisor for mean in means):
                        seen = means, tensors_by_path(micro.batch), micro.count
                        fits.append(weak_fits(*seen) | fitting_rules(*seen))
        return fits

    def _require_same_loss_on_halves(self, first_examples: Examples, size: int) -> None:
        engine, context = self._engine, self._engine.context
        # A loss may need more than a few examples, as one does that takes the 10 nearest of them.
        for count in dict.fromkeys([min(_MAX_EXAMPLES, size), size]):
            examples, found, has_failed = first_examples(count), None, False
            if len(examples) > 1 and (context.rank == 0 or engine.sharded):
                try:
                    # A loss that gathers the other ranks' rows knows about the cut.
                    forbidden = ForwardCollectives.forbidden("The loss calls a collective.")
                    with self._trial(), forbidden, engine.strategy.collectives.as_in_a_pass():
                        found = self._difference(examples)
                    engine.runner.unconfirmed.clear()
                except Exception:  # It runs on no other size than its own. The real pass shows any other error.
                    has_failed = True
            engine.wait_for_passes()
            found, has_failed = context.gather((found, has_failed))[0]
            if not has_failed:
                break
        if found:
            phase, whole, halves = found
            name = f"the loss of {list(self._losses)[phase]}" if len(self._losses) > 1 else "the loss"
            why = (
                f"It is {whole:.4g} on {len(examples)} examples, and {halves:.4g} on their two halves. "
                f"So {context.slots} slots would train another model than one."
            )
            fix = (
                "If it is a mean over other items than the examples, define count(batch). If it couples the examples, "
                "write it as encode and batch_loss. Or set micro_batch_size, which fixes the cut on any slots."
            )
            raise refusal(f"{name} depends on how the batch is cut", why, fix)

    def _difference(self, examples: Sequence[Any]) -> tuple[int, float, float] | None:
        engine, norm, middle = self._engine, FixedBatchNorm(), len(examples) // 2

        def micro_batch(part: Sequence[Any]) -> MicroBatch:
            seed_generators(seed := derive_seed(engine.settings.seed, "cut"))
            micro = MicroBatch(self._collate(list(part)), len(part), 0, seed)
            if part is examples:  # A bad one would end all use of the GPU, although it is in no step yet.
                engine.runner.unconfirmed.append(
                    replace(micro, examples=Which(range(len(part)), dataset_name("train")))
                )
            return engine.made(micro)

        def run(micro: MicroBatch, seed: int) -> list[float]:
            norm.restart()
            with norm:
                seeded = replace(micro, seed=seed)
                return [engine.runner.forward(each, seeded)[0].item() for each in self._losses.values()]

        def compare(seeds: Sequence[int]) -> tuple[int, float, float] | None:
            def losses(micro: MicroBatch, seed: int) -> list[float]:
                start_again()
                return run(micro, seed)

            with self._trial() as start_again:
                return difference(losses, whole, halves, seeds)

        whole, *halves = map(micro_batch, (examples, examples[:middle], examples[middle:]))
        if not whole.count or not compare([0]):
            return None
        run(whole, 0)  # A layer that takes its first values from the data does so now, and not in each pass.
        return compare(MORE_SEEDS)


def _may_have_mask(batch: Any) -> bool:
    """Inputs and targets that are floats have none, unless targets are missing."""
    tensors = tensors_by_path(batch)
    if len(tensors) > 2 or not all(map(torch.is_floating_point, tensors.values())):
        return True
    return len(tensors) == 2 and bool(rules_for_missing_floats(tensors))
