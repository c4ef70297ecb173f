"""One comparison: the engines' steps held against the baseline's."""

import itertools
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.compare.drift import Drift
from launcher.compare.engines import align, lockstep
from launcher.compare.judge import Difference, Judge, Mismatch, plain_difference
from launcher.compare.probe import Orders
from launcher.compare.saved import Recorded, Recording
from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.config.schema import Config
from launcher.errors import nearest, refusal
from launcher.launch.forkserver.client import ForkServer
from launcher.launch.job import check_on_machine
from launcher.launch.plan import Plan
from launcher.memory import reuse_freed_memory

CompareFunction = Callable[[str, str, str, Any, Any], None]

_MAX_SHOWN = 12


@dataclass(frozen=True)
class Terms:
    """With no `compare_fn`, variants take every step from the baseline's weights, and a `Judge` measures it."""

    keys: Sequence[str] | None = None
    compare_fn: CompareFunction | None = None
    tolerance: float | None = None
    every: int = 1
    most_steps: int | None = None
    gradients: bool = True
    outputs: bool = False
    concurrency: int | None = None
    evaluates: bool = False
    data: dict[str, bytes] = field(default_factory=dict)


class Comparison:
    def __init__(
        self, plans: dict[str, Plan], terms: Terms, server: ForkServer, against: Recorded | None = None
    ) -> None:
        self._terms, self._server, self._against = terms, server, against
        try:
            self._patterns = None if terms.keys is None else [re.compile(key) for key in terms.keys]
        except re.error as error:
            raise refusal(
                f"the key {error.pattern!r}", f"It is no regular expression: {error}.", "Correct it."
            ) from None
        saved = {against.name: against.config} if against else {}
        placed = {name: check_on_machine(plan, server).config for name, plan in plans.items()}
        self.configs = align(saved | placed)
        self._plans = {name: replace(plan, config=self.configs[name]) for name, plan in plans.items()}
        self.baseline, *self.variants = self.configs
        self._judges = {
            name: Judge(self.configs[self.baseline], self.configs[name], terms.tolerance) for name in self.variants
        }
        self.drifts = {
            name: Drift(None if terms.compare_fn else self._judges[name].tolerance) for name in self.variants
        }
        self.notes: list[str] = []
        self.compared = 0

    def mismatches(self, recording: Recording | None = None) -> Generator[Mismatch, None, None]:
        """Runs the engines. After a mismatch in tensors it can go on; after any other it ends."""
        terms, judged = self._terms, self._terms.compare_fn is None
        reuse_freed_memory()
        common = Orders("", terms.evaluates, terms.gradients or judged, terms.outputs or terms.evaluates, judged)
        orders = {name: replace(common, packed_data=terms.data.get(name)) for name in self._plans}
        with lockstep(self._plans, orders, self._server, terms.concurrency) as engines:
            before = self._with_saved(engines.start(), 0)[self.baseline]
            assert before is not None
            if recording:
                recording.add(before)
            for step in itertools.islice(itertools.count(1), terms.most_steps):
                realigns = judged and step > 1 and not terms.evaluates
                weights = Snapshot(0, before.state()).to_bytes() if realigns and self.variants else b""
                due = step % terms.every == 0
                shown = self._with_saved(engines.step(due or judged, dict.fromkeys(self.variants, weights)), step)
                snapshots = {name: snapshot for name, snapshot in shown.items() if snapshot is not None}
                if len(snapshots) < len(shown):
                    if snapshots:
                        self.notes.append(
                            f"Only {', '.join(snapshots)} went on past step {step - 1}; the rest is not compared."
                        )
                    break
                if recording:
                    recording.add(snapshots[self.baseline])
                for name in self.variants:
                    pair = snapshots[self.baseline], snapshots[name]
                    mismatch = self._check_course(name, *pair) or (self._compare(name, before, *pair) if due else None)
                    if mismatch:
                        mismatch.variant = name
                        yield mismatch
                        if not mismatch.differences:
                            return
                self.compared += due
                before = snapshots[self.baseline] if judged else before
        if not self.compared:
            raise refusal(f"comparing every {terms.every} steps", "The jobs ended before that.", "Compare more often.")

    def _with_saved(self, snapshots: dict[str, Snapshot | None], step: int) -> dict[str, Snapshot | None]:
        return ({self._against.name: self._against.snapshot(step)} if self._against else {}) | snapshots

    def _check_course(self, name: str, a: Snapshot, b: Snapshot) -> Mismatch | None:
        """What makes the two other runs, whatever their tensors say."""
        first, step = self.baseline, a.step
        if a.retaken != b.retaken:
            who, scales = (name, b.retaken) if len(b.retaken) > len(a.retaken) else (first, a.retaken)
            self.notes.append(
                f"At step {step} only {who} overflowed, at loss scale {scales[-1]:g}. A run would skip that step and "
                "lower the scale; here it was taken again at the lower one."
            )
        if a.examples != b.examples:
            what = f"Step {step} has {a.examples} examples in {first} and {b.examples} in {name}: their data differ"
            return Mismatch(f"{what}, as they do at an epoch's end when batches are of different sizes.", step)
        if a.skipped != b.skipped:
            (who, scale), other = ((name, b.loss_scale), first) if b.skipped else ((first, a.loss_scale), name)
            what = f"Step {step} was skipped by {who}, at loss scale {scale:g}, and applied by {other}."
            return Mismatch(
                f"{what}\nThe runs differ by that update from here on. A lower amp.init_scale may avoid it.", step
            )
        if a.skipped and len(self.notes) < _MAX_SHOWN:
            self.notes.append(f"Both {first} and {name} skipped step {step}.")
        return None

    def _compare(self, name: str, before: Snapshot, a: Snapshot, b: Snapshot) -> Mismatch | None:
        keys = self._keys(name, a, b)
        for key in keys:
            shapes = [tuple(each.tensors[key].shape) if key in each.tensors else "absent" for each in (a, b)]
            if shapes[0] != shapes[1]:
                return Mismatch(
                    f"At step {a.step}, {key} is {shapes[0]} in {self.baseline} and {shapes[1]} in {name}.", a.step
                )
        judge = self._judges[name]
        if self._terms.compare_fn is not None:
            self.drifts[name].add(a.step, differences := [plain_difference(key, a, b) for key in keys])
            return self._call_compare_fn(name, a, b, differences)
        self.drifts[name].add(a.step, differences := judge.measure(before, a, b, keys))
        if self._must_be_exact(name):
            parted, limit = [each for each in differences if each.absolute], "reproducible=true allows none"
        else:
            parted = judge.parted(differences)
            limit = f"the tolerance is {judge.tolerance:g}"
        return self._parting(name, a.step, parted, limit)

    def _call_compare_fn(self, name: str, a: Snapshot, b: Snapshot, differences: list[Difference]) -> Mismatch | None:
        assert self._terms.compare_fn is not None
        parted = []
        for each in differences:
            try:
                self._terms.compare_fn(self.baseline, name, each.key, a.tensors[each.key], b.tensors[each.key])
            except Mismatch:
                parted.append(each)
        return self._parting(name, a.step, parted, "by the given tolerances")

    def _parting(self, name: str, step: int, parted: list[Difference], limit: str) -> Mismatch | None:
        if not parted:
            return None
        parted = sorted(parted, key=lambda each: -each.relative)
        width = max(len(each.key) for each in parted[:_MAX_SHOWN])
        lines = [f"{name} parts from {self.baseline} at step {step} ({limit}):"]
        lines += [
            f"  {each.key:<{width}}  absolute error {each.absolute:<9.3g}  relative error {each.relative:.3g}"
            for each in parted[:_MAX_SHOWN]
        ]
        lines += [f"  and {len(parted) - _MAX_SHOWN} more"] if parted[_MAX_SHOWN:] else []
        return Mismatch("\n".join(lines), step, parted)

    def _must_be_exact(self, name: str) -> bool:
        ours, theirs = (replace(self.configs[each], slots=1, run_dir=None) for each in (self.baseline, name))
        return ours.reproducible and ours == theirs and not self._against and self._terms.tolerance is None

    def _keys(self, name: str, a: Snapshot, b: Snapshot) -> list[str]:
        """A pattern chooses among the `state_dict`'s names, and with a name its gradient."""
        keys = list(dict.fromkeys([*a.tensors, *b.tensors]))
        if self._patterns is not None:
            names = [key for key in keys if not key.startswith(GRADIENT)]
            for pattern in self._patterns if not self.compared else ():
                if not any(map(pattern.match, names)):
                    guess = nearest(pattern.pattern, names, 0.3)
                    fix = f"Did you mean {guess}?" if guess else f"The names begin {', '.join(names[:5])}."
                    raise refusal(f"the key {pattern.pattern!r}", "It matches nothing in the state_dict.", fix)
            keys = [
                key
                for key in keys
                if key.startswith(OUTPUT) or any(p.match(key.removeprefix(GRADIENT)) for p in self._patterns)
            ]
        elif (
            self._terms.compare_fn is None
            and a.buffers
            and not _keep_equal_buffers(self.configs[self.baseline], self.configs[name])
        ):
            keys = [key for key in keys if key not in a.buffers]
            if not self.compared:
                self.notes.append(
                    f"Buffers are not compared for {name}: they follow the slots unless reproducible=true."
                )
        # A saved baseline may have been recorded without outputs or gradients, or with them.
        for prefix, wanted in (
            (GRADIENT, self._terms.gradients),
            (OUTPUT, self._terms.outputs or self._terms.evaluates),
        ):
            if not wanted or (self._against and not any(key.startswith(prefix) for key in a.tensors)):
                keys = [key for key in keys if not key.startswith(prefix)]
        return keys


def _keep_equal_buffers(a: Config, b: Config) -> bool:
    return a.reproducible == b.reproducible and (
        a.reproducible or (a.slots, a.global_batch_size) == (b.slots, b.global_batch_size)
    )
