"""Building a phase's schedule from the config, and refusing now what would fail later in the run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from launcher.checkpoint.serialization import encode
from launcher.checks.same_arguments import check_against_defaults
from launcher.config.period import parse_period, parse_share
from launcher.config.schema import Config, Scheduler
from launcher.errors import TrainingError, refusal
from launcher.optim.built_in_schedules import ScheduleLength, built_in_scheduler
from launcher.optim.schedule import Schedule
from launcher.optim.scheduler_arguments import NamedScheduler
from launcher.parallel.optimizer_list import members_of


def check_scheduler(config: Config) -> None:
    """The checks that need the scheduler's class, and no optimizer."""
    if isinstance(config.scheduler, dict):
        check_against_defaults(config, "scheduler", NamedScheduler(config).function)


def needs_length(config: Config) -> bool:
    """Whether the rates depend on the length of the run."""
    if isinstance(config.scheduler, dict):
        return NamedScheduler(config).needs_length
    return decays(config) or parse_share(config.scheduler.warmup_steps) is not None


def decays(config: Config) -> bool:
    """Whether the scheduler stops at the end of the schedule's length."""
    if isinstance(config.scheduler, dict):
        return NamedScheduler(config).gets_length
    return config.scheduler.name in ("cosine", "linear")


def build_schedule(
    optimizer: Optimizer, config: Config, length: ScheduleLength, has_validation: bool, say: Callable[[str], None]
) -> Schedule | None:
    """Each optimizer of a list gets a scheduler of its own. None for a constant rate, which is then never touched."""
    if isinstance(config.scheduler, Scheduler):
        return _build_built_in(optimizer, config.scheduler, length)
    named = NamedScheduler(config)
    what, call = f"scheduler={named.target}", named.call_for(length)
    if call.warmup:
        _require_rates(optimizer, "scheduler.warmup_steps")
    schedulers = [named.build(member, call) for member in members_of(optimizer)]
    # OneCycleLR raises after its `total_steps`, also if the user gave those in another way.
    end = call.length or (getattr(schedulers[0], "total_steps", None) if "epochs" in call.arguments else None)
    schedule = Schedule(
        optimizer, schedulers, by_epoch=named.by_epoch, warmup=call.warmup, length=end, objective=config.objective
    )
    _check_timm(what, schedulers[0], named.by_epoch)
    _check_state(what, schedule)
    name = getattr(named.function, "__name__", named.target)
    moment = "each epoch" if named.by_epoch else "each update"
    if schedule.follows_objective:
        _check_plateau(what, schedulers[0], config, has_validation, say)
        moment = f"each validation (validate.every={config.validate.every}), with its {config.objective.metric}"
    chosen = ", ".join(f"{key}={value}" for key, value in call.chosen.items())
    say(f"{name} is stepped after {moment}." + (f" The launcher gives it {chosen}." if chosen else ""))
    return schedule


def _build_built_in(optimizer: Optimizer, settings: Scheduler, length: ScheduleLength) -> Schedule | None:
    if settings.name == "constant" and not settings.warmup_steps:
        return None
    _require_rates(optimizer, f"scheduler={settings.name}" if settings.name != "constant" else "scheduler.warmup_steps")
    schedulers = [built_in_scheduler(member, settings, length) for member in members_of(optimizer)]
    by_epoch = settings.interval == "epoch"
    return Schedule(optimizer, schedulers, by_epoch=by_epoch, warmup=length.warmup(settings) if by_epoch else 0)


def _require_rates(optimizer: Optimizer, what: str) -> None:
    for member in members_of(optimizer):
        if any(group.get("lr") is None for group in member.param_groups):
            name = type(member).__name__
            why = f"A schedule scales the learning rate, and this {name} has none: it chooses its own."
            fix = "Use scheduler=constant scheduler.warmup_steps=0, or set the optimizer up with a fixed optimizer.lr."
            raise refusal(what, why, fix)


def _check_timm(what: str, scheduler: Any, by_epoch: bool) -> None:
    """A scheduler of timm's that is stepped in the wrong way does nothing."""
    if hasattr(scheduler, "step_update") and "Plateau" in type(scheduler).__name__:
        why = "Its state_dict() lacks the count of its patience, so a resumed run would get other rates."
        raise refusal(what, why, "Use scheduler=plateau.")
    if getattr(scheduler, "t_in_epochs", by_epoch) != by_epoch:
        interval = "step" if by_epoch else "epoch"
        why = f"It has t_in_epochs={not by_epoch}, so it changes the rate only once per {interval}."
        raise refusal(what, why, f"Use scheduler.interval={interval}, or build it with t_in_epochs={by_epoch}.")


def _check_state(what: str, schedule: Schedule) -> None:
    for method in ("state_dict", "load_state_dict"):
        if not hasattr(schedule.schedulers[0], method):
            why = f"It has no {method}(), so a resumed run would start the schedule again."
            raise refusal(what, why, "Define it, or derive the class from torch.optim.lr_scheduler.LRScheduler.")
    try:
        encode(schedule.state_dict())
    except TrainingError as error:
        why, _, fix = str(error).partition("\n  ")
        raise refusal(what, why, fix) from None


def _check_plateau(what: str, scheduler: Any, config: Config, has_validation: bool, say: Callable[[str], None]) -> None:
    objective, every = config.objective, config.validate.every
    if not has_validation:
        why = 'It follows the objective of each validation, and dataset("validation") returned None.'
        raise refusal(what, why, "Return a dataset there, or use a schedule by steps, such as scheduler=cosine.")
    if every is None:
        why = "It follows the objective of each validation, and this run validates only at its end."
        raise refusal(what, why, "Add validate.every=1epochs, or another period.")
    if (mode := getattr(scheduler, "mode", None)) in ("min", "max") and mode != objective.mode:
        why = f"It has mode={mode}, and it gets {objective.metric}, which has objective.mode={objective.mode}."
        raise refusal(what, why, f"Use scheduler.mode={objective.mode}, or change objective.metric and objective.mode.")
    if (period := parse_period(every)) and period.unit == "seconds":
        say(
            f"With validate.every={every}, the learning rate depends on how fast the run is, and so on its slots. "
            "Validate by steps or epochs to get the same run everywhere."
        )
