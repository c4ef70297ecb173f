"""The built-in training loop."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from launcher.api.recipe import is_default
from launcher.api.run_state import RunState
from launcher.data.batches import MicroBatch, StepData
from launcher.data.own_order import OrderError
from launcher.data.recipe_data import RecipeData
from launcher.engine.agreement import ControlFlags
from launcher.engine.engine import Engine
from launcher.errors import TrainingError
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.duty import Duty
from launcher.training.duties.timing import Timing
from launcher.training.duties.validation import Validation
from launcher.training.last_step import LastStep


class Loop:
    """Runs the steps, and calls the hooks of the `duties` on every rank, in their order.

        on_start
        for each step:
            before_step
            the step itself, with all its phases
            after_step
            if a validation is due: the validation, then after_validation
            if a checkpoint is due: the save
        if the last step is not validated yet: the validation, then after_validation
        after_loop

    A duty only asks for a validation or a save. The loop does them after all hooks, so that the order of the
    duties cannot lose state. The run's first and last validation also have a save before them.
    `validation`, `checkpointing` and `timing` are also among the `duties`. The last one calls the user's hooks.
    `last_step` is told when the state is whole, so that it can save it after a fault.
    """

    def __init__(
        self,
        engine: Engine,
        data: RecipeData,
        run: RunState,
        duties: Sequence[Duty],
        validation: Validation,
        checkpointing: Checkpointing,
        timing: Timing,
        last_step: LastStep,
        read_ahead: Callable[[], MicroBatch | None] | None = None,
    ) -> None:
        self._engine, self._data, self._run, self._duties = engine, data, run, duties
        for duty in duties:
            duty.run = run
        self._validation, self._checkpointing, self._timing = validation, checkpointing, timing
        self._heartbeat, self._last_step, self._read_ahead = engine.context.heartbeat, last_step, read_ahead

    def run(self) -> None:
        """Trains to the end, or until `run.stop_signal` is set. The caller makes the last save."""
        run, model = self._run, self._engine.model
        with self._heartbeat.long_timeout():
            for duty in self._duties:
                duty.on_start(model)
        self._heartbeat.status.training = 1
        with self._last_step.watching():
            if run.loop.validation_owed:
                self._validate(scheduled=True)
            if not run.should_stop:
                self._train()
            self._timing.write_record()
            if not run.is_interrupted and not run.is_validated:
                self._validate(scheduled=False)
        for duty in self._duties:
            duty.after_loop()

    def _train(self) -> None:
        engine, data, run, last_step = self._engine, self._data, self._run, self._last_step
        before_step = [duty.before_step for duty in self._duties if not is_default(duty, "before_step")]
        after_step = [duty.after_step for duty in self._duties if not is_default(duty, "after_step")]
        after_all_hooks = [
            duty.after_all_hooks for duty in self._duties if type(duty).after_all_hooks is not Duty.after_all_hooks
        ]
        exact_epoch = self._validation.interval.counts_epochs or self._checkpointing.interval.counts_epochs
        last_step.before_first_step()
        # After a resume, a stream may need much longer than a step to get back to its position.
        with self._heartbeat.long_timeout() if run.step else nullcontext():
            run.position = data.position(exact_epoch)
            step = data.next_step()
        first = run.step + 1
        while step is not None:
            run.begin_step(step)
            last_step.before_hooks()
            for hook in before_step:
                hook(engine.model)
            last_step.after_hooks()
            step, results, flags = engine.train_step(
                step, data.halve_micro_batches, self._local_flags, meanwhile=self._read_ahead
            )
            last_step.changing()
            # A short batch may leave a node idle, and then does not show whether that node works.
            if step.number > first or any(batch.examples >= data.train.batch_size for batch in step.batches):
                self._heartbeat.status.stepped = 1
            run.end_step(step, data.position(exact_epoch), results, flags)
            last_result = next(reversed(results.values()))
            for after in after_step:
                after(engine.model, last_result)
            last_step.end_step(flags.signature)
            self._timing.count_as_compute()
            for finish in after_all_hooks:
                finish()
            if run.loop.validation_owed and not run.stop_signal:
                self._validate(scheduled=True)
            if run.should_stop or data.train.is_done:
                return
            if run.save_requested:
                with last_step.saving():
                    self._checkpointing.save()
                self._timing.restart()
            step = self._next_step()

    def _next_step(self) -> StepData | None:
        try:
            return self._data.next_step()
        except OrderError as error:
            self._last_step.changing()
            self._data.train.rewind_step()
            self._checkpointing.save_and_wait()
            raise TrainingError(f"{error}\n  Step {self._run.step} is saved.") from None

    def _validate(self, scheduled: bool) -> None:
        with self._last_step.validating():
            metrics = self._validation.validate(scheduled, is_last=not scheduled or self._data.train.is_done)
        if metrics is not None:
            for duty in self._duties:
                duty.after_validation(self._engine.model, metrics)
            self._last_step.end_validation()

    def _local_flags(self) -> ControlFlags:
        run = self._run
        flags = ControlFlags(self._heartbeat.stop_signal, stop_requested=run.stop_called)
        flags.signature = self._last_step.signature()
        if run.rank == 0:  # Only its clock counts.
            flags.timing_due = self._timing.is_due()
            flags.validation_due = self._validation.interval.time_is_up()
            flags.checkpoint_due = self._checkpointing.interval.time_is_up()
            flags.out_of_time = time.monotonic() >= run.deadline
        return flags
