"""The built-in loop: steps, and between them records, validation, checkpoints and the decision to stop."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from launcher.checkpoint.manager import Checkpoints
from launcher.checkpoint.serialization import write_tensors
from launcher.config.period import parse_period
from launcher.config.schema import Config
from launcher.data.loader import Position, Step
from launcher.distributed.context import Context
from launcher.errors import TrainingError, nearest
from launcher.lifetime import STOP_SIGNALS
from launcher.runs import folder as files
from launcher.runs.checkpoints import describe_file
from launcher.runs.folder import JsonLinesWriter, Record
from launcher.runs.resume import saved_form
from launcher.training.assembly import Assembly
from launcher.training.evaluate import validate
from launcher.training.recipe import Recipe
from launcher.training.step import StepResult
from launcher.training.timing import Stopwatch, tracing

_TIMING_SECONDS = 1.0


@dataclass
class LoopState:
    """What the loop itself must remember through a checkpoint."""

    schedule_steps: int | None = None
    skipped: int = 0
    last_step: Record | None = None
    validation: Record | None = None
    validation_owed: bool = False
    objective: Record | None = None
    best: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0


class Timer:
    """One of the `every` settings. Only rank 0's clock counts, so that all ranks decide alike."""

    def __init__(self, every: int | str | None) -> None:
        self._period = None if every is None else parse_period(every)
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def has_run_out(self) -> bool:
        period = self._period
        return period is not None and period.unit == "seconds" and time.monotonic() - self._since >= period.amount

    def is_due(self, before: Position, after: Position, ran_out: float) -> bool:
        if self._period is None or self._period.unit == "seconds":
            return ran_out > 0
        field = "epoch" if self._period.unit == "epochs" else self._period.unit
        return getattr(after, field) // self._period.amount > getattr(before, field) // self._period.amount


def run_recipe(recipe: Recipe, config: Config, context: Context) -> Record:
    """Trains in `config.run_dir`, from its latest checkpoint if it has one. Returns the fields of its summary."""
    with ExitStack() as stack:
        with context.heartbeat.long_timeout():
            loop = Loop(recipe, config, context, stack)
        return loop.run()


