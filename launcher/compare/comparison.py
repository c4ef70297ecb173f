"""One comparison: each variant's steps compared with the baseline's."""

import itertools
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.compare.drift import Drift
from launcher.compare.engines import align, in_full_fp32, lockstep
from launcher.compare.probe import Orders
from launcher.compare.same_draws import OWN_GENERATOR
from launcher.compare.saved import BaselineWriter, SavedBaseline
from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.compare.tolerance import Difference, Mismatch, ToleranceCheck, plain_difference
from launcher.config.schema import Config
from launcher.errors import nearest, refusal
from launcher.launch.forkserver.client import ForkServers
from launcher.launch.job import check_on_machine
from launcher.launch.plan import Plan
from launcher.memory import reuse_freed_memory

CompareFunction = Callable[[str, str, str, Any, Any], None]

_MAX_SHOWN = 12


@dataclass(frozen=True)
class CompareOptions:
    """What to compare, and how.

    With no `compare_fn`, variants start every step from the baseline's weights, and a `ToleranceCheck` decides.
    """

    keys: Sequence[str] | None = None
    compare_fn: CompareFunction | None = None
    tolerance: float | None = None
    every: int = 1
    max_steps: int | None = None
    gradients: bool = True
    outputs: bool = False
    concurrency: int | None = None
    evaluates: bool = False
    data: dict[str, bytes] = field(default_factory=dict)


