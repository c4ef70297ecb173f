"""Dividing the machine's cores between the slots."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that affinity and any cgroup quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _quotas(cgroups, membership))]))


def own_threads() -> int | None:
    """The user's `OMP_NUM_THREADS`."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else None


def threads_per_slot(slots: int) -> int:
    return own_threads() or max(1, usable_cores() // slots)


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    groups = {"/"}
    with suppress(OSError):
        groups |= {line.split(":", 2)[2] for line in membership.read_text().splitlines()}
    # A limit on any group above this process's own holds too. In a container, the root is the container's.
    for group in {place for name in groups for place in (Path(name), *Path(name).parents)}:
        inside = group.relative_to("/")
        with suppress(OSError, ValueError):
            quota, period = (cgroups / inside / "cpu.max").read_text().split()
            yield int(quota) / int(period)
        with suppress(OSError, ValueError):
            v1 = [int((cgroups / "cpu" / inside / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period")]
            if v1[0] > 0:
                yield v1[0] / v1[1]
