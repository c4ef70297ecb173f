"""Reading a model's precision: the ops of one micro-batch, and the cause of an overflow."""

import math

import torch

from launcher.config.amp import AMPConfig
from launcher.precision.diagnose.fixes import lower_scales, precision_fixes, scale_fixes
from launcher.precision.diagnose.isolation import isolated
from launcher.precision.diagnose.recorder import OpRecord
from launcher.precision.diagnose.replay import Overflow, ReplayFailed, Run, StepReplay, record_ops
from launcher.precision.levels import Precision


def trace(model: torch.nn.Module, precision: Precision, run: Run) -> list[OpRecord]:
    """The ops that return floating-point tensors while `run` computes the loss of one micro-batch, in order."""
    with isolated(model, precision.device):
        return record_ops(model, precision, run)


def diagnose(step: StepReplay, scale: float) -> str:
    """A few lines on where the loss or a gradient stops being finite, and what to try. "" if none does.

    Of several causes in one step it names the hardest to cure: one that fp32 has too, then one that no loss scale
    prevents, and then one that a lower scale does.
    """
    lines = []
    try:
        at_scale = step.overflow(scale)
        if at_scale is None:
            return ""
        is_fp32 = step.precision.dtype_name == "fp32"
        lasting = step.overflow(lower_scales(scale)[-1]) if at_scale.loss_is_finite and not is_fp32 else at_scale
        if lasting is None:
            lines.append(_describe(at_scale, f"at loss scale {scale:g}"))
            fixes = scale_fixes(step, scale)
        else:
            lines.append(_describe(lasting, "at any loss scale"))
            in_fp32 = lasting if is_fp32 else step.overflow(1.0, AMPConfig())
            if in_fp32 and in_fp32.origin.record is None:
                return _describe_nonfinite_start(step.model)
            if in_fp32:
                advice = "It happens in fp32 too, so precision is not the cause. Check that op's inputs."
                return f"{_describe(in_fp32, 'at any loss scale')}\n{advice}"
            fixes = precision_fixes(step, scale, lasting)
        lines += [f"Try {fixes[0]}", *(f"or {fix}" for fix in fixes[1:])]
    except ReplayFailed as error:
        lines.append(f"The step could not be run again to find out more: {error}")
    return "\n".join(lines)


def _describe_nonfinite_start(model: torch.nn.Module) -> str:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            fix = "Check the initial weights. If training made it so, start a new run with a lower optimizer.lr."
            if parameter.dtype is torch.float16:
                fix += " If it is only too large for fp16, use amp.level=O1 or amp.dtype=bf16."
            return f"The weight {name} was not finite before the forward pass.\n{fix}"
    for name, buffer in model.named_buffers():
        # A buffer that holds only -inf is a mask.
        if buffer.is_floating_point() and (buffer.isnan().any() or buffer.isposinf().any()):
            return f"The buffer {name}, or else the input batch, was not finite before the forward pass."
    return "The input batch was not finite before the forward pass.\nCheck the data; no precision setting will help."


def _describe(overflow: Overflow, at_scale: str) -> str:
    origin, record = overflow.origin, overflow.origin.record
    if record is None:
        return "A value was not finite before the forward pass."
    place = {None: "the recipe's loss", "": "the model's own forward"}.get(record.module, f"module {record.module}")
    value = "NaN" if math.isnan(record.largest) else "inf"
    first = f"The first non-finite value came from {record.op} in {place}"
    if origin.backward:
        first += f", in the backward pass {at_scale}"
    elif overflow.loss_is_finite:
        first += "; the loss stayed finite, its gradient did not"
    dtype = record.dtypes_out[0]
    second = f"Inputs up to {origin.largest_input:.3g} gave {value} in {dtype}, whose maximum is {record.limit:.5g}"
    return f"{first}.\n{second}."
