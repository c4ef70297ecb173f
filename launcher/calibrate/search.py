"""The search: keep what lacks headroom, choose the loss scale, check on other batches, and keep more if that fails."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch

from launcher.calibrate.headroom import keeping, large_values, modules_without_headroom
from launcher.calibrate.matrix_work import low_share
from launcher.calibrate.trials import LOSS, Pass, Trials
from launcher.compare.snapshot import GRADIENT, Snapshot
from launcher.compare.tolerance import WHOLE, Difference, ToleranceCheck
from launcher.config.amp import AMPConfig
from launcher.config.schema import Config
from launcher.errors import TrainingError
from launcher.precision.module_names import is_inside, siblings

# The scaled gradients must be able to grow by this factor. A dynamic scale follows a slower growth by itself.
SCALE_HEADROOM = 4
_LOWEST_SCALE = 2.0**-12
# After a failed check, the search goes on with the step that failed, and then checks on new batches.
_ROUNDS = 4
_MIN_CHECKED_STEPS = 3  # The comparer's tolerance for one tensor needs that many in a row.

Step = list[list[Pass]]  # by phase


@dataclass(frozen=True)
class Check:
    """The largest relative errors against fp32. `failed` has the first phase's step that is over the tolerance."""

    steps: int
    loss_error: float
    gradient_error: float
    tolerance: float
    failed: list[Pass]
    worst: Difference | None


@dataclass(frozen=True)
class Calibration:
    """The last settings that were tried. `kept` has the added modules, with the value that lacked headroom, if any."""

    amp: AMPConfig
    kept: dict[str, float | None]
    check: Check
    low_share: float | None

    @property
    def works(self) -> bool:
        return not self.check.failed and self.low_share != 0


