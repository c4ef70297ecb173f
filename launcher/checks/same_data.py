"""Refusing a job whose data differ between its ranks, or from those that the run had before."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.checks.same_on_nodes import name_of_rank
from launcher.data.named_sets import dataset_name
from launcher.data.position import OR_ALLOW_CHANGES
from launcher.data.sample import DatasetSummary, Sampler
from launcher.data.streams import is_stream
from launcher.data.streams.base import stated_length
from launcher.distributed.context import Context
from launcher.errors import Refusal, refusal

GIVE_A_SEED = "If the data are split or drawn at random, give that generator a seed."
_SORT_SETS = "If ids come from a set of strings, sort it, or start the job with PYTHONHASHSEED=0."


@dataclass(frozen=True)
class DataRecord:
    """What a checkpoint keeps about the recipe's datasets. The field names are stored there."""

    summaries: dict[str, DatasetSummary] = field(default_factory=dict)  # by `dataset_name`
    validation_draws_on: bool | None = None  # from where the training split left the generators; None if undecided
    settings: int | None = None  # stands for the keys by which a user asks for other data

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "DataRecord":
        saved = json.loads(text)
        summaries = {name: DatasetSummary(**each) for name, each in saved["summaries"].items()}
        return DataRecord(**saved | {"summaries": summaries})


def require_same_on_ranks(
    datasets: dict[str, Any], workers: int, collate: Callable[[Any], Any], context: Context
) -> dict[str, DatasetSummary]:
    """Compares the names of the datasets, their lengths and some examples. Returns this rank's summaries."""
    summaries, hash_seeds = _compare_ranks({name: Sampler(each, workers) for name, each in datasets.items()}, context)
    if hash_seeds > 1:  # As under torchrun. A vocabulary that `collate` uses may then differ too.
        _compare_ranks({name: Sampler(each, workers, collate) for name, each in datasets.items()}, context)
    return summaries


def _compare_ranks(samplers: dict[str, Sampler], context: Context) -> tuple[dict[str, DatasetSummary], int]:
    """The second result is the number of hash seeds that the ranks have."""
    own, rank = {name: sampler.summary() for name, sampler in samplers.items()}, name_of_rank(context)
    gathered = context.gather((hash("launcher"), (rank, own) if context.rank == 0 else None))
    (first_rank, first), hash_seeds, why = gathered[0][1], len({seed for seed, _ in gathered}), None
    for name in dict.fromkeys([*first, *own]):
        sizes = [each[name].size if name in each else "None" for each in (first, own)]
        if sizes[0] != sizes[1]:
            why = why or f"{name} gives {sizes[0]} on {first_rank}, and {sizes[1]} on {rank}."
        elif not why and (what := samplers[name].difference(own[name], first[name])):
            why = f"{what} of {name} differs between {first_rank} and {rank}."
    if context.sum([why is not None])[0]:
        raise _other_data(next(filter(None, context.gather(why))), context, _SORT_SETS if hash_seeds > 1 else "")
    return own, hash_seeds


def require_same_stream_length(dataset: Any, is_shared: bool, context: Context) -> None:
    """For the training data. A slot's own stream may have any length, but a shared one sets the number of steps."""
    if is_shared and is_stream(dataset):
        (first_rank, first), *others = context.gather((name_of_rank(context), stated_length(dataset)))
        for rank, other in others:
            if other != first:
                why = f"{dataset_name('train')} has the length {first} on {first_rank}, and {other} on {rank}."
                raise _other_data(why, context)


def first_change(
    datasets: dict[str, Any], now: dict[str, DatasetSummary], before: dict[str, DatasetSummary], workers: int
) -> str | None:
    """Says how the first dataset that both have differs from its earlier summary."""
    for name in (name for name in now if name in before):
        if now[name].size != before[name].size:
            return f"{name} gave {before[name].size}, and now it gives {now[name].size}."
        if what := Sampler(datasets[name], workers).difference(now[name], before[name]):
            return f"{what} of {name} is not what it was."
    return None


def require_unchanged(why: str | None, context: Context) -> None:
    """`why` is this rank's `first_change` since the run's checkpoint."""
    if why := next(filter(None, context.gather(why)), None):
        fix = f"Restore the data. {GIVE_A_SEED} {_SORT_SETS} {OR_ALLOW_CHANGES}"
        raise refusal("the data differ from those that the run was trained with", why, fix)


def _other_data(why: str, context: Context, advice: str = "") -> Refusal:
    if context.is_one_node:
        fix = "Return all of the data on every rank: the launcher shares them out."
    else:
        fix = "Copy the same data to all nodes."
    who = "ranks" if context.is_one_node else "nodes"
    return refusal(f"the {who} have different data", why, f"{fix} {GIVE_A_SEED} {advice}".rstrip())
