"""The built-in training loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from launcher.data.batches import StepData
from launcher.data.own_order import OrderError
from launcher.data.recipe_data import RecipeData
from launcher.engine.agreement import ControlFlags
from launcher.engine.engine import Engine
from launcher.errors import TrainingError
from launcher.training.duties.checkpoint import Checkpointing
from launcher.training.duties.timing import Timing
from launcher.training.duties.validation import Validation
from launcher.training.state import Callback, Hooks, Progress


class Loop:
    """Runs the steps, and calls the callbacks' hooks on every rank, in the order of `callbacks`.

        on_start
        for each step:
            before_step
            the step itself, with all its phases
            after_step
            if a validation is due: the validation, then after_validation
            if a checkpoint is due: the save
        if the last step is not validated yet: the validation, then after_validation
        on_end

    A callback only asks for a validation or a save. The loop does them after all hooks, so that the order of the
    callbacks cannot lose state. The run's first and last validation also have a save before them.
    `validation`, `checkpointing` and `timing` are also among the `callbacks`. The last one calls the user's hooks.
    """

    def __init__(
        self,
        engine: Engine,
        data: RecipeData,
        progress: Progress,
        callbacks: Sequence[Callback],
        validation: Validation,
        checkpointing: Checkpointing,
        timing: Timing,
        read_ahead: Callable[[], None] | None = None,
    ) -> None:
        self._engine, self._data, self._progress, self._hooks = engine, data, progress, Hooks(callbacks, progress)
        self._validation, self._checkpointing, self._timing = validation, checkpointing, timing
        self._heartbeat, self._read_ahead = engine.context.heartbeat, read_ahead

    def run(self) -> None:
        """Trains to the end, or until `progress.stop_signal` is set. The caller makes the last save."""
        progress, model = self._progress, self._engine.model
        with self._heartbeat.long_timeout():
            for hook in self._hooks.on_start:
                hook(model)
        self._heartbeat.status.training = 1
        if progress.state.validation_owed:
            self._validate(scheduled=True)
        if not progress.should_stop:
            self._train()
        self._timing.write_record()
        if not progress.is_interrupted and not progress.is_validated:
            self._validate(scheduled=False)
        for hook in self._hooks.on_end:
            hook(model)

    def _train(self) -> None:
        engine, data, progress, hooks = self._engine, self._data, self._progress, self._hooks
        exact_epoch = self._validation.interval.counts_epochs or self._checkpointing.interval.counts_epochs
        # After a resume, a stream may need much longer than a step to get back to its position.
        with self._heartbeat.long_timeout() if progress.step else nullcontext():
            progress.position = data.position(exact_epoch)
            step = data.next_step()
        first = progress.step + 1
        while step is not None:
            progress.begin_step(step)
            for hook in hooks.before_step:
                hook(engine.model)
            step, results, flags = engine.train_step(
                step, data.halve_micro_batches, self._local_flags, meanwhile=self._read_ahead
            )
            # A short batch may leave a node idle, and then does not show whether that node works.
            if step.number > first or any(batch.examples >= data.train.batch_size for batch in step.batches):
                self._heartbeat.status.stepped = 1
            progress.end_step(step, data.position(exact_epoch), results, flags)
            last_result = next(reversed(results.values()))
            for hook in hooks.after_step:
                hook(engine.model, last_result)
            self._timing.count_as_compute()
            if progress.state.validation_owed and not progress.stop_signal:
                self._validate(scheduled=True)
            if progress.should_stop or data.train.is_done:
                return
            if progress.save_requested:
                self._checkpointing.save()
                self._timing.restart()
            step = self._next_step()

    def _next_step(self) -> StepData | None:
        try:
            return self._data.next_step()
        except OrderError as error:
            self._data.train.rewind_step()
            self._checkpointing.save_and_wait()
            raise TrainingError(f"{error}\n  Step {self._progress.step} is saved.") from None

    def _validate(self, scheduled: bool) -> None:
        metrics = self._validation.run(scheduled, is_last=not scheduled or self._data.train.is_done)
        if metrics is not None:
            for hook in self._hooks.after_validation:
                hook(self._engine.model, metrics)

    def _local_flags(self) -> ControlFlags:
        progress = self._progress
        flags = ControlFlags(self._heartbeat.stop_signal, stop_requested=progress.view.stop_requested)
        if progress.rank == 0:  # Only its clock counts.
            flags.timing_due = self._timing.is_due()
            flags.validation_due = self._validation.interval.time_is_up()
            flags.checkpoint_due = self._checkpointing.interval.time_is_up()
            flags.out_of_time = time.monotonic() >= progress.deadline
        return flags
