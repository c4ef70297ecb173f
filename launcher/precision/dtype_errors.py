"""Explaining an error that an op raised because of a 16-bit tensor."""

import re
import traceback
from pathlib import Path

import torch

from launcher.config.amp import AMPConfig
from launcher.errors import Refusal, TrainingError
from launcher.precision.module_names import keep_fp32_override, shorten, siblings
from launcher.precision.modules import running_modules

_ABOUT_DTYPES = re.compile(r"Half|BFloat16|\bb?float16|mixed dtype")
_NOT_USERS = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")


def explain_dtype_error(error: Exception, model: torch.nn.Module, amp: AMPConfig) -> TrainingError | None:
    """The error with the override that avoids it. None if it is about something else."""
    if not (text := _about_dtypes(error)):
        return None
    modules = dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    calls = [(module, is_cast) for module, is_cast in running_modules(error) if names.get(module)]
    fixes = []
    if calls:
        # The innermost module that was called with autocast on, or else the outermost that was called with it off.
        module = next((module for module, is_cast in reversed(calls) if is_cast), calls[0][0])
        if type(module).__module__.startswith("torch."):
            same = siblings(names[module], list(modules))
        else:
            same = {name for name, other in modules.items() if name and type(other) is type(module)}
        keep = keep_fp32_override([*amp.keep_fp32, *shorten(same, list(modules))])
        fixes.append(f"amp.level=O2 {keep}" if amp.level == "O3" else keep)
    if amp.level != "O1":
        fixes.append("amp.level=O1")
    if not fixes:
        return None
    where = f"Module {names[module]}" if calls else "The forward pass"
    lines = [f"{where} cannot run in {amp.dtype} at {amp.level}: {text}"]
    lines += _users_line(error)
    if amp.level != "O1":
        lines.append(f"At {amp.level} the weights are in {amp.dtype}, also where the model turns autocast off.")
    if calls and not any(is_cast for _, is_cast in calls):
        lines.append("amp.keep_fp32 must name every module that is called there with autocast off.")
    lines += [f"Try {fixes[0]}", *(f"or {fix}" for fix in fixes[1:])]
    return TrainingError("\n  ".join(lines))


def explain_widened_weights(error: Exception) -> TrainingError | None:
    """For a model that came in 16 bits, and runs without AMP."""
    if not (text := _about_dtypes(error)):
        return None
    fix = "The model came in 16 bits, and is trained in fp32. Remove your own cast to 16 bits, or use amp=bf16."
    return TrainingError("\n  ".join([f"The forward pass cannot run in fp32: {text}", *_users_line(error), fix]))


def _about_dtypes(error: Exception) -> str:
    """The line of torch's message that names a 16-bit dtype, or ""."""
    lines = [] if isinstance(error, TrainingError | Refusal) else str(error).splitlines()
    return next(filter(_ABOUT_DTYPES.search, lines), "").strip()


def _users_line(error: Exception) -> list[str]:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_NOT_USERS)]
    return [f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]
