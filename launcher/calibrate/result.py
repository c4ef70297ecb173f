"""What `calibrate` prints and writes."""

import shlex
from dataclasses import asdict
from typing import Any

import yaml

from launcher.calibrate.headroom import HEADROOM
from launcher.calibrate.search import Calibration
from launcher.calibrate.trials import LOSS
from launcher.compare.snapshot import GRADIENT
from launcher.config.amp import AMPConfig
from launcher.precision.module_names import keep_fp32_override

_SHOWN_MODULES = 12


def describe(result: Calibration, configured: AMPConfig) -> str:
    """`configured` has the job's own settings."""
    amp, check = result.amp, result.check
    lines = [_describe_modules(result)] if result.works else []
    if check.worst is not None:
        key = check.worst.key
        what = "the loss" if key == LOSS else f"the gradient of {key.removeprefix(GRADIENT)}"
        what = {"the gradient of (all)": "the gradient", "the gradient of (norm)": "the gradient's norm"}.get(
            what, what
        )
        how = f"differs from fp32's by {check.worst.relative:.0%}" if check.worst.relative < 1e9 else "is not finite"
        lines.append(f"No settings were found for {amp.dtype} at {amp.level}. With the last ones, {what} {how}.")
    elif not result.works:
        lines.append(f"The model works in {amp.dtype} at {amp.level} only if all its matrix work stays in fp32.")
    if not result.works:
        others = ["amp.dtype=bf16"] * (amp.dtype == "fp16") + ["amp.level=O1"] * (amp.level == "O2")
        lines.append(f"  {f'Calibrate with {_either(others)}, or train' if others else 'Train'} with amp=none.")
        return "\n".join(lines)
    lines.append(
        f"On {check.steps} other steps, the error against fp32 is at most {check.loss_error:.2%} in the loss and "
        f"{check.gradient_error:.2%} in the gradient. The tolerance is {check.tolerance:.0%}."
    )
    if result.low_share is not None:
        lines.append(f"{result.low_share:.0%} of the matrix work runs in {amp.dtype}.")
    changes = overrides(amp, configured)
    lines.append(f"Add these overrides:\n  {' '.join(changes)}" if changes else "This job needs no other settings.")
    return "\n".join(lines)


def _either(choices: list[str]) -> str:
    return " or ".join(choices)


def _describe_modules(result: Calibration) -> str:
    if not result.kept:
        return f"No {'other ' * bool(result.amp.keep_fp32)}module needs fp32."
    lines = [f"These modules stay in fp32. In fp16, a value needs room to grow {HEADROOM} times, up to 65504."]
    if not any(result.kept.values()):
        lines = ["These modules stay in fp32."]
    for name, value in list(result.kept.items())[:_SHOWN_MODULES]:
        lines.append(f"  {name}: {f'values up to {value:.3g}' if value else 'for precision'}")
    if (more := len(result.kept) - _SHOWN_MODULES) > 0:
        lines.append(f"  and {more} more")
    return "\n".join(lines)


def overrides(amp: AMPConfig, configured: AMPConfig) -> list[str]:
    """The words that turn the job's own settings into `amp`, as they are typed in a shell."""
    changes = [f"amp.level={amp.level}"] * (amp.level != configured.level)
    changes += [keep_fp32_override(amp.keep_fp32)] * (amp.keep_fp32 != configured.keep_fp32)
    scales = {key: getattr(amp, key) for key in ("init_scale", "min_scale")}
    base = configured if configured.enabled else AMPConfig.default()
    return changes + [shlex.quote(f"amp.{k}={_number(v)}") for k, v in scales.items() if v != getattr(base, k)]


def as_file(amp: AMPConfig) -> str:
    """A file for `config=`, with all the settings that the result depends on."""
    values, usual = asdict(amp), asdict(AMPConfig(level=amp.level, dtype=amp.dtype))
    always = ("level", "dtype", "keep_fp32", *["init_scale"] * (amp.dtype == "fp16"))
    own = {key: _number(value) for key, value in values.items() if key in always or value != usual[key]}
    return "# Written by `python -m launcher calibrate`.\n" + yaml.safe_dump({"amp": own}, sort_keys=False)


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
