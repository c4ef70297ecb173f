"""Whether one step of a variant equals the baseline's, within the rounding error of their dtypes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from launcher.compare.snapshot import GRADIENT, OUTPUT, Snapshot
from launcher.config.amp import dtype_of, lowest_dtype
from launcher.config.schema import Config

# The error of all weights together, and after `grad:` of all gradients.
WHOLE = "(all)"

# The largest relative errors that pass in one step, by the less precise dtype: for the whole model, for one tensor in
# `_STEPS_IN_A_ROW` steps, and for one tensor once. One tensor gets more room, because rounding can flip the sign of
# many inputs of a ReLU at once, which changes a small tensor a lot. docs/guides/compare.md has figures.
TOLERANCES = {"fp32": (0.005, 0.01, 0.05), "fp16": (0.1, 0.2, 0.75), "bf16": (0.2, 0.3, 0.75), "fp8": (0.7, 0.9, 2.0)}

_STEPS_IN_A_ROW = 3
_EPSILON = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
# A tensor whose values are noise, such as the gradient of a bias before a normalisation, is measured against this
# fraction of the typical value of its kind.
_FLOOR = 0.1


@dataclass(frozen=True)
class Difference:
    """One tensor's largest absolute error, and its relative error."""

    key: str
    absolute: float
    relative: float


class Mismatch(AssertionError):
    """The engine `variant` differs from the baseline at `step`.

    `differences` has the tensors that differ. It is empty if the cause is something else, such as a skipped step.
    """

    def __init__(self, message: str, step: int = 0, differences: Iterable[Difference] = ()) -> None:
        super().__init__(message)
        self.step, self.differences, self.variant = step, list(differences), ""


class ToleranceCheck:
    """Measures the errors between two jobs that start each step from the same weights, and decides if they pass."""

    def __init__(self, baseline: Config, variant: Config, tolerance: float | None = None) -> None:
        pair = (baseline, variant)
        by_dtype = max(TOLERANCES[lowest_dtype(config.amp)] for config in pair)
        self.tolerance, self._repeated_limit, self._single_limit = by_dtype if tolerance is None else (tolerance,) * 3
        self._streaks: dict[str, int] = {}
        # Weights are rounded as they are stored, which at O3 is in the low dtype.
        self._epsilon = max(_EPSILON[dtype_of(c.amp) if c.amp.level == "O3" else "fp32"] for c in pair)

    def measure(self, before: Snapshot, a: Snapshot, b: Snapshot, keys: Iterable[str]) -> list[Difference]:
        """Each tensor's error relative to the baseline's tensor or, for a weight, to its change in this step.

        A weight's elements are weighted by the size of their gradient. Where a gradient is only rounding noise, Adam
        still moves the element by a whole learning rate, in an arbitrary direction that does not matter.
        """
        sizes: dict[str, tuple[float, float, float, int]] = {}
        weights = before.state()
        for key in keys:
            (error, size, absolute), slack = _error(key, a, b), 0.0
            if key in weights and key not in a.buffers:
                gradient = a.tensors.get(GRADIENT + key)
                weight = 1.0 if gradient is None else _real(gradient).abs()
                slack = self._epsilon * _norm(size * weight)
                error, size = error * weight, (size - _real(before.tensors[key]).nan_to_num(0, 0, 0)) * weight
            sizes[key] = (
                absolute,
                max(_norm(error) - slack, 0.0) if math.isfinite(absolute) else math.inf,
                _norm(size),
                size.numel(),
            )

        differences, typical = [], {}
        for kind, whole in (("weight", WHOLE), ("gradient", GRADIENT + WHOLE)):
            if own := [value for key, value in sizes.items() if _kind(key, a) == kind]:
                absolutes, distances, lengths, counts = zip(*own, strict=True)
                typical[kind] = math.hypot(*lengths) / math.sqrt(max(1, sum(counts)))
                differences.append(
                    Difference(whole, max(absolutes), _ratio(math.hypot(*distances), math.hypot(*lengths)))
                )
        for key, (absolute, distance, length, count) in sizes.items():
            floor = _FLOOR * typical.get(_kind(key, a), 0.0) * math.sqrt(count)
            differences.append(Difference(key, absolute, _ratio(distance, max(length, floor))))
        return differences

    def failures(self, differences: list[Difference]) -> list[Difference]:
        """The tensors over the tolerance, if this step's `differences` are more than rounding explains."""
        over = [each for each in differences if not each.relative <= self.tolerance]
        self._streaks = {
            each.key: self._streaks.get(each.key, 0) + 1 for each in over if each.relative > self._repeated_limit
        }
        is_whole_model = any(each.key.endswith((WHOLE, "(norm)")) or each.key.startswith(OUTPUT) for each in over)
        is_large = any(not each.relative <= self._single_limit for each in over)
        return over if is_whole_model or is_large or _STEPS_IN_A_ROW in self._streaks.values() else []


def plain_difference(key: str, a: Snapshot, b: Snapshot) -> Difference:
    """The error relative to the baseline's tensor."""
    error, size, absolute = _error(key, a, b)
    return Difference(key, absolute, _ratio(_norm(error), _norm(size)) if math.isfinite(absolute) else math.inf)


def _error(key: str, a: Snapshot, b: Snapshot) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The difference, the baseline's finite values, and the largest difference. Equal NaNs and infinities agree."""
    ours, theirs = _real(a.tensors[key]), _real(b.tensors[key])
    error = torch.where((ours == theirs) | (ours.isnan() & theirs.isnan()), 0.0, ours - theirs)
    return error, ours.nan_to_num(0, 0, 0), float(error.abs().max()) if error.numel() else 0.0


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _kind(key: str, snapshot: Snapshot) -> str:
    """The kind of tensor: "weight", "gradient" or "other". Tensors of one kind have a similar magnitude."""
    if key.startswith(OUTPUT) or key.endswith("(norm)") or key in snapshot.buffers:
        return "other"
    return "gradient" if key.startswith(GRADIENT) else "weight" if GRADIENT + key in snapshot.tensors else "other"


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