def steps_to_check(recorded: int) -> int:
    return max(_MIN_CHECKED_STEPS, recorded // 4)


def calibrate(
    trials: Trials, amp: AMPConfig, steps: Iterator[Step], recorded: int, tell: Callable[[str], None]
) -> Calibration:
    """Starts from `amp`. It reads `recorded` steps for the ranges, and later ones for the checks."""
    seen = list(islice(steps, recorded))
    hard: list[list[Pass]] = []
    for_accuracy: set[str] = set()
    _require_finite_fp32(trials, seen[0])
    for number in range(1, _ROUNDS + 1):
        passes = [each for step in seen for phase in step for each in phase]
        large: dict[str, float] = {}
        if amp.dtype == "fp16":
            tell(f"Recording the range of each module in fp32, on {len(seen)} steps.")
            large = modules_without_headroom(trials, amp, large_values(trials, passes))
        # The scale rises above the configured one only when precision is short.
        highest = amp.max_scale if hard else amp.init_scale or 1.0
        if hard:
            tell("Looking for the modules that need more precision.")
            for_accuracy = _modules_for_accuracy(trials, keeping(trials, amp, large), hard, highest)
        chosen = _with_scale(trials, keeping(trials, amp, {*large, *for_accuracy}), passes, highest)
        fresh = list(islice(steps, steps_to_check(recorded)))
        tell(f"Checking the loss and the gradients against fp32, on {len(fresh)} other steps.")
        checked = check(trials, chosen, fresh)
        if not checked.failed or number == _ROUNDS or (hard and check(trials, chosen, [[*hard]]).failed):
            break
        seen += fresh
        hard.append(checked.failed)
    kept = {name: large.get(name) for name, _ in trials.model.named_modules() if name in {*large, *for_accuracy}}
    return Calibration(chosen, kept, checked, low_share(trials, chosen, [*chain(*fresh[0])]))


def _require_finite_fp32(trials: Trials, step: Step) -> None:
    for passes in step:
        if not all(tensor.isfinite().all() for tensor in trials.step(AMPConfig(), passes).tensors.values()):
            raise TrainingError(
                "The loss or a gradient is not finite in fp32, so precision is not the cause.\n"
                "  Train with amp=none. Its diagnosis names the op."
            )


def check(
    trials: Trials, amp: AMPConfig, steps: Sequence[Step], references: dict[int, Snapshot] | None = None
) -> Check:
    """Stops at the first step that fails. `references` keeps the results in fp32 for later calls."""
    tolerances: dict[str, ToleranceCheck] = {}
    errors = {LOSS: 0.0, GRADIENT + WHOLE: 0.0}
    for passes in chain(*steps):
        tolerance = tolerances.setdefault(passes[0].phase, ToleranceCheck(Config(), Config(amp=amp)))
        exact = (references or {}).get(id(passes)) or trials.step(AMPConfig(), passes)
        if references is not None:
            references[id(passes)] = exact
        low = trials.step(amp, passes)
        low = replace(low, tensors={key: low.tensors.get(key, torch.zeros_like(t)) for key, t in exact.tensors.items()})
        differences = tolerance.measure(exact, exact, low, exact.tensors)
        errors |= {each.key: max(each.relative, errors[each.key]) for each in differences if each.key in errors}
        if failures := tolerance.failures(differences):
            worst = max(failures, key=lambda each: (each.key == LOSS, each.relative))
            return Check(len(steps), errors[LOSS], errors[GRADIENT + WHOLE], tolerance.tolerance, passes, worst)
    return Check(len(steps), errors[LOSS], errors[GRADIENT + WHOLE], tolerance.tolerance, [], None)


def _with_scale(trials: Trials, amp: AMPConfig, passes: Sequence[Pass], highest: float) -> AMPConfig:
    """`amp` with the highest loss scale, up to `highest`, at which all gradients have headroom."""
    if amp.dtype != "fp16":
        return amp
    scale = highest
    with trials.at(amp) as precision:
        for each in passes:
            while scale > _LOWEST_SCALE:
                loss, gradients = trials.backward(precision, each, scale * SCALE_HEADROOM)
                # No scale helps against a loss that is not finite. The check reports it.
                if not loss.isfinite() or all(gradient.isfinite().all() for gradient in gradients.values()):
                    break
                scale /= 2
    lowest = (
        min(amp.min_scale, scale / 16) if amp.dynamic_loss_scaling and scale < 16 * amp.min_scale else amp.min_scale
    )
    return replace(amp, init_scale=scale, min_scale=lowest)


def _modules_for_accuracy(trials: Trials, amp: AMPConfig, hard: list[list[Pass]], highest: float) -> set[str]:
    """The fewest layers that this search finds, with which these steps pass. Empty if there are none.

    It starts with all modules in fp32, and returns one layer after another to the low dtype, in all blocks at once.
    """
    references: dict[int, Snapshot] = {}

    def passes_with(modules: set[str]) -> bool:
        scaled = _with_scale(trials, keeping(trials, amp, modules), [*chain(*hard)], highest)
        result = check(trials, scaled, [hard], references)
        return not result.failed and max(result.loss_error, result.gradient_error) <= result.tolerance / 2

    with trials.at(amp) as precision:
        records = [record for each in chain(*hard) for record in trials.ops(precision, each)]
    active = {record.module for record in records if record.module}
    modules = {name: module for name, module in trials.model.named_modules() if name in active}
    kept = set(modules)
    if passes_with(set()) or not passes_with(kept):
        return set()

    def weights(names: set[str]) -> int:
        return sum(parameter.numel() for name in names for parameter in modules[name].parameters())

    # A module comes before those in it, since keeping it keeps them all.
    layers = {min(group): group for group in (siblings(name, list(modules)) for name in modules)}
    for name in sorted(layers, key=lambda name: (name.count("."), -weights(layers[name]))):
        if not is_inside(name, kept - {name}) and passes_with(kept - layers[name]):
            kept -= layers[name]
    return {name for name in kept if not is_inside(name, kept - {name})}
