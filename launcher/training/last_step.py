"""Saving the last whole step after a fault. Any rank that still has it can do that alone."""

import enum
import inspect
import json
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.api.recipe import Recipe
from launcher.api.run_state import RunState
from launcher.build.kept_values import VALUES
from launcher.checkpoint.serialization import encode
from launcher.data.step_loader import StepLoader
from launcher.distributed import accelerator
from launcher.engine.engine import Engine
from launcher.engine.rollback import Rollback
from launcher.engine.step import StepWatch
from launcher.errors import Refusal, TrainingError, first_names
from launcher.model.places import fingerprint
from launcher.model.snapshot import Snapshot
from launcher.model.undo import CannotUndo
from launcher.runs import folder as files
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.weights import step_of_best
from launcher.training.duties.checkpointing import Checkpointing
from launcher.training.duties.user_hooks import UserHooks
from launcher.training.hidden_changes import may_write_through_data, unfollowed_state

SAVED_STEP = "LAUNCHER_SAVED_STEP"  # After a restart, this variable has the step that was saved after the fault.

_GPU_SECONDS = 10.0  # for the work that was queued before the fault
_UPDATING = "an update or the hooks after it were cut off"


class Whole(enum.Enum):
    """When the state can be taken back to the last whole step, wherever the main thread is now."""

    ALWAYS = enum.auto()
    WHILE_WAITING = enum.auto()  # for other ranks
    AFTER_ERROR = enum.auto()  # The error passes through the `with` blocks that put things back.
    NEVER = enum.auto()