class Comparison:
    """Runs several jobs in lockstep, and compares each variant with the baseline after every step."""

    def __init__(
        self,
        plans: dict[str, Plan],
        options: CompareOptions,
        servers: ForkServers,
        against: SavedBaseline | None = None,
    ) -> None:
        self._options, self._servers, self._against = options, servers, against
        try:
            self._patterns = None if options.keys is None else [re.compile(key) for key in options.keys]
        except re.error as error:
            raise refusal(
                f"the key {error.pattern!r}", f"It is not a valid regular expression: {error}.", "Correct it."
            ) from None
        saved = {against.name: against.config} if against else {}
        plans = {name: check_on_machine(in_full_fp32(plan), servers) for name, plan in plans.items()}
        placed = {name: plan.config for name, plan in plans.items()}
        self.hardware = {name: plan.hardware for name, plan in plans.items()}
        self.configs = align(saved | placed)
        # Whether `align` chose the size for all jobs.
        self.chose_micro_batch_size = not any(
            c.micro_batch_size or c.micro_batch_tokens for c in (saved | placed).values()
        )
        self._plans = {name: replace(plan, config=self.configs[name]) for name, plan in plans.items()}
        self.baseline, *self.variants = self.configs
        self._checks = {
            name: ToleranceCheck(self.configs[self.baseline], self.configs[name], options.tolerance)
            for name in self.variants
        }
        self.drifts = {
            name: Drift(None if options.compare_fn else self._checks[name].tolerance) for name in self.variants
        }
        self.notes: list[str] = []
        self.compared = 0

    def mismatches(
        self, writer: BaselineWriter | None = None, after_step: Callable[[int], None] = lambda step: None
    ) -> Generator[Mismatch, None, None]:
        """Runs the jobs and yields each mismatch. It goes on after one in tensor values, and ends after any other.

        `after_step` is called with 0 once the jobs have built their models, and then with each step's number.
        """
        options, by_tolerance = self._options, self._options.compare_fn is None
        reuse_freed_memory()
        common = Orders(
            "", options.evaluates, options.gradients or by_tolerance, options.outputs or options.evaluates, by_tolerance
        )
        same_draws = self._against.same_draws if self._against else bool(writer) or self._draws_may_differ()
        orders = {
            name: replace(common, same_draws=same_draws, packed_data=options.data.get(name)) for name in self._plans
        }
        with lockstep(self._plans, orders, self._servers, options.concurrency) as engines:
            before = self._with_saved(engines.start(), 0)[self.baseline]
            assert before is not None
            if writer:
                writer.add(before)
            after_step(0)
            for step in itertools.islice(itertools.count(1), options.max_steps):
                resets_weights = by_tolerance and step > 1 and not options.evaluates
                weights = Snapshot(0, before.state()).to_bytes() if resets_weights and self.variants else b""
                due = step % options.every == 0
                shown = self._with_saved(engines.step(due or by_tolerance, dict.fromkeys(self.variants, weights)), step)
                snapshots = {name: snapshot for name, snapshot in shown.items() if snapshot is not None}
                if len(snapshots) < len(shown):
                    if snapshots:
                        self.notes.append(
                            f"Only {', '.join(snapshots)} went on past step {step - 1}; the rest is not compared."
                        )
                    break
                if writer:
                    writer.add(snapshots[self.baseline])
                for name in self.variants:
                    pair = snapshots[self.baseline], snapshots[name]
                    mismatch = self._check_same_run(name, *pair) or (
                        self._compare(name, before, *pair) if due else None
                    )
                    if mismatch:
                        if mismatch.differences:
                            self._require_equal_draws(name, *pair)
                        mismatch.variant = name
                        yield mismatch
                        if not mismatch.differences:
                            return
                self.compared += due
                after_step(step)
                before = snapshots[self.baseline] if by_tolerance else before
        if not self.compared:
            raise refusal(
                f"comparing every {options.every} steps", "The jobs ended before that.", "Compare more often."
            )

    def _draws_may_differ(self) -> bool:
        return any(_kernels(config) != _kernels(self.configs[self.baseline]) for config in self.configs.values())

    def _require_equal_draws(self, name: str, a: Snapshot, b: Snapshot) -> None:
        """A difference proves nothing if the jobs may have drawn different random numbers."""
        first, second = self.configs[self.baseline], self.configs[name]
        sources = {*a.unequal_draws, *b.unequal_draws} - ({OWN_GENERATOR} if first.device == second.device else set())
        if sources and _kernels(first) != _kernels(second):
            why = (
                f"They differ at step {a.step}, but that may be no fault. The model draws random numbers with "
                f"{min(sources)}, and compare cannot make those the same in both jobs."
            )
            fix = "Turn that randomness off for the comparison, for example with a dropout rate of 0."
            raise refusal(f"comparing {self.baseline} with {name}", why, fix)

    def _with_saved(self, snapshots: dict[str, Snapshot | None], step: int) -> dict[str, Snapshot | None]:
        return ({self._against.name: self._against.snapshot(step)} if self._against else {}) | snapshots

    def _check_same_run(self, name: str, a: Snapshot, b: Snapshot) -> Mismatch | None:
        """A mismatch in the step's data or in whether it was skipped."""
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
        check = self._checks[name]
        if self._options.compare_fn is not None:
            self.drifts[name].add(a.step, differences := [plain_difference(key, a, b) for key in keys])
            return self._call_compare_fn(name, a, b, differences)
        self.drifts[name].add(a.step, differences := check.measure(before, a, b, keys))
        if self._must_be_exact(name):
            failures, limit = [each for each in differences if each.absolute], "reproducible=true allows none"
        else:
            failures = check.failures(differences)
            limit = f"the tolerance is {check.tolerance:g}"
        return self._tensor_mismatch(name, a.step, failures, limit)

    def _call_compare_fn(self, name: str, a: Snapshot, b: Snapshot, differences: list[Difference]) -> Mismatch | None:
        assert self._options.compare_fn is not None
        failures = []
        for each in differences:
            try:
                self._options.compare_fn(self.baseline, name, each.key, a.tensors[each.key], b.tensors[each.key])
            except Mismatch:
                failures.append(each)
        return self._tensor_mismatch(name, a.step, failures, "by the given tolerances")

    def _tensor_mismatch(self, name: str, step: int, failures: list[Difference], limit: str) -> Mismatch | None:
        if not failures:
            return None
        failures = sorted(failures, key=lambda each: -each.relative)
        width = max(len(each.key) for each in failures[:_MAX_SHOWN])
        lines = [f"{name} differs from {self.baseline} at step {step} ({limit}):"]
        lines += [
            f"  {each.key:<{width}}  absolute error {each.absolute:<9.3g}  relative error {each.relative:.3g}"
            for each in failures[:_MAX_SHOWN]
        ]
        lines += [f"  and {len(failures) - _MAX_SHOWN} more"] if failures[_MAX_SHOWN:] else []
        return Mismatch("\n".join(lines), step, failures)

    def _must_be_exact(self, name: str) -> bool:
        ours, theirs = (
            replace(self.configs[each], slots=1, slots_per_gpu=1, run_dir=None) for each in (self.baseline, name)
        )
        return ours.reproducible and ours == theirs and not self._against and self._options.tolerance is None

    def _keeps_equal_buffers(self, name: str) -> bool:
        a, b = self.configs[self.baseline], self.configs[name]
        # A saved baseline has no record of its workers.
        workers = {self.hardware[each].workers if each in self.hardware else a.slots for each in (self.baseline, name)}
        has_one_size = isinstance(a.micro_batch_size, int) and a.micro_batch_size == b.micro_batch_size
        has_one_cut = a.micro_batch_tokens == b.micro_batch_tokens and a.global_batch_size == b.global_batch_size
        is_cut_alike = has_one_cut and (len(workers) == 1 or bool(a.micro_batch_tokens))
        return has_one_size or is_cut_alike or (a.reproducible and b.reproducible)

    def _keys(self, name: str, a: Snapshot, b: Snapshot) -> list[str]:
        """The keys to compare. Patterns match the `state_dict`'s names, and a matching name includes its gradient."""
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
        elif self._options.compare_fn is None and a.buffers and not self._keeps_equal_buffers(name):
            keys = [key for key in keys if key not in a.buffers]
            if not self.compared:
                self.notes.append(
                    f"Buffers are not compared for {name}: they depend on micro_batch_size. Give both the same."
                )
        # A saved baseline may have been recorded without outputs or gradients, or with them.
        for prefix, wanted in (
            (GRADIENT, self._options.gradients),
            (OUTPUT, self._options.outputs or self._options.evaluates),
        ):
            if not wanted or (self._against and not any(key.startswith(prefix) for key in a.tensors)):
                keys = [key for key in keys if not key.startswith(prefix)]
        return keys


def _kernels(config: Config) -> tuple[object, ...]:
    """The settings that decide which kernels draw a job's random numbers."""
    return config.device, config.amp, config.compile
