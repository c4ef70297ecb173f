"""A search space: Hydra's sweep overrides as Optuna's distributions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna import Trial
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from launcher.config.compose.hydra_sweep import MAX_JOBS
from launcher.errors import refusal
from launcher.redaction import hide_override

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution


@dataclass(frozen=True)
class Space:
    """The keys that are searched, and the overrides that all trials share."""

    distributions: dict[str, Distribution]
    fixed: list[str]

    def suggest(self, trial: Trial) -> None:
        for key, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                trial.suggest_categorical(key, each.choices)
            elif isinstance(each, IntDistribution):
                trial.suggest_int(key, each.low, each.high, step=each.step, log=each.log)
            else:
                trial.suggest_float(key, each.low, each.high, step=each.step, log=each.log)

    def grid(self) -> dict[str, Sequence[Any]]:
        """Each key's values, for Optuna's GridSampler. As in Hydra's grids, a range does not include its end."""
        grid: dict[str, Sequence[Any]] = {}
        size = 1
        for key, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                grid[key] = each.choices
            elif each.step is None:
                raise refusal(f"{key} with the grid sampler", "An interval has no list of values.", "List its values.")
            else:
                points = min(round((each.high - each.low) / each.step), MAX_JOBS + 1)
                grid[key] = [each.low + number * each.step for number in range(max(1, points))]
            if (size := size * len(grid[key])) > MAX_JOBS:
                raise refusal("the grid is too large", f"It has more than {MAX_JOBS:,} jobs.", "Use another sampler.")
        return grid


def read_space(overrides: Sequence[Override], sections: Mapping[str, Any]) -> Space:
    """`sections` is the older spelling, `hydra.sweeper.search_space`. An override of the same key replaces it."""
    keys = {item.key_or_group for item in overrides}
    sources: dict[str, Any] = {key: each for key, each in sections.items() if key.lstrip("+") not in keys}
    sources |= {item.get_key_element(): item for item in overrides if item.is_sweep_override()}
    distributions = {}
    for key, source in sources.items():
        try:
            distributions[key] = _of_override(source) if isinstance(source, Override) else _of_section(**source)
        except (TypeError, ValueError, OverflowError) as error:
            what = hide_override(str(source.input_line)) if isinstance(source, Override) else f"the range of {key}"
            fix = "Use choice(a,b), range(1,9), interval(0,1) or tag(log,interval(0.01,1))."
            raise refusal(what, f"It cannot be searched: {str(error).rstrip('.')}.", fix) from None
    return Space(distributions, [str(item.input_line) for item in overrides if not item.is_sweep_override()])


def _of_override(override: Override) -> Distribution:
    value = override.value()
    if isinstance(value, IntervalSweep):
        kind = "int" if isinstance(value.start, int) and isinstance(value.end, int) else "float"
        return _of_section(kind, value.start, value.end, log="log" in value.tags)
    if isinstance(value, RangeSweep) and not value.shuffle:
        kind = "int" if all(isinstance(each, int) for each in (value.start, value.stop, value.step)) else "float"
        return _of_section(kind, value.start, value.stop, step=value.step)
    choices = list(itertools.islice(override.sweep_iterator(Transformer.encode), MAX_JOBS + 1))
    if len(choices) > MAX_JOBS:
        raise ValueError(f"it has more than {MAX_JOBS:,} values")
    return _of_section("categorical", choices=choices)


def _of_section(
    type: str, low: Any = None, high: Any = None, step: Any = None, log: bool = False, choices: Any = ()
) -> Distribution:
    if type == "int":
        return IntDistribution(int(low), int(high), log, 1 if log else int(step or 1))
    if type == "float":
        return FloatDistribution(float(low), float(high), log, None if log else step)
    if type == "categorical":
        return CategoricalDistribution(choices)
    raise ValueError("its type must be int, float or categorical")