class LastStep(StepWatch):
    """The loop and the engine tell it what the main thread does. It keeps what is needed to go back, and no more.

    One rank's checkpoint stands for all, so the recipe's and the callbacks' state must be the same on all ranks. Each
    step compares a checksum of its changes. After a difference, only a comparison of the whole state ends the doubt.
    """

    current: "LastStep | None" = None  # while a loop runs

    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        loader: StepLoader,
        run: RunState,
        checkpointing: Checkpointing,
        hooks: UserHooks,
    ) -> None:
        self._recipe, self._engine, self._loader, self._run = recipe, engine, loader, run
        self._checkpointing, self._hooks, self._context = checkpointing, hooks, engine.context
        self._has_before_step, self._has_after_step = hooks.has("before_step"), hooks.has("after_step")
        # Otherwise the model's Python values must stay as they were when all state was last compared.
        self._follows_model = hooks.runs_between_steps or len(engine.phases) > 1
        self._optimizers = [each for phase in engine.phases.values() for each in phase.optimizer.members]
        self._sharded_by = _sharded_by(engine, self._optimizers)
        self.whole, self._why_not = Whole.NEVER, ""
        self._step = run.step
        self._rollback: Rollback | None = None  # from the end of the first step on
        self._may_differ, self._sent = True, 0
        self._digests: dict[str, int] = {}
        self._differing: list[str] = []  # at the last comparison
        self._compare_at, self._steps_between = 0, 1
        self._logged_at: int | None = None
        self._in_before_step = self._is_first_step = False
        has_peers_on_gpu = self._context.size > 1 and accelerator.is_gpu(self._context.device)
        self._passes_begin = accelerator.record_event(self._context.device) if has_peers_on_gpu else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the loop. After an error that a restart may cure, it saves before the error goes on."""
        run, log = self._run, self._run.log
        LastStep.current = self._engine.watch = self
        if run.rank and not self._engine.settings.compile:
            run.log = lambda name, value: setattr(self, "_logged_at", run.step)
        try:
            yield
        except (Refusal, TrainingError):
            raise
        except Exception:
            if self._context.heartbeat.begin_last_save():
                self.save(self.whole is not Whole.NEVER)
            raise
        finally:
            LastStep.current, self._engine.watch, run.log = None, StepWatch(), log

    # What the main thread does

    def before_first_step(self) -> None:
        """After a resume, the ranks compare their state now, so that they can save the first step without that."""
        if self._run.step and self._context.size > 1 and not self._has_after_step:
            self._mark()
            if self._rollback:
                self._compare()
                self._is_first_step = True

    def changing(self, why: str = _UPDATING) -> None:
        self.whole, self._why_not = Whole.NEVER, why

    def before_hooks(self) -> None:
        if self._rollback and self._has_before_step:
            self._note_changes_of_this_rank()
            self.whole, self._why_not, self._in_before_step = Whole.AFTER_ERROR, "before_step was running", True

    def around_hooks(self) -> AbstractContextManager[Any]:
        return self._rollback.writes if self._rollback and self._in_before_step else nullcontext()

    def before_phases(self, count: int) -> None:
        if self._rollback:
            self.changing()  # A scheduler may begin an epoch.
            self._rollback.before_phases(count)

    def after_hooks(self) -> None:
        if self._rollback and self._in_before_step:
            self._rollback.after_hook()
            self._own.update()
            self.whole, self._in_before_step = Whole.ALWAYS, False

    def before_passes(self) -> None:
        if self._rollback:
            self._rollback.before_passes()
            if self._passes_begin:
                self._passes_begin.record()
            self.whole = Whole.ALWAYS

    def before_update(self) -> None:
        self.changing()
        if self._rollback:
            self._rollback.before_update()

    def signature(self) -> int:
        """A checksum of this step's changes so far, for the step's all-reduce."""
        if self._rollback:
            self._note_changes_of_this_rank()
            if self._follows_model and not self._has_after_step and self._context.size > 1:
                self._rollback.model.update()
            self._sent = self._own.signature ^ self._rollback.model.signature
        return self._sent

    def _note_changes_of_this_rank(self) -> None:
        if self._own.update():
            self._own.sign(self._run.rank)
            self._follows_model |= self._context.size == 1

    def end_step(self, signatures: float) -> None:
        """Comes after the step's hooks. `signatures` is the sum that the step has agreed on. All ranks must call it."""
        run, context = self._run, self._context
        self._may_differ |= signatures != context.size * self._sent
        self._records_are_written = run.rank == 0
        is_first, self._is_first_step = self._is_first_step, False
        if is_first:  # It has made caches and the like, so all is looked at anew.
            self._rollback = None
        signature = self._mark()
        if self._has_after_step:
            stops, signatures = context.sum([run.stop_called, signature])
            run.stop_requested |= stops > 0
            self._may_differ |= signatures != context.size * signature
            self._records_are_written = True
        if (self._may_differ or is_first) and self._rollback and run.step >= self._compare_at:
            is_soon = run.step < self._compare_at + self._steps_between
            self._steps_between = 2 * self._steps_between if is_soon else 1
            self._compare_at = run.step + self._steps_between
            self._compare()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Goes around a validation, which changes the modes and may put other weights into the model."""
        if self._rollback:
            self._mark(follows_model=True)
        swaps = self._engine.settings.ema_decay is not None or any(hasattr(each, "eval") for each in self._optimizers)
        with self._only(Whole.AFTER_ERROR if swaps else Whole.WHILE_WAITING, "a validation was running"):
            yield
        self.changing("the hooks after a validation were cut off")

    def saving(self) -> AbstractContextManager[None]:
        return self._only(Whole.WHILE_WAITING, "a checkpoint was being saved")

    @contextmanager
    def _only(self, whole: Whole, why_not: str) -> Iterator[None]:
        before = self.whole
        if before is not Whole.NEVER:
            self.whole, self._why_not = whole, why_not
        yield
        self.whole = before

    def end_validation(self) -> None:
        """Comes after its hooks. All ranks must call it."""
        if self._rollback:
            self._may_differ = True
            self._mark(follows_model=True)
            self._compare()
            self._records_are_written = True

    def _mark(self, follows_model: bool = False) -> int:
        """The state is whole now. Returns the signature of the changes since the last mark."""
        run, engine = self._run, self._engine
        self.changing()
        self._step, self._epoch, self._stop_called = run.step, run.epoch, run.stop_called
        if self._sharded_by or engine.counter.find:
            return 0
        rollback = self._rollback or self._begin()
        self._follows_model |= engine.strategy.state.may_have_replaced
        self._restores_model = follows_model or self._follows_model
        self._own.update()
        self._own.mark()
        if self._restores_model:
            rollback.model.update()
            rollback.model.mark()
        signature = self._own.signature ^ rollback.model.signature
        self._own.signature = rollback.model.signature = 0
        rollback.mark(self._restores_model)
        self._generators = self._hooks.kept.generator_states
        self.whole = Whole.ALWAYS
        return signature

    def _begin(self) -> Rollback:
        engine, owners = self._engine, {"recipe": self._recipe, **self._run.callbacks}
        data = self._hooks.kept.data
        schedulers = [each for schedule in engine.schedules for each in schedule.schedulers]
        self._rollback = Rollback(engine, [*data, *schedulers, *owners.values()], self._has_before_step)
        of_model = [*engine.model.modules(), *engine.model.parameters(), *engine.model.buffers()]
        roots = owners | {each["__name__"]: each for each in map(_saved_globals, owners.values()) if each}
        self._own = Snapshot(roots, [*data, *schedulers, *self._optimizers, *of_model])
        return self._rollback

    def _compare(self) -> None:
        if self._context.size > 1 or not self._follows_model:
            with self.saving():
                self._digests = self._digests_now()
                ranks = self._context.gather(self._digests)
            self._differing = _differences(ranks)
            self._may_differ = not all(ranks) or bool(self._differing)
        else:
            self._may_differ = False

    def _digests_now(self) -> dict[str, int]:
        """Of what each rank saves for itself, by name. Empty if that cannot be saved, which the next save reports."""
        self._engine.runner.python_calls += 1
        with suppress(Exception):
            entries = self._checkpointing.entries()
            parts = {
                "the recipe's state_dict": [entries["recipe"]],
                "a callback's state_dict": [entries.get("callbacks")],
            }
            for label, change in entries[VALUES]["changes"].items():
                parts.setdefault(label.rpartition(" ")[0], []).append(change)
            for name, lost in entries[VALUES]["lost"].items():
                parts.setdefault(name, []).append(lost)
            return {name: _digest(part) for name, part in parts.items()}
        return {}

    # After a fault

    def save(self, is_whole: bool) -> None:
        """Saves the step unless another rank does, and leaves the result in the heartbeat. Training cannot go on."""
        context, step, failed_step = self._context, self._step, self._run.step
        status = context.heartbeat.status
        try:
            with context.heartbeat.long_timeout():
                if self._sharded_by and step != self._checkpointing.latest_step and step:
                    raise CannotUndo(f"{self._sharded_by} gives each rank only a part of the state")
                if self._rollback and not self._is_on_disk():
                    if not is_whole:
                        raise CannotUndo(self._why_not)
                    with _one_rank_at_a_time(context.size, context.timeout):
                        if not self._is_on_disk():
                            self._save_alone()
                    status.saved_step = step
        except Exception as error:
            why = str(error) if isinstance(error, CannotUndo) else f"that failed with {type(error).__name__}: {error}"
            status.why_not_saved = why.partition("\n")[0].rstrip(".").encode()[:400]
        finally:
            self._run.step = failed_step
            context.heartbeat.end_last_save()

    def _is_on_disk(self) -> bool:
        return max(list_checkpoints(self._run.run_dir / files.CHECKPOINTS), default=0) >= self._step

    def _save_alone(self) -> None:
        assert self._rollback is not None
        run, context = self._run, self._context
        if self._may_differ:
            names = f" ({first_names(self._differing)})" if self._differing else ""
            raise CannotUndo(f"the recipe or a callback has state that may differ between the ranks{names}")
        if (loader := self._loader.state_after(self._step)) is None:
            raise CannotUndo("the position in the data is known only with the state of each rank's dataset")
        if self._engine.runner.is_running and may_write_through_data(self._recipe, self._engine.model):
            raise CannotUndo("a pass was cut off, and its code changes tensors through .data")
        if self._follows_model and (name := unfollowed_state([self._recipe, *run.callbacks.values()])):
            raise CannotUndo(f"state_dict reads {name} from a closure, where it may have changed")
        self._require_records()
        self._wait_for_gpu()
        with accelerator.on_new_stream(context.device), context.as_only_rank():
            self._rollback.restore(self._in_before_step)
            self._own.restore(self._has_before_step)
            if self._restores_model:
                self._rollback.model.restore(self._has_before_step)
            self._hooks.kept.generator_states = self._generators
            run.step, run.epoch, stopped = self._step, self._epoch, run.stop_requested
            if not self._follows_model and (changed := _differences([self._digests, self._digests_now()])):
                raise CannotUndo(f"the loss has changed state of the recipe or the model ({first_names(changed)})")
            run.stop_requested = stopped or self._stop_called
            self._checkpointing.save_alone(loader)

    def _require_records(self) -> None:
        """Only rank 0 writes these. A resume adds the step's line of metrics.jsonl if that is missing."""
        folder, best = self._run.run_dir, self._run.loop.best_step
        if files.is_node_folder(folder):
            raise CannotUndo("the ranks that have it cannot see the run folder")
        may_have_logged = self._logged_at == self._step if self._logged_at else (folder / files.LOGGED).exists()
        if may_have_logged and not self._records_are_written and _last_step_in(folder / files.LOGGED) != self._step:
            raise CannotUndo("rank 0 may not have written its values of progress.log()")
        if self._run.spiked and not self._records_are_written:
            raise CannotUndo("rank 0 may not have recorded its loss spike")
        if best not in (None, self._step, step_of_best(folder), *list_checkpoints(folder / files.CHECKPOINTS)):
            raise CannotUndo(f"the best weights, those of step {best}, were not written yet")

    def _wait_for_gpu(self) -> None:
        """Until the GPU is idle, or stands in a collective of the failed step. That must come after the last update."""
        if not accelerator.is_gpu(self._context.device):
            return
        accelerator.set_device(self._context.device)
        status, deadline = self._context.heartbeat.status, time.monotonic() + _GPU_SECONDS
        end = accelerator.record_event(self._context.device)
        while not end.query() and status.waiting_on_device != 1 and time.monotonic() < deadline:
            time.sleep(0.005)
        in_failed_step = self._passes_begin and self._rollback and self._rollback.passes_have_begun
        if not (end.query() or (in_failed_step and self._passes_begin and self._passes_begin.query())):
            raise CannotUndo("the GPU has not finished its update")


