"""Finding an override that prevents an overflow. Each is tried on the micro-batch before it is offered."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from launcher.config import op_lists
from launcher.config.amp import MODES, OP_LISTS, AMPConfig, OpMoves
from launcher.errors import Refusal
from launcher.precision.diagnose.replay import Overflow, Run, replay, replay_under
from launcher.precision.levels import Precision

# Each try costs a forward and a backward pass.
_MAX_TRIES = 6

_Trial = Callable[[AMPConfig], Overflow | None]


def suggest_fixes(
    model: torch.nn.Module, precision: Precision, run: Run, scale: float, overflow: Overflow
) -> list[str]:
    """Overrides under which the loss and the gradients are finite, the smallest change first."""
    amp = precision.amp

    def trial(other: AMPConfig) -> Overflow | None:
        try:
            return replay_under(model, other, precision.device, run, scale)
        except Refusal:
            return overflow

    found = []
    if overflow.origin.backward:
        found.append(_lower_scale(amp, scale, lambda lower: replay(model, precision, run, lower)))
    else:
        # Try at the lowest scale that the run can reach: lowering the scale handles any backward overflow that remains.
        scale = min(scale, amp.min_scale) if amp.dynamic_loss_scaling else scale
    if not any(found):
        if amp.level == "O1":
            found.append(_move_ops(amp, overflow, trial))
        found.append(_keep_modules(amp, overflow, trial))
    if amp.dtype == "fp16":
        found.append(_use_bf16(amp, trial))
    return [fix for fix in found if fix]


def _listed(key: str, values: Iterable[str]) -> str:
    return f"{key}=[{','.join(values)}]"


def _lower_scale(amp: AMPConfig, scale: float, trial: Callable[[float], Overflow | None]) -> str | None:
    for _ in range(_MAX_TRIES):
        scale /= 16
        if trial(scale) is None:
            return f"amp.{'min_scale' if amp.dynamic_loss_scaling else 'init_scale'}={scale!r}"
    return None


def _move_ops(amp: AMPConfig, overflow: Overflow, trial: _Trial) -> str | None:
    """Moves the op that overflowed to fp32, and repeats that while another op overflows."""
    moves = {name: [op_lists.plain_name(op) for op in getattr(amp.ops, name)] for name in OP_LISTS}
    changed = {"fp32"}
    for _ in range(_MAX_TRIES):
        record = overflow.origin.record
        if record is None or overflow.origin.backward or record.op in moves["fp32"]:
            return None
        for name, ops in moves.items():
            if record.op in ops:
                ops.remove(record.op)
                changed.add(name)
        moves["fp32"].append(record.op)
        left = trial(replace(amp, ops=OpMoves(**moves)))
        if left is None:
            return " ".join(_listed(f"amp.ops.{name}", moves[name]) for name in OP_LISTS if name in changed)
        overflow = left
    return None


def _keep_modules(amp: AMPConfig, overflow: Overflow, trial: _Trial) -> str | None:
    """Keeps the module that overflowed in fp32, and repeats that while another module overflows."""
    added: list[str] = []
    for _ in range(_MAX_TRIES):
        record = overflow.origin.record
        if record is None or not record.module or record.module in added:
            return None
        added = [name for name in added if not name.startswith(f"{record.module}.")] + [record.module]
        patterns = [*amp.keep_fp32, *added]
        left = trial(replace(amp, keep_fp32=patterns))
        if left is None:
            return _listed("amp.keep_fp32", patterns)
        overflow = left
    return None


def _use_bf16(amp: AMPConfig, trial: _Trial) -> str | None:
    mode, override = amp.precision_mode, "amp.dtype=bf16"
    if mode and MODES[mode]:
        mode = "allow_fp32_to_bf16" if mode == "allow_fp32_to_fp16" else "allow_mix_precision_bf16"
        override += f" amp.precision_mode={mode}"
    return override if trial(replace(amp, dtype="bf16", precision_mode=mode)) is None else None
