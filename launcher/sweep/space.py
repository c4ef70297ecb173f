"""A search space: Hydra's sweep overrides as Optuna's distributions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna import Trial
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from launcher.config.compose.sweep import MAX_JOBS
from launcher.errors import refusal
from launcher.redaction import hide_override

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution


@dataclass(frozen=True)
class Space:
    """The keys that are searched, and the overrides that all trials share."""

    distributions: dict[str, Distribution]
    fixed: list[str]
    ranges: dict[str, RangeSweep]

    def suggest(self, trial: Trial) -> None:
        for key, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                trial.suggest_categorical(key, each.choices)
            elif isinstance(each, IntDistribution):
                trial.suggest_int(key, each.low, each.high, step=each.step, log=each.log)
            else:
                trial.suggest_float(key, each.low, each.high, step=each.step, log=each.log)

    def grid(self) -> dict[str, Sequence[Any]]:
        """Each key's values, for a sampler that tries them all. A range has the values that Hydra's grid has."""
        grid: dict[str, Sequence[Any]] = {}
        size = 1
        for key, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                grid[key] = each.choices
            elif key in self.ranges:
                grid[key] = list(itertools.islice(self.ranges[key].range(), MAX_JOBS + 1))
            elif isinstance(each, IntDistribution):
                grid[key] = range(each.low, min(each.high, each.low + MAX_JOBS) + 1)
            else:
                why = "An interval has no list of values."
                raise refusal(f"{key} with a sampler that tries all values", why, "List its values.")
            if not grid[key]:
                raise refusal(key, "Its range has no values, since it does not include its end.", "Raise its end.")
            if (size := size * len(grid[key])) > MAX_JOBS:
                raise refusal("the grid is too large", f"It has more than {MAX_JOBS:,} jobs.", "Use another sampler.")
        return grid

    def as_choices(self) -> "Space":
        """The space with exactly the values of `grid`."""
        return Space({key: CategoricalDistribution(values) for key, values in self.grid().items()}, self.fixed, {})


def read_space(overrides: Sequence[Override]) -> Space:
    swept = {item.get_key_element(): item for item in overrides if item.is_sweep_override()}
    ranges = {key: value for key, item in swept.items() if isinstance(value := item.value(), RangeSweep)}
    fixed = [str(item.input_line) for item in overrides if not item.is_sweep_override()]
    return Space({key: _distribution(item) for key, item in swept.items()}, fixed, ranges)


def _distribution(override: Override) -> Distribution:
    value = override.value()
    try:
        if isinstance(value, IntervalSweep):
            return _numbers(value.start, value.end, log="log" in value.tags)
        if isinstance(value, RangeSweep) and not value.shuffle and value.step > 0:
            return _numbers(value.start, value.stop, value.step)
        choices: Any = list(itertools.islice(override.sweep_iterator(Transformer.encode), MAX_JOBS + 1))
        if len(choices) > MAX_JOBS:
            raise ValueError(f"it has more than {MAX_JOBS:,} values")
        return CategoricalDistribution(choices)
    except (TypeError, ValueError, OverflowError) as error:
        why = f"It cannot be searched: {str(error).rstrip('.')}."
        fix = "Use choice(a,b), range(1,9), interval(0,1) or tag(log,interval(0.01,1))."
        raise refusal(hide_override(str(override.input_line)), why, fix) from None


def _numbers(low: Any, high: Any, step: float | None = None, log: bool = False) -> Distribution:
    if isinstance(low, int) and isinstance(high, int) and isinstance(step, int | None):
        return IntDistribution(low, high, log, step or 1)
    return FloatDistribution(float(low), float(high), log, step)
