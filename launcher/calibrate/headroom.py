"""Finding the modules whose values come too close to the largest number of the low dtype."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch

from launcher.calibrate.trials import Pass, Trials
from launcher.config import op_lists
from launcher.config.amp import AMPConfig
from launcher.precision.diagnose.recorder import OpRecord
from launcher.precision.module_names import is_inside, patterns_for

# A value must be able to grow by this factor, in later batches and as the weights change, and still fit.
HEADROOM = 8
_LIMIT = torch.finfo(torch.float16).max / HEADROOM
# Every op computes in fp32, but under autocast, where it is recorded by the name that it has at O1 and O2.
_RECORDED_FP32 = AMPConfig(level="O1", precision_mode="force_fp32")

# A call of an op: its module, its name, and how many such calls came before it in the pass.
Site = tuple[str | None, str, int]


@dataclass(frozen=True)
class Peak:
    """A site's largest value in fp32, and the first pass that reached the site."""

    value: float
    seen_in: Pass


def large_values(trials: Trials, passes: Sequence[Pass]) -> dict[Site, Peak]:
    """The sites that would lack headroom in fp16."""
    peaks: dict[Site, Peak] = {}
    with trials.at(_RECORDED_FP32) as precision:
        for each in passes:
            for site, record in _by_site(trials.ops(precision, each)):
                old = peaks.get(site, Peak(0.0, each))
                peaks[site] = Peak(max(old.value, _size(record)), old.seen_in)
    return {site: peak for site, peak in peaks.items() if peak.value > _LIMIT}


def _size(record: OpRecord) -> float:
    # A large negative value is most often a mask, which is meant to become -inf. A matrix product returns none.
    sizes = (record.largest, record.highest_input) if record.op in op_lists.LOW else (record.highest,)
    return max((size for size in sizes if math.isfinite(size)), default=0.0)


def _by_site(records: list[OpRecord]) -> Iterator[tuple[Site, OpRecord]]:
    calls: Counter[tuple[str | None, str]] = Counter()
    for record in records:
        yield (record.module, record.op, calls[record.module, record.op]), record
        calls[record.module, record.op] += 1


def modules_without_headroom(trials: Trials, amp: AMPConfig, peaks: dict[Site, Peak]) -> dict[str, float]:
    """The modules to keep in fp32, so that none of these sites is in fp16. Each has the value that it was kept for.

    A kept module returns fp32, and the ops after it often follow. So the dtypes are read again after each choice.
    """
    modules = dict(trials.model.named_modules())
    kept: dict[str, float] = {}
    for each in dict.fromkeys(peak.seen_in for peak in peaks.values()):
        tried: dict[Site, str] = {}
        while found := _in_low_dtype(trials, keeping(trials, amp, kept), each, peaks):
            # Such a layer casts its inputs down, whatever comes before it.
            layers = [site for site in found if site[1] in op_lists.LOW and not any(modules[site[0] or ""].children())]
            site = next(iter(found))
            if layers:
                for site in layers:
                    kept[str(site[0])] = max(peaks[site].value, kept.get(str(site[0]), 0.0))
            elif site not in tried and site[1] not in op_lists.LOW and (child := found[site]):
                # A sum, as in a residual connection, is in fp32 once one of its inputs is. That may cost far less.
                tried[site], kept[child] = child, peaks[site].value
            else:
                kept.pop(tried.get(site, ""), None)
                kept[str(site[0])] = peaks[site].value
    return {name: value for name, value in kept.items() if not is_inside(name, kept.keys() - {name})}


def _in_low_dtype(trials: Trials, amp: AMPConfig, each: Pass, peaks: dict[Site, Peak]) -> dict[Site, str | None]:
    """The sites of `peaks` that keeping a module can help, in order. Each has the inner module that ran before it."""
    with trials.at(amp) as precision:
        records = trials.ops(precision, each)
    found: dict[Site, str | None] = {}
    last: str | None = None
    for site, record in _by_site(records):
        module = record.module
        if site in peaks and module and "fp16" in record.dtypes_out and not _keeps(amp, module):
            found[site] = last if last and last.startswith(f"{module}.") and not _keeps(amp, last) else None
        last = module if module and (not last or not last.startswith(f"{module}.")) else last
    return found


def keeping(trials: Trials, amp: AMPConfig, modules: Collection[str]) -> AMPConfig:
    """`amp` with these modules in fp32 too."""
    names = [name for name, _ in trials.model.named_modules(remove_duplicate=False)]
    return replace(amp, keep_fp32=list(dict.fromkeys([*amp.keep_fp32, *patterns_for(modules, names)])))


def _keeps(amp: AMPConfig, module: str) -> bool:
    parts = module.split(".")
    outer = (".".join(parts[: length + 1]) for length in range(len(parts)))
    return any(fnmatchcase(name, str(pattern)) for name in outer for pattern in amp.keep_fp32)
