"""The settings that a resume changes: finding them, making them take effect, and naming them.

They are found against the checkpoint's own config. So a restart from an earlier checkpoint makes them again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from launcher.api.progress import current_run
from launcher.api.run_state import LoopState
from launcher.build.schedule import decays, needs_length
from launcher.checkpoint.loaded import LoadedCheckpoint
from launcher.checks.same_arguments import defaults_of
from launcher.config.classes import optimizer_class
from launcher.config.period import parse_duration
from launcher.config.schema import Config, Scheduler, show
from launcher.data.batch_sizes import EARLIER_BATCHES
from launcher.data.step_loader import StepLoader
from launcher.distributed.context import Context
from launcher.engine.engine import Engine
from launcher.errors import refusal
from launcher.optim.built_in_schedules import schedule_length
from launcher.optim.new_settings import Changes, cannot_change, groups_following, keeping_new_settings
from launcher.runs.resume import is_recorded_change, read_config

_LENGTH = "scheduler.total_steps"
_BATCH_KEYS = ("global_batch_size", "aggregation_frequency")


def earlier_config_of(saved: LoadedCheckpoint, config: Config, context: Context) -> Config:
    """The checkpoint's config. If the batch has changed, this notes that in the loader's state, for building it."""
    earlier, loader = context.run_on_rank_0(lambda: read_config(saved.path)), saved.own["loader"]
    if any(getattr(earlier, key) != getattr(config, key) for key in _BATCH_KEYS):
        loader.setdefault(EARLIER_BATCHES, []).append({"until": loader["position"], "size": earlier.global_batch_size})
    return earlier


@contextmanager
def changing(
    earlier: Config, config: Config, engine: Engine, loader: StepLoader, saved: LoadedCheckpoint
) -> Iterator[None]:
    """Goes around the loading of `saved` into the loader and the engine. Sets the run's `changes`."""
    state = LoopState(**saved.own["loop"])
    steps = schedule_length(config.schedule, state.schedule_steps, loader.total_steps)
    arguments = _changed_arguments(earlier, config)
    changes = {f"optimizer.{name}": values for name, values in arguments.items()}
    changes |= {key: (getattr(earlier, key), getattr(config, key)) for key in ("clip_norm", *_BATCH_KEYS)}
    changes |= {_LENGTH: (state.schedule_steps, steps)} if config.schedule.total_steps else {}
    changes = {key: (old, new) for key, (old, new) in changes.items() if old != new}
    if _LENGTH in changes and not needs_length(config):
        raise cannot_change(_LENGTH, "This scheduler does not get the run's length from it, so it has no effect.")
    optimizers = [phase.optimizer for phase in engine.phases.values()]
    groups, notes = sum(len(each.optimizer.param_groups) for each in optimizers), {}
    for name in arguments:
        following = sum(len(groups_following(each.optimizer, name)) for each in optimizers)
        if not following:
            why = "No parameter group gets it from the config: the recipe or the optimizer sets its own value."
            raise cannot_change(f"optimizer.{name}", why)
        if following < groups:
            notes[f"optimizer.{name}"] = f" {groups - following} of the {groups} parameter groups keep their own value."
    with ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(keeping_new_settings(each.optimizer, each.scheduler, arguments, _LENGTH in changes))
        yield
    if changes and (limit := _reached_limit(config, loader, state, saved.own.get("seconds", 0.0))):
        why = f"The run has ended at step {saved.step}, so no step would be trained with it."
        fix = f"Also raise {limit}, or start a new run in another run_dir."
        raise refusal(f"resuming with another {next(iter(changes))}", why, fix)
    if steps and decays(config):
        _require_schedule_to_fit(earlier, config, changes, engine, loader, steps)
    if engine.schedules and (key := next((key for key in ("optimizer.lr", _LENGTH) if key in changes), None)):
        notes[key] = f"{notes.get(key, '')} With the schedule, the rate is now {optimizers[0].lr or 0:.4g}."
    if config.validate.batches:
        notes["global_batch_size"] = " validate.batches counts batches of the new size, and so covers other examples."
    for key, (old, new) in changes.items():
        reason = f"After step {saved.step}, {key} changes from {show(old)} to {show(new)}.{notes.get(key, '')}"
        current_run().changes.append({"step": saved.step, "key": key, "old": old, "new": new, "reason": reason})


def _changed_arguments(earlier: Config, config: Config) -> Changes:
    """Of the optimizer. An argument that a config does not give has its default."""
    if earlier.optimizer == config.optimizer:
        return {}
    defaults = defaults_of(optimizer_class(config))
    before, now = defaults | earlier.optimizer, defaults | config.optimizer
    pairs = {name: (before.get(name), now.get(name)) for name in before | now}
    return {
        name: (old, new)
        for name, (old, new) in pairs.items()
        if old != new and is_recorded_change(f"optimizer.{name}", old, new)
    }


def _reached_limit(config: Config, loader: StepLoader, state: LoopState, seconds: float) -> str | None:
    if loader.is_done:
        return "max_length"
    if config.early_stop.patience and state.validations_since_best >= config.early_stop.patience:
        return "early_stop.patience"
    return "max_time" if config.max_time and seconds >= (parse_duration(config.max_time) or 0) else None


def _require_schedule_to_fit(
    earlier: Config, config: Config, changes: Changes, engine: Engine, loader: StepLoader, steps: int
) -> None:
    """Refuses a change that would train past the end of the schedule's `steps`, if the rate is 0 there."""
    total, done, schedule = loader.total_steps, loader.position.steps, config.schedule
    has_new_batch = any(key in changes for key in _BATCH_KEYS)
    is_same_length = (earlier.max_length, earlier.max_time) == (config.max_length, config.max_time)
    if loader.is_done or (is_same_length and not has_new_batch and _LENGTH not in changes):
        return
    fix = f"Add {_LENGTH}={total or 'N'}, and the rate follows a schedule of that length from here on."
    if has_new_batch and schedule.interval == "epoch" and total != steps:
        why = f"The schedule's epochs had {steps} steps, and with the new batch the run has {total}."
        raise refusal(f"resuming with {_LENGTH}={steps}", why, fix)
    if (total or done + 1) > steps and _ends_at_zero(config, engine):
        why = f"The schedule ends at step {steps}, so the steps after that would run at a rate of 0, or close to it."
        raise refusal(f"resuming past {_LENGTH}={steps}", why, fix)


def _ends_at_zero(config: Config, engine: Engine) -> bool:
    if isinstance(config.scheduler, Scheduler):
        return not config.scheduler.min_lr
    return any(schedule.ends_at_zero() for schedule in engine.schedules)
