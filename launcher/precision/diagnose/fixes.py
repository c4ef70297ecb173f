"""Finding overrides that prevent an overflow. Each is tried on the whole step before it is offered."""

from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.config import op_lists
from launcher.config.amp import MODES, OP_LISTS, AMPConfig, OpMoves
from launcher.precision.diagnose.replay import Overflow, ReplayFailed, StepReplay
from launcher.precision.module_names import is_inside, keep_fp32_override, shorten, siblings

# Each try costs a forward and a backward pass, and the last one costs a whole step.
_MAX_OPS, _MAX_MODULES = 6, 12
# The same layer in another block is kept in fp32 too, if its values reach this fraction of the dtype's range. Later
# batches would probably overflow there.
_NEAR_LIMIT = 1 / 8
# After this many blocks have overflowed in the same layer, that layer is kept in all blocks.
_MAX_SIBLINGS = 3
# Below this loss scale, the gradients that do not overflow would mostly underflow.
_LOWEST_SCALE = 2.0**-12


@dataclass(frozen=True)
class _Fix:
    """Overrides, with the number of op calls that they move to fp32."""

    overrides: str
    size: int


def lower_scales(scale: float) -> list[float]:
    """The loss scales that are tried against an overflow in the backward pass, the highest first."""
    scales = [scale / 16]
    while scales[-1] / 16 >= _LOWEST_SCALE:
        scales.append(scales[-1] / 16)
    return scales


def scale_fixes(step: StepReplay, scale: float) -> list[str]:
    """For an overflow that the last of `lower_scales` prevents."""
    amp, (*others, lowest) = step.precision.amp, lower_scales(scale)
    lower = next((each for each in others if step.overflow(each) is None), lowest)
    keys = ["init_scale", "min_scale"] if amp.dynamic_loss_scaling and lower < amp.min_scale else ["init_scale"]
    return [" ".join(f"amp.{key}={_number(lower)}" for key in keys), *_use_bf16(step)]


def precision_fixes(step: StepReplay, scale: float, overflow: Overflow) -> list[str]:
    """For an overflow that no loss scale prevents, and that does not happen in fp32. The smallest change is first."""
    amp = step.precision.amp
    # Try at the lowest scale that the run can reach: lowering the scale handles any backward overflow that remains.
    scale = min(scale, amp.min_scale) if amp.dynamic_loss_scaling else scale
    prefix = ""
    if amp.level == "O3":
        # O3 keeps nothing in fp32. O1 can, and goes with every other setting.
        amp, prefix = replace(amp, level="O1"), "amp.level=O1 "
        if (at_o1 := step.overflow(scale, amp)) is None:
            return [prefix.strip(), *_use_bf16(step)]
        overflow = at_o1
    found = []
    for search in (_move_ops, _keep_modules) if amp.level == "O1" else (_keep_modules,):
        with suppress(ReplayFailed):
            found.append(search(step, amp, scale, overflow))
    fixes = [prefix + fix.overrides for fix in sorted(filter(None, found), key=lambda fix: fix.size)]
    return [*fixes, *_use_bf16(step)] or ["amp.level=O0"]


def _number(value: float) -> str:
    return str(int(value)) if value == int(value) else repr(value)


def _move_ops(step: StepReplay, amp: AMPConfig, scale: float, first: Overflow) -> _Fix | None:
    """Moves the op that overflowed to fp32, and repeats that while another op overflows."""
    overflow, added = first, set()
    moves = {name: [op_lists.plain_name(op) for op in getattr(amp.ops, name)] for name in OP_LISTS}
    changed = {"fp32"}
    for _ in range(_MAX_OPS):
        record = overflow.origin.record
        if record is None or overflow.origin.backward or record.op in moves["fp32"]:
            return None
        for name, ops in moves.items():
            if record.op in ops:
                ops.remove(record.op)
                changed.add(name)
        moves["fp32"].append(record.op)
        added.add(record.op)
        left = step.overflow(scale, replace(amp, ops=OpMoves(**moves)))
        if left is None:
            overrides = " ".join(f"amp.ops.{name}=[{','.join(moves[name])}]" for name in OP_LISTS if name in changed)
            return _Fix(overrides, sum(count for (_, op), count in first.calls.items() if op in added))
        overflow = left
    return None


def _keep_modules(step: StepReplay, amp: AMPConfig, scale: float, first: Overflow) -> _Fix | None:
    """Keeps the module that overflowed in fp32, and repeats that while another module overflows."""
    names = [name for name, _ in step.model.named_modules()]
    overflow: Overflow | None = first
    added: set[str] = set()
    ops: set[str] = set()

    def keeping(modules: set[str]) -> AMPConfig:
        return replace(amp, keep_fp32=[*amp.keep_fp32, *shorten(modules, names)])

    for _ in range(_MAX_MODULES):
        if overflow is None:
            break
        record = overflow.origin.record
        if record is None or not record.module or is_inside(record.module, added):
            return None
        same_layer = siblings(record.module, names)
        added |= same_layer if len(added & same_layer) >= _MAX_SIBLINGS else {record.module}
        ops.add(record.op)
        overflow = step.overflow(scale, keeping(added))
    if overflow is not None:
        return None
    if others := set().union(*(siblings(name, names) for name in added)) - added:
        peaks = step.peaks(keeping(added))
        near = {name for name in others if any(peaks.get((name, op), 0.0) >= _NEAR_LIMIT for op in ops)}
        if near and step.overflow(scale, keeping(added | near)) is None:
            added |= near
    size = sum(count for (module, _), count in first.calls.items() if module and is_inside(module, added))
    return _Fix(keep_fp32_override(keeping(added).keep_fp32), size)


def _use_bf16(step: StepReplay) -> list[str]:
    amp = step.precision.amp
    if amp.dtype != "fp16":
        return []
    mode, overrides = amp.precision_mode, "amp.dtype=bf16"
    if mode and MODES[mode]:
        mode = "allow_fp32_to_bf16" if mode == "allow_fp32_to_fp16" else "allow_mix_precision_bf16"
        overrides += f" amp.precision_mode={mode}"
    try:
        return [] if step.overflow(1.0, replace(amp, dtype="bf16", precision_mode=mode)) else [overrides]
    except ReplayFailed:  # This GPU may have no bf16.
        return []
