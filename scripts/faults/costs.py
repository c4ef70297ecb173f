"""The steps that each fault has cost, and the share of faults that must cost at most one."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

SHARE = 0.9
_MIN_FAULTS = 50  # Of fewer, the share is only printed.


@dataclass(frozen=True)
class Hit:
    """One fault. `steps` ran twice, with the one that it cut off. That is None while the workers were starting."""

    fault: str
    moment: str
    steps: int | None
    counts: bool  # It hit a worker in training, without warning, and no state is sharded.
    why_not_saved: str

    def after_resume(self, step: int) -> "Hit":
        """Until then, `steps` counts from the start of the run."""
        return self if self.steps is None else replace(self, steps=max(0, self.steps - step))


def step_reached(metrics: IO[bytes]) -> int:
    return max((json.loads(line)["step"] for line in metrics if line.endswith(b"\n")), default=0)


def report(hits: Sequence[Hit]) -> bool:
    """Prints a table. Returns whether enough faults cost at most one step."""
    print(f"{'faults':>6}  {'':40}steps lost: how often")
    for fault, moment in sorted({(hit.fault, hit.moment) for hit in hits}):
        costs = Counter(hit.steps for hit in hits if (hit.fault, hit.moment) == (fault, moment))
        listed = ", ".join(f"{steps}: {costs[steps]}" for steps in sorted(each for each in costs if each is not None))
        print(f"{costs.total():6}  {f'{fault} {moment}':40}{listed}")
    counted = [hit for hit in hits if hit.counts]
    cheap = sum(hit.steps in (0, 1) for hit in counted)
    if counted:
        print(
            f"{cheap} of {len(counted)} worker faults in training with unsharded state cost at most one step: "
            f"{cheap / len(counted):.1%}. From {_MIN_FAULTS} such faults on, it must be {SHARE:.0%}."
        )
    for why, times in Counter(hit.why_not_saved for hit in counted if hit.why_not_saved).most_common():
        print(f"{times:6}  not saved, because {why}")
    return len(counted) < _MIN_FAULTS or cheap >= SHARE * len(counted)