class Loop:
    def __init__(self, recipe: Recipe, config: Config, context: Context, stack: ExitStack) -> None:
        self._context, self._folder = context, Path(str(config.run_dir))
        self._checkpoints = Checkpoints(self._folder / files.CHECKPOINTS, context, config.checkpoint.keep)
        saved = self._checkpoints.read_latest(print)
        self._standing = standing = LoopState(**saved.own["loop"]) if saved else LoopState()
        if standing.objective != asdict(config.objective):
            standing.objective = asdict(config.objective)
            standing.best, standing.best_step, standing.validations_since_best = None, None, 0
        if saved and config.micro_batch_size is None:
            config = replace(config, micro_batch_size=saved.own["loader"]["micro_batch_size"])
        self._job = job = Assembly(recipe, config, context, saved is not None, standing.schedule_steps)
        stack.callback(job.replica.close)
        standing.schedule_steps = job.schedule_steps
        if saved:
            saved.restore(job.replica, job.loader)
            if saved.own["recipe"]:
                recipe.load_state_dict(saved.own["recipe"])
            if config.micro_batch_size == "auto":
                job.resize(saved.own["loader"]["micro_batch_size"])
        self._config = job.config
        if job.schedule_steps != job.loader.total_steps and config.scheduler.name in ("cosine", "linear"):
            self._config = replace(job.config, scheduler=replace(config.scheduler, total_steps=job.schedule_steps))
        self._config_text = saved_form(self._config) if context.rank == 0 else ""

        # Nothing in the folder changes until every rank has come this far without a refusal.
        context.sum([0.0])
        self._metrics = self._timing = None
        if context.rank == 0:
            self._open_records()
            self._metrics, self._timing = (
                JsonLinesWriter(self._folder / name) for name in (files.METRICS, files.TIMING)
            )
            stack.callback(self._metrics.close)
            stack.callback(self._timing.close)
        self._after_step: Callable[[], None] = lambda: None
        if config.profile:
            left = job.loader.total_steps and job.loader.total_steps - self._step
            self._after_step = stack.enter_context(tracing(self._folder / "profile", context.rank, left))
        self._stopwatch = Stopwatch(context)
        self._validate_timer, self._save_timer = Timer(config.validate.every), Timer(config.checkpoint.every)

    @property
    def _step(self) -> int:
        return self._job.loader._position.steps

    @property
    def _is_validated(self) -> bool:
        return self._standing.validation is not None and self._standing.validation["step"] == self._step

    @property
    def _has_lost_patience(self) -> bool:
        return self._standing.validations_since_best >= (self._config.early_stop.patience or math.inf)

    def run(self) -> Record:
        self._context.heartbeat.status.training = 1
        signal = self._validate(scheduled=True) if self._standing.validation_owed else 0
        signal = signal or self._train()
        self._add_timing()
        if not signal and not self._is_validated:
            signal = self._validate(scheduled=False)
        # The weights go first, so that they are there even if the checkpoint cannot be written.
        final = None if signal else self._write_model()
        self._save()
        self._checkpoints.wait()
        if final:
            self._export()
        return self._summary() | (final or {"status": "stopped", "signal": signal})

    def _train(self) -> int:
        """Runs to the end, or until a stop signal, whose number it returns."""
        job, signal, reserved = self._job, 0, self._config.checkpoint.every is None
        # Finding its place again may take a stream much longer than a step.
        with self._context.heartbeat.long_timeout() if self._step else ExitStack():
            before = job.loader._position
            step = None if self._has_lost_patience else job.next_step()
        while step is not None:
            self._stopwatch.loaded()
            step, results, (*signals, timing, validation, saving) = job.train(step, self._riders)
            self._stopwatch.computed(sum(batch.examples for batch in step._batches))
            self._record(step, results)
            job.check_skips(step, results)
            self._checkpoints.check()
            self._after_step()
            if not (reserved or any(result.skipped for result in results.values())):
                self._checkpoints.reserve(job.replica)
                reserved = True
            if timing or step.number == 1:
                self._add_timing()

            after, signal = job.loader._position, _first_signal(signals)
            last = job.loader._is_done()
            if job.validation is not None and self._validate_timer.is_due(before, after, validation):
                self._standing.validation_owed = True
                signal = signal or self._validate(scheduled=True)
            if signal or last or self._has_lost_patience:
                break
            if self._standing.best_step == step.number or self._save_timer.is_due(before, after, saving):
                self._save()
            before, step = after, job.next_step()
        if self._has_lost_patience and self._context.rank == 0:
            print(f"Stopping early: {self._config.objective.metric} was best at step {self._standing.best_step}.")
        return signal

    def _riders(self) -> list[float]:
        pending = self._context.heartbeat.stop_signal
        clocks = (
            self._stopwatch.seconds >= _TIMING_SECONDS,
            self._validate_timer.has_run_out(),
            self._save_timer.has_run_out(),
        )
        return [*(pending == number for number in STOP_SIGNALS), *(due and self._context.rank == 0 for due in clocks)]

    def _record(self, step: Step, results: dict[str, StepResult]) -> None:
        fields = {name: _fields(result) for name, result in results.items()}
        record = {
            "kind": "train",
            "step": step.number,
            "batches": self._job.loader._position.batches,
            "epoch": step.epoch,
        }
        record |= next(iter(fields.values()))
        if len(self._job.phases) > 1:
            record |= {"skipped": any(result.skipped for result in results.values()), "phases": fields}
        self._standing.skipped += bool(record["skipped"])
        self._standing.last_step = record
        if self._metrics:
            self._metrics.add(record)

    def _add_timing(self) -> None:
        record = self._stopwatch.collect(self._step)
        if record and self._timing:
            self._timing.add(record)

    def _validate(self, scheduled: bool) -> int:
        """Returns the number of a stop signal that cut it short, else 0."""
        job, standing, objective = self._job, self._standing, self._config.objective
        if job.validation is None:
            return 0
        means = validate(job.replica, job.validation, job.validation_loss, job.recipe)
        self._validate_timer.restart()
        self._stopwatch.restart()
        if means is None:
            return _first_signal(self._context.sum(self._riders()))
        if objective.metric not in means and means["count"]:
            self._save()
            self._checkpoints.wait()
            guess = nearest(objective.metric, means)
            raise TrainingError(
                f"objective.metric={objective.metric}, but validation gives only {', '.join(means)}.\n"
                f"  Step {self._step} is saved. Resume with objective.metric={guess or 'loss'}."
            )
        standing.validation, standing.validation_owed = {"kind": "validation", "step": self._step, **means}, False
        value = means.get(objective.metric)
        if value is not None and math.isfinite(value) and objective.prefers(value, standing.best):
            standing.best, standing.best_step, standing.validations_since_best = value, self._step, 0
        elif scheduled:
            standing.validations_since_best += 1
        if self._metrics:
            self._metrics.add(standing.validation)
        return 0

    def _save(self) -> None:
        job, standing = self._job, self._standing
        self._checkpoints.save(
            job.replica,
            job.loader,
            lambda: {"loop": asdict(standing), "recipe": job.recipe.state_dict()},
            standing.best_step,
            self._config_text,
            [self._folder / files.METRICS],
        )
        self._save_timer.restart()
        self._stopwatch.restart()

    def _write_model(self) -> Record:
        replica, path = self._job.replica, self._folder / files.MODEL

        def write() -> str:
            copies = {
                name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
            }
            with files.replacing(path) as partial:
                write_tensors(partial, copies, {"format": "pt"})
            return describe_file(path)["sha256"]

        with self._context.heartbeat.long_timeout():
            tensors, _ = replica.weights.state(replica.averages())
            replica.weights.compare_ranks(tensors, self._step)
            return {"status": "completed", "checksum": self._context.run_on_rank_0(write)}

    def _export(self) -> None:
        replica = self._job.replica

        def export() -> None:
            replica.close()
            replica.weights.widen(replica.weights.state(replica.averages())[0])
            self._job.recipe.export(replica.model.eval(), self._folder)

        with self._context.heartbeat.long_timeout():
            self._context.run_on_rank_0(export)

    def _open_records(self) -> None:
        config, job = self._config, self._job
        files.cut_records(self._folder, self._step, self._is_validated)
        files.write_text(self._folder / files.CONFIG, self._config_text)
        (self._folder / files.SUMMARY).unlink(missing_ok=True)
        sizes = {"effective_batch": config.effective_batch, "micro_batch_size": job.micro_batch_size}
        exchange = next(iter(job.replica.learners.values())).exchange.name
        files.add_event(
            self._folder,
            "start",
            step=self._step,
            validated=self._is_validated,
            **self._place(),
            **sizes,
            total_steps=job.loader.total_steps,
            exchange=exchange,
        )

    def _place(self) -> Record:
        dtype = self._job.replica.rig.precision.dtype_name
        return {"world_size": self._context.size, "device": self._context.device.type, "dtype": dtype}

    def _summary(self) -> Record:
        standing = self._standing
        from_training = (standing.last_step or {}).get(self._config.objective.metric)
        return self._place() | {
            "batches": self._job.loader._position.batches,
            "steps": self._step,
            "skipped": standing.skipped,
            "loss_scale": next(iter(self._job.replica.learners.values())).scale.value,
            "validation": standing.validation,
            "objective": from_training if self._job.validation is None else standing.best,
        }


def _first_signal(counts: list[float]) -> int:
    return next((int(number) for number, count in zip(STOP_SIGNALS, counts, strict=False) if count), 0)


def _fields(result: StepResult) -> dict[str, Any]:
    fields = {key: getattr(result, key) for key in ("loss", "count", "lr", "grad_norm", "loss_scale", "skipped")}
    return fields | result.metrics | ({"overflow": result.overflow} if result.overflow else {})
