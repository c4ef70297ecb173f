"""What limits a run: where its time goes by timing.jsonl, and which keys would help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.runs.folder import Record

_PARTS = {"data": "reading data", "host": "Python", "device": "waiting for the GPU", "wait": "waiting for other ranks"}
_SLOW_RANK_RATIO = 1.25
# A slow rank matters once the others lose this share of their time to it.
_LOST_TO_SLOW_RANK = 0.15
# The host's work overlaps the GPU's. So the GPU is the limit as soon as the host waits for this share of a step.
_GPU_BEHIND = 0.25
# The seconds of training after which a run may speak before its end.
_EARLY_FOR_DATA, _EARLY_FOR_SLOW_RANK = 2.0, 60.0


@dataclass(frozen=True)
class TimeSpent:
    """The sum of some lines of timing.jsonl. `ranks` has each rank's seconds for each of `_PARTS`."""

    seconds: float = 0.0
    examples: int = 0
    items: float = 0.0
    ranks: Sequence[dict[str, float]] = ()

    def plus(self, line: Record) -> "TimeSpent":
        columns = zip(line["data"], line["compute"], line["device"], line["wait"], strict=True)
        ranks = [{"data": data, "host": both - gpu, "device": gpu, "wait": wait} for data, both, gpu, wait in columns]
        for rank, earlier in zip(ranks, self.ranks, strict=False):
            rank.update({part: rank[part] + earlier[part] for part in _PARTS})
        totals = self.seconds + line["seconds"], self.examples + line["examples"], self.items + line["items"]
        return TimeSpent(*totals, ranks)

    def shares(self, rank: int | None = None) -> dict[str, float]:
        """Of one rank's time, or of all ranks together."""
        ranks = self.ranks if rank is None else [self.ranks[rank]]
        seconds = {part: fmean(each[part] for each in ranks) for part in _PARTS}
        return {part: value / sum(seconds.values()) for part, value in seconds.items()}

    @property
    def slow_rank(self) -> tuple[int, float] | None:
        busy = [sum(rank.values()) - rank["wait"] for rank in self.ranks]
        slow = slowest_rank(busy)
        return slow if slow and max(busy) * (1 - 1 / slow[1]) > _LOST_TO_SLOW_RANK * self.seconds else None

    def summary(self) -> Record:
        """The fields of summary.json."""
        if not self.seconds:
            return dict.fromkeys(("examples_per_second", "items_per_second", "time_shares", "slow_rank"))
        return {
            "examples_per_second": round(self.examples / self.seconds, 3),
            "items_per_second": round(self.items / self.seconds, 3),
            "time_shares": {part: round(share, 3) for part, share in self.shares().items()},
            "slow_rank": slow[0] if (slow := self.slow_rank) else None,
        }


def slowest_rank(busy: Sequence[float]) -> tuple[int, float] | None:
    """The rank that was busy much longer than the median of the others, and how many times as long."""
    if len(busy) < 2:
        return None
    *others, most = sorted(busy)
    return (busy.index(most), most / usual) if most > _SLOW_RANK_RATIO * (usual := median(others)) > 0 else None


def describe_slow_rank(rank: int, ratio: float) -> str:
    return f"Rank {rank} was busy {ratio:.1f} times as long as the others' median."


def describe_rates(examples: int, items: float, seconds: float) -> list[str]:
    """Items are named only where the recipe's `count` is not the number of examples."""
    return [f"{examples / seconds:,.0f} examples/s"] + [f"{items / seconds:,.0f} items/s"] * (items != examples)


def early_notes(time: TimeSpent, config: Config) -> Iterator[tuple[str, str]]:
    """What is worth saying before the run ends, each with its topic."""
    if time.seconds >= _EARLY_FOR_DATA and (share := time.shares()["data"]) > 0.5:
        yield "data", f"Reading data takes {share:.0%} of the time. {_advice('data', config)}"
    if time.seconds >= _EARLY_FOR_SLOW_RANK and (slow := time.slow_rank):
        yield "slow rank", describe_slow_rank(*slow)


def describe_limit(time: TimeSpent, config: Config, graphs: Record) -> str:
    """The line at a run's end. `graphs` is the summary's `cuda_graphs`."""
    names = _PARTS | ({"host": "computing", "device": ""} if config.device == "cpu" else {})
    names |= {"wait": ""} if len(time.ranks) == 1 else {}
    spent = ", ".join(f"{share:.0%} {names[part]}" for part, share in time.shares().items() if names[part])
    sentences = [f"Speed: {', '.join(describe_rates(time.examples, time.items, time.seconds))}.", f"Time: {spent}."]
    if slow := time.slow_rank:
        sentences.append(describe_slow_rank(*slow))
        if key := _key_that_leaves_ranks_idle(time, config):
            advice = f"Some slots get too few micro-batches. Try a larger global_batch_size or a smaller {key}."
            return " ".join([*sentences, advice])
    # The others wait for a slow rank, so only what helps that rank helps the run.
    limit = _limit(time.shares(slow[0] if slow else None))
    return " ".join([*sentences, _advice(limit, config, suits_graphs=not graphs.get("reason"))]).rstrip()


def _key_that_leaves_ranks_idle(time: TimeSpent, config: Config) -> str | None:
    """The number of micro-batches that are cut by length is not recorded, so there a rank's little work is the sign."""
    work = [rank["host"] + rank["device"] for rank in time.ranks]
    if config.micro_batch_tokens:
        return "micro_batch_tokens" if max(work) > 2 * min(work) else None
    size = config.micro_batch_size
    return (
        "micro_batch_size" if isinstance(size, int) and 0 < config.global_batch_size <= size * (len(work) - 1) else None
    )


def _limit(shares: dict[str, float]) -> str:
    computing = shares["host"] + shares["device"]
    part = "device" if shares["device"] > _GPU_BEHIND * computing else "host"
    return max((shares["data"], "data"), (computing, part), (shares["wait"], "wait"))[1]


def _advice(limit: str, config: Config, suits_graphs: bool = True) -> str:
    """Names the keys that are not set yet, that work on this device, and that no rule would refuse."""
    on_gpu, loader = config.device != "cpu", config.loader

    def can_set(key: str, value: Any) -> bool:
        return not getattr(config, key) and not check_rules(replace(config, **{key: value}))

    if limit == "data":
        keys = {
            f"loader.workers={max(4, 2 * loader.workers)}": True,
            "loader.read_ahead=true": on_gpu and not loader.read_ahead,
        }
    elif limit == "host":
        suits_graphs &= on_gpu and not config.shard_model and config.micro_batch_size != "auto"
        keys = {
            "cuda_graphs=true": suits_graphs and can_set("cuda_graphs", True),
            "compile=true": can_set("compile", True),
        }
    elif limit == "device":
        keys = {"amp.level=O1": not config.amp.enabled, "compile=true": can_set("compile", True)}
    else:
        keys = {
            "aggregation_frequency=2 (which doubles the effective batch)": config.aggregation_frequency == 1
            and not config.shard_model  # It sums the gradients in every pass.
            and not check_rules(replace(config, aggregation_frequency=2)),
            "gradient_compression=bf16": on_gpu and can_set("gradient_compression", "bf16"),
            "shard_model=node": config.shard_model is True and config.nodes != 1,
            "fewer slots": not on_gpu,
        }
    useful = [key for key, applies in keys.items() if applies]
    return f"Try {' or '.join(useful)}." if useful else ""
