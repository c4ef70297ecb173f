"""A recipe's `make_batch(model, batch)`, for data that the model makes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from launcher.data.batches import Batch, MicroBatch, StepData
from launcher.data.micro_batches import as_count, count_examples
from launcher.data.seeding import derive_seed, seed_generators
from launcher.distributed.forward_collectives import ForwardCollectives
from launcher.engine.item_count import with_counts
from launcher.engine.runner import Runner
from launcher.engine.step import OutOfMemory, is_out_of_memory
from launcher.errors import TrainingError
from launcher.model.modes import preserving_modes
from launcher.structure import copy_batch, map_tensors


class BatchMaker:
    """Replaces micro-batches by what `function(model, batch)` returns, and counts those. None counts the examples."""

    def __init__(
        self, function: Callable[[Any, Any], Any], count: Callable[[Any], float] | None, runner: Runner
    ) -> None:
        self._function, self._count = function, count
        # Its own, since `make_batch` may call collectives where the loss calls none.
        self._collectives = ForwardCollectives(runner.model, runner.context)

    def micro_batch(self, runner: Runner, micro: MicroBatch) -> MicroBatch:
        """The new micro-batch, on the CPU like one that was read. The model is left as it was."""
        # The loss must not draw the numbers with which its batch was sampled.
        seed_generators(derive_seed(micro.seed, "make_batch"), runner.context.device)
        runner.current_micro_batch = micro
        with preserving_modes(runner.model), runner.strategy.state.preserved():
            made = runner.predict(self._function, micro)
            if made is None:
                raise TrainingError("make_batch() returned None. Return the batch that loss() is to get.")
            # A copy, since the result may be a view of a weight, or of memory that the next call uses again.
            batch = copy_batch(map_tensors(lambda tensor: tensor.detach().cpu(), made))
        return replace(micro, batch=batch, count=self._count_items(batch))

    def step(self, runner: Runner, step: StepData) -> StepData:
        """The step with new micro-batches, and with the counts of all ranks. All ranks must call it."""
        return replace(step, batches=[self._batch(runner, batch, step.number) for batch in step.batches])

    def _batch(self, runner: Runner, batch: Batch, step: int) -> Batch:
        context, out_of_memory = runner.context, False
        made: list[MicroBatch | None] = []
        for micro in batch.micro_batches:
            try:
                with self._collectives.micro_step("make_batch", step, is_idle=micro is None):
                    made.append(self.micro_batch(runner, micro) if micro and not out_of_memory else None)
            except (RuntimeError, MemoryError) as error:
                if self._collectives.seen or not (runner.settings.shrink_on_out_of_memory and is_out_of_memory(error)):
                    raise
                out_of_memory = True
                made.append(None)
            context.heartbeat.beat()
        if runner.settings.shrink_on_out_of_memory and context.sum([out_of_memory])[0]:
            raise OutOfMemory
        return with_counts(batch, made, context)

    def _count_items(self, batch: Any) -> float:
        if self._count is not None:
            return as_count(self._count(copy_batch(batch)))
        try:
            return count_examples(batch)
        except (TypeError, StopIteration):
            raise TrainingError(
                f"make_batch() returned a {type(batch).__name__} whose examples cannot be counted.\n"
                "  Return tensors with one row per example, or define count(batch)."
            ) from None
