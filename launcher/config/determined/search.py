"""The sweep that matches a Determined file's `searcher`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, Quote, QuotedString

from launcher.config.schema import show
from launcher.config.tree.layers import Tree
from launcher.errors import refusal

# Determined's defaults
_DIVISOR, _MAX_RUNGS = 4, 5
_PRUNING_SEARCHERS = ("adaptive", "adaptive_simple", "adaptive_asha", "async_halving", "sync_halving")
_DEFAULT_TRIALS = 16
_MAX_GRID_POINTS = 10_000


@dataclass(frozen=True)
class DeterminedSearch:
    """`ranges` has the hyperparameters that are no constants, by our keys. The other two have our settings."""

    path: Path
    is_grid: bool
    ranges: dict[str, Tree]
    sweeper: dict[str, Any]
    pruning: dict[str, Any]

    def overrides(self, typed: Sequence[Override], has_sweeper: bool = False) -> list[str]:
        """What makes the `typed` overrides this search. They win, so there is nothing if they fix all its keys.

        With `has_sweeper`, the user has chosen a sweeper that searches, perhaps in a file.
        """
        given = {item.key_or_group: item for item in typed}
        ranges = [f"{key}={self._range(key)}" for key in self.ranges if key not in given]
        if not ranges and not any(given[key].is_sweep_override() for key in self.ranges):
            return []
        sweeper = given["hydra/sweeper"].value() if "hydra/sweeper" in given else None
        settings = dict(self.sweeper) if sweeper == "optuna" or not (sweeper or has_sweeper) else {}
        if sweeper or "hydra.sweeper.sampler._target_" in given:
            settings.pop("hydra/sweeper/sampler", None)
        if "hydra/launcher" in given:
            settings.pop("hydra.launcher.max_jobs", None)
        if "prune" not in given or given["prune"].value() == "asha":
            settings |= self.pruning
        return [*(f"{key}={value}" for key, value in settings.items() if key not in given), *ranges]

    def _range(self, key: str) -> str:
        try:
            return _space(self.ranges[key], self.is_grid)
        except (KeyError, TypeError, ValueError, ArithmeticError):
            fix = "Give it a type of const, categorical, int, double or log, with that type's fields."
            raise refusal(f"the hyperparameter for {key} in {self.path}", "Its range cannot be read.", fix) from None


def read_search(
    path: Path, ranges: dict[str, Tree], unread: dict[str, Any], length: int | None, seed: Any, notes: list[str]
) -> DeterminedSearch:
    """Takes the searcher's keys out of `unread`. `length` is that of one trial, in the file's unit."""

    def take(*names: str, default: Any = None, low: float = 1, kind: Any = int) -> Any:
        key = next((key for name in names if (key := f"searcher.{name}") in unread), None)
        value = unread.pop(key) if key else default
        value = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,15}", value) else value
        if key and (isinstance(value, bool) or not isinstance(value, kind) or not low <= value < 1e15):
            wanted = f"a whole number, {low} or more" if kind is int else "a number above 1"
            raise refusal(f"{key}: {value} in {path}", f"It must be {wanted}.", "Correct the file.")
        return value

    name, at_once = unread.pop("searcher.name", "random"), take("max_concurrent_trials", low=0)
    if name == "grid":
        return DeterminedSearch(path, True, ranges, {"hydra.launcher.max_jobs": at_once} if at_once else {}, {})
    trials, pruning = take("max_trials", default=1 if name == "single" else None), {}
    if name in _PRUNING_SEARCHERS:
        divisor = take("divisor", default=_DIVISOR, low=math.nextafter(1, 2), kind=int | float)
        rungs = take("num_rungs", "max_rungs", default=_MAX_RUNGS)
        if name == "adaptive_asha":
            # Each rung needs at least one unit of length, and one trial.
            rungs = min(rungs, *(1 + int(math.log(n, divisor) + 1e-9) for n in (length, trials, 10**15) if n))
        budget = take("budget.batches", "budget.records", "budget.epochs", "budget", "step_budget")
        if budget and length and not trials:
            # All trials train to the first rung. Each later rung costs `1 - 1 / divisor` of that again.
            trials = max(
                1, int(budget / length * divisor ** min(rungs - 1, 19) / (1 + (rungs - 1) * (1 - 1 / divisor)))
            )
        pruning = {"prune": "asha", "prune.rungs": rungs, "prune.divisor": divisor}
        if str(name).startswith("adaptive") and (mode := unread.pop("searcher.mode", "standard")) != "aggressive":
            notes.append(
                f"In Determined's {mode} mode, some trials skip the first rungs. Here all trials have all rungs, as in "
                "its aggressive mode. A smaller prune.rungs prunes later."
            )
    elif name not in ("random", "single"):
        why = "The launcher has no searcher like it."
        raise refusal(f"searcher.name: {name} in {path}", why, "Use random, grid or adaptive_asha.")
    sweeper = {
        "hydra/sweeper": "optuna",
        "hydra.sweeper.n_trials": trials or _DEFAULT_TRIALS,
        "hydra.sweeper.n_jobs": at_once or None,
        "hydra/sweeper/sampler": "random",
        "hydra.sweeper.sampler.seed": seed % 2**32 if isinstance(seed, int) else None,
    }
    return DeterminedSearch(path, False, ranges, {k: v for k, v in sweeper.items() if v is not None}, pruning)


def _as_override(value: Any) -> str:
    """A value in Hydra's grammar. Text that Hydra would split, or read as another type, is put in quotes."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and not re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z][\w./-]*", value, re.I | re.A):
        return QuotedString(value, Quote.single).with_quotes()
    return show(value)


def _space(space: Tree, grid: bool) -> str:
    """A hyperparameter's range in Hydra's sweep grammar."""
    kind = space["type"]
    if kind == "categorical":
        values = ",".join(map(_as_override, space["vals"]))
        # choice() would drop the quotes, and read the text '1' as a number.
        return values if "'" in values else f"choice({values})"
    low, high = space["minval"], space["maxval"]

    def value(point: float) -> float:
        if kind == "log":
            return float(space.get("base", 10)) ** point
        return {"int": round(point), "double": float(point)}[kind]

    if grid:
        count = min(space["count"], _MAX_GRID_POINTS + 1)  # The sweep refuses a larger grid.
        points = [low + (high - low) * i / (count - 1) for i in range(count)] if count > 1 else [(low + high) / 2]
        return f"choice({','.join(dict.fromkeys(f'{value(point):.10g}' for point in points))})"
    interval = f"interval({value(low)},{value(high)})"
    return {"int": f"int({interval})", "double": interval, "log": f"tag(log,{interval})"}[kind]
