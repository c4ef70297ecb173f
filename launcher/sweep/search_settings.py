"""`hydra.sweeper.*` for `hydra/sweeper=optuna`."""

from dataclasses import dataclass, fields
from importlib import metadata
from typing import Any

from omegaconf import OmegaConf

from launcher.config.compose.composer import hydra_errors
from launcher.config.compose.sweep import MAX_JOBS, HydraSweep
from launcher.config.schema import show
from launcher.config.setting import whole_number
from launcher.errors import nearest, refusal

_OLDEST_OPTUNA = 4
_COUNT = whole_number(1, MAX_JOBS)
# Keys of Hydra's plugin that are refused, each with the reason and the fix.
_REFUSED = {
    "search_space": ("It is not read.", "Give the ranges in hydra.sweeper.params, as in optimizer.lr: interval(0,1)."),
    "max_failure_rate": ("A failed trial counts as the worst result, and never ends the search.", "Remove it."),
}


@dataclass(frozen=True)
class SearchSettings:
    """The sweeper's settings. `sampler`, and perhaps `storage`, are sections with a `_target_`."""

    sampler: dict[str, Any]
    n_trials: int
    n_jobs: int | None = None
    storage: Any = None
    study_name: str | None = None
    custom_search_space: str | None = None


def read_search_settings(hydra: HydraSweep) -> SearchSettings:
    with hydra_errors():
        given: Any = OmegaConf.to_container(hydra.config.hydra.sweeper, resolve=True)
    known = [item.name for item in fields(SearchSettings)]
    for key, (why, fix) in _REFUSED.items():
        if given.pop(key, None) is not None:
            raise refusal(f"hydra.sweeper.{key}", why, fix)
    for key in given.keys() - {*known, "_target_", "params", "direction"}:
        guess = nearest(key, [*known, "params", "direction"])
        raise refusal(
            f"hydra.sweeper.{key}", "There is no such key.", f"Did you mean {guess}?" if guess else "Remove it."
        )
    values = {key: given.get(key) for key in known}

    def require(key: str, is_valid: Any, allowed: str, example: str) -> None:
        if not is_valid:
            what = f"hydra.sweeper.{key}"
            raise refusal(f"{what}={show(values[key])}", f"It must be {allowed}.", f"For example, use {example}.")

    for key in ("n_trials", "n_jobs"):
        # `${oc.env:N}` gives text.
        values[key] = int(values[key]) if str(values[key]).isdecimal() else values[key]
        is_valid = _COUNT.accepts(values[key]) or (key, values[key]) == ("n_jobs", None)
        require(key, is_valid, _COUNT.description, f"hydra.sweeper.{key}=8")
    target = isinstance(values["sampler"], dict) and values["sampler"].get("_target_")
    require("sampler", target, "a section with a _target_", "hydra/sweeper/sampler=random")
    if str(target).endswith(".MOTPESampler"):
        fix = "Use hydra/sweeper/sampler=tpe, whose _target_ is optuna.samplers.TPESampler."
        raise refusal("the sampler motpe", "Optuna has merged it into tpe.", fix)
    return SearchSettings(**values)


def require_optuna() -> None:
    fix = f"Run: pip install --upgrade 'optuna>={_OLDEST_OPTUNA}'"
    try:
        version = metadata.version("optuna")
    except metadata.PackageNotFoundError:
        raise refusal("hydra/sweeper=optuna", "Optuna is not installed.", fix) from None
    if int(version.partition(".")[0]) < _OLDEST_OPTUNA:
        why = (
            f"A search needs Optuna {_OLDEST_OPTUNA} or later, and {version} is installed. "
            "It no longer needs hydra-optuna-sweeper, which requires the old Optuna."
        )
        raise refusal("hydra/sweeper=optuna", why, fix.replace("Run: ", "Run: pip uninstall hydra-optuna-sweeper; "))
