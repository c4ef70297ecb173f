"""Finding what in a batch its loss divides by, so that micro-batches with unequal items get the right weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from launcher.checks.cut.means import Mean
from launcher.engine.item_count import CountRule

_IGNORED = -100  # torch's default, and that of Transformers
_MAX_TENSORS = 64  # More are the examples' own, in a list.
_MAX_WEIGHTS = 1 << 22  # A larger tensor of floats is an input.
_TOLERANCE = 1e-3  # A divisor may be a sum in fp16, or have a small number added.
_MISSING: tuple[int | Literal["NaN"], ...] = (0, -1, _IGNORED, "NaN")  # what stands for a missing target among floats


@dataclass(frozen=True)
class Fit:
    """How well a rule explains one pass. A higher `score` is better."""

    score: tuple[float, ...]
    per_example: float | None  # its count for each example, if it has ignored nothing
    is_weak: bool = False  # The pass has no padding, so it does not show what the loss would ignore.


def fitting_rules(means: Sequence[Mean], tensors: Mapping[str, torch.Tensor], examples: float) -> dict[CountRule, Fit]:
    """The rules that give the divisor of most of the loss."""
    fits: dict[CountRule, Fit] = {}
    shares: dict[CountRule, float] = {}
    of_floats = rules_for_missing_floats(tensors)
    for mean in sorted(means, key=lambda each: -each.size):
        exact = (rule for rule, count in of_floats.items() if mean.targets is None and abs(count - mean.divisor) < 0.5)
        for rule in dict.fromkeys([*_candidates(mean, tensors), *exact]):
            if fit := _fit(rule, mean, tensors, examples):
                fits.setdefault(rule, fit)
                shares[rule] = shares.get(rule, 0.0) + mean.size
    return {rule: fit for rule, fit in fits.items() if shares[rule] > sum(mean.size for mean in means) / 2}


def weak_fits(means: Sequence[Mean], tensors: Mapping[str, torch.Tensor], examples: float) -> dict[CountRule, Fit]:
    """The rules that count all elements of a tensor, where most of the loss is divided by that number."""
    fits, half = {}, sum(mean.size for mean in means) / 2
    for path, tensor in tensors.items() if len(tensors) <= _MAX_TENSORS else ():
        for is_shifted in (False, True) if _can_be_counted(tensor) and tensor.dim() > 1 else ():
            count = tensor[..., int(is_shifted) :].numel()
            if count and sum(mean.size for mean in means if abs(mean.divisor - count) < 0.01) > half:
                fits[CountRule(path, "NaN", is_shifted)] = Fit((), count / examples, is_weak=True)
    return fits


def best_rule(passes: Sequence[Mapping[CountRule, Fit]]) -> tuple[CountRule | None, float | None]:
    """The best of the rules that fit all passes, and its count for each example if that has been the same in all."""
    rules = dict.fromkeys(rule for each in passes for rule, fit in each.items() if not fit.is_weak)
    fits = {
        rule: [each[rule] for each in passes if rule in each]
        for rule in rules
        if all(rule in each or _of_all_elements(rule) in each for each in passes)
    }
    if not fits:
        return None, None
    best = max(fits, key=lambda rule: (len(fits[rule]), min(fit.score for fit in fits[rule])))
    per_example = {fit.per_example for fit in fits[best]}
    return best, per_example.pop() if len(per_example) == 1 and len(fits[best]) == len(passes) else None


def weak_rule(passes: Sequence[Mapping[CountRule, Fit]]) -> CountRule | None:
    """For passes without padding: a rule that counts all elements of a tensor, if that fits them."""
    return next((rule for rule in passes[0] if all(rule in each and each[rule].is_weak for each in passes)), None)


def _of_all_elements(rule: CountRule) -> CountRule:
    return CountRule(rule.path, "NaN", rule.is_shifted)


def rules_for_missing_floats(tensors: Mapping[str, torch.Tensor]) -> dict[CountRule, float]:
    """Those that ignore something here, as in a depth map with holes, and their counts."""
    floats = [path for path, each in tensors.items() if each.is_floating_point() and _can_be_counted(each)]
    rules = [CountRule(path, value) for path in floats for value in _MISSING if len(tensors) <= _MAX_TENSORS]
    return {rule: count for rule in rules if (count := rule.count(tensors)) < tensors[rule.path].numel()}


def _can_be_counted(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_nested)
    return is_plain and tensor.dim() > 0 and tensor.numel() > 0


def _candidates(mean: Mean, tensors: Mapping[str, torch.Tensor]) -> Iterator[CountRule]:
    for path, tensor in tensors.items() if len(tensors) <= _MAX_TENSORS else ():
        if not _can_be_counted(tensor):
            continue
        ignored: list[int | None] = [None] if mean.is_counted and mean.targets is None else []
        if not tensor.is_floating_point():
            # Padding is at one of the ends.
            ends = torch.cat([tensor[..., 0].flatten(), tensor[..., -1].flatten()]).long() if tensor.dim() > 1 else None
            ignored += [mean.ignored, 0, *([] if ends is None else ends.unique().tolist()[:64])]
        elif tensor.numel() > _MAX_WEIGHTS or bool((tensor < 0).any()):
            continue
        elif _is_mask(tensor):
            ignored.append(0)
        for value in dict.fromkeys(ignored):
            if value is None or tensor.dtype.is_signed or value >= 0:
                for is_shifted in (False, True) if tensor.dim() > 1 else (False,):
                    yield CountRule(path, value, is_shifted, mean.class_weights)
                if tensor.dim() == 2 and mean.targets is not None and torch.equal(tensor[1:].flatten(), mean.targets):
                    yield CountRule(path, value, True, mean.class_weights, is_time_first=True)


def _is_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _fit(rule: CountRule, mean: Mean, tensors: Mapping[str, torch.Tensor], examples: float) -> Fit | None:
    try:
        count = rule.count(tensors)
    except IndexError:  # These are no classes.
        return None
    # Other divisors are exact. With a tolerance, any rare value in an image would seem to be ignored.
    is_rounded = mean.is_counted and (mean.targets is None or mean.class_weights)
    if not count or not abs(count - mean.divisor) <= (_TOLERANCE * count if is_rounded else 0.01):
        return None
    tensor = tensors[rule.path]
    values, is_mask = rule.values(tensors), _is_mask(tensor)
    is_all = count == values.numel()
    if is_all:
        # Any value that is not there would fit, so only those count that are known to mean "ignored".
        means_ignored = rule.ignored in (mean.ignored, None) or (rule.ignored == 0 and is_mask and tensor.dim() > 1)
        if not (mean.is_counted and means_ignored):
            return None
    elif count == examples and not mean.is_counted:
        return None
    in_place = is_target = False
    if mean.targets is not None and isinstance(rule.ignored, int):
        # Transformers shifts the labels, and pads their end.
        forms = [values, functional.pad(values.long(), (0, 1), value=rule.ignored)] if rule.is_shifted else [values]
        kept = mean.targets != mean.ignored
        for form in (each.flatten() for each in forms if each.numel() == len(kept)):
            in_place = torch.equal(form != rule.ignored, kept)
            is_target = in_place and torch.equal(form[kept].long(), mean.targets[kept].long())
        if not is_target and (mean.class_weights or (tensor.dim() == 1 and not is_mask)):
            return None
    place = list(tensors).index(rule.path)
    is_labels = is_target and ("label" in rule.path.lower() or place == len(tensors) - 1)
    certain = in_place, -abs(count - mean.divisor), rule.path == mean.source
    likely = is_labels, is_mask, is_target, rule.ignored == _IGNORED, place
    return Fit(certain + likely, count / examples if is_all and not rule.class_weights else None)
