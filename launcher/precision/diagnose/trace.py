"""Reading a model's precision: the ops of one micro-batch, and the cause of an overflow."""

import math

import torch

from launcher.config.amp import AMPConfig
from launcher.precision.diagnose.fixes import suggest_fixes
from launcher.precision.diagnose.recorder import OpRecord as OpRecord
from launcher.precision.diagnose.recorder import Recorder
from launcher.precision.diagnose.replay import Overflow, Run, replay, replay_under, restoring_state
from launcher.precision.levels import Precision


def trace(model: torch.nn.Module, precision: Precision, run: Run) -> list[OpRecord]:
    """The ops that return floating-point tensors while `run` computes the loss of one micro-batch, in order."""
    recorder = Recorder(model, precision)
    with restoring_state(model, precision.device), recorder.watching(), precision.forward(recorder.observe):
        run()
    return recorder.records


def diagnose(model: torch.nn.Module, precision: Precision, run: Run, scale: float) -> str:
    """A few lines on where the loss or a gradient stops being finite, and what to try. "" if none does.

    `run` is called several times, and must compute the same loss each time. Gradients are left as None.
    """
    overflow = replay(model, precision, run, scale)
    if overflow is None:
        return ""
    if overflow.origin.record is None:
        return _describe_nonfinite_start(model)
    lines = [_describe(overflow, scale)]
    if precision.dtype_name == "fp32" or replay_under(model, AMPConfig(), precision.device, run, 1.0):
        lines.append("It happens in fp32 too, so precision is not the cause. Check that op's inputs, and optimizer.lr.")
    elif found := suggest_fixes(model, precision, run, scale, overflow):
        lines.append(f"Try {found[0]}")
        lines.extend(f"or {fix}" for fix in found[1:])
    else:
        lines.append("Try amp.level=O0")
    return "\n".join(lines)


def _describe_nonfinite_start(model: torch.nn.Module) -> str:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            fix = "Check the initial weights, and try a lower optimizer.lr or clip_norm=1."
            if parameter.dtype is torch.float16:
                fix += " If it is only too large for fp16, try amp.level=O1 or amp.dtype=bf16."
            return f"The weight {name} was not finite before the forward pass.\n{fix}"
    for name, buffer in model.named_buffers():
        # A buffer that holds only -inf is a mask.
        if buffer.is_floating_point() and (buffer.isnan().any() or buffer.isposinf().any()):
            return f"The buffer {name}, or else the input batch, was not finite before the forward pass."
    return "The input batch was not finite before the forward pass.\nCheck the data; no precision setting will help."


def _describe(overflow: Overflow, scale: float) -> str:
    origin, record = overflow.origin, overflow.origin.record
    assert record is not None
    place = {None: "the recipe's loss", "": "the model's own forward"}.get(record.module, f"module {record.module}")
    value = "NaN" if math.isnan(record.largest) else "inf"
    first = f"The first non-finite value came from {record.op} in {place}"
    if origin.backward:
        first += f", in the backward pass at loss scale {scale:g}"
    elif overflow.loss_is_finite:
        first += "; the loss stayed finite, its gradient did not"
    dtype = record.dtypes_out[0]
    second = f"Inputs up to {origin.largest_input:.3g} gave {value} in {dtype}, whose maximum is {record.limit:.5g}"
    return f"{first}.\n{second}."