def _digest(state: Any) -> int:
    tensors, metadata = encode(state)
    return zlib.crc32(json.dumps([metadata, [fingerprint(each).item() for each in tensors.values()]]).encode())


def _differences(digests: list[dict[str, int]]) -> list[str]:
    return sorted({name for each in digests for name, _ in each.items() ^ digests[0].items()})


def _saved_globals(owner: Any) -> dict[str, Any] | None:
    """The global variables of its own `state_dict`, if that reads one."""
    if not inspect.isfunction(function := type(owner).state_dict):
        return None
    values = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
    return None if all(callable(each) or inspect.ismodule(each) for each in values) else function.__globals__


def _sharded_by(engine: Engine, optimizers: list[torch.optim.Optimizer]) -> str | None:
    if engine.sharded:
        return "shard_model"
    if any(phase.optimizer.parallel.shard is not None for phase in engine.phases.values()):
        return "shard_optimizer (the default on CPU slots without max_restarts)"
    return next((type(each).__name__ for each in optimizers if hasattr(each, "consolidate_state_dict")), None)


@contextmanager
def _one_rank_at_a_time(ranks: int, seconds: float) -> Iterator[None]:
    world: Any = dist.group.WORLD
    # The main thread may be inside a call to the store, so this has a connection of its own.
    store = world.get_group_store().clone() if ranks > 1 else dist.HashStore()
    turn, deadline = store.add("last step/begun", 1), time.monotonic() + seconds
    while store.add("last step/ended", 0) < turn - 1 and time.monotonic() < deadline:
        time.sleep(0.002)
    try:
        yield
    finally:
        store.add("last step/ended", 1)


def _last_step_in(path: Path) -> int | None:
    from launcher.reporting.records import read_records  # A start does not need it.

    return next((record.get("step") for record in reversed(read_records(path))), None)
