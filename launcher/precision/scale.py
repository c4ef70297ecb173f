"""The loss scale: an immutable value, whose `update` returns the next one."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from launcher.config.amp import AMPConfig


@dataclass(frozen=True)
class LossScale:
    """The loss scale and its counters. Checkpoints store the field names, so they must not change."""

    amp: AMPConfig
    value: float
    clean_steps: int = 0  # since the last overflow or growth
    strikes: int = 0  # overflows since the scale last changed
    skips_in_a_row: int = 0

    @classmethod
    def initial(cls, amp: AMPConfig) -> "LossScale":
        return cls(amp, float(amp.init_scale or 1.0) if amp.enabled else 1.0)

    @classmethod
    def restored(cls, amp: AMPConfig, saved: dict[str, Any]) -> "LossScale":
        """From a `state_dict`. Under other precision settings the saved scale means nothing, so it starts afresh."""
        counters, now = dict(saved), _settings(amp)
        then = counters.pop("settings")
        if any(now.get(key, value) != value for key, value in then.items()):
            return cls.initial(amp)
        if not (amp.enabled and amp.dynamic_loss_scaling) and counters["value"] != cls.initial(amp).value:
            return cls.initial(amp)
        return cls(amp, **counters)

    @property
    def exhausted(self) -> bool:
        return self.skips_in_a_row >= self.amp.max_skips

    def update(self, overflowed: bool, loss_is_finite: bool = True) -> "LossScale":
        """The scale for the next step.

        It backs off on the `hysteresis`-th overflow since it last changed, and on each one that directly follows.
        The scale is applied after the forward pass, so a loss that is not finite leaves it as it is.
        """
        amp, skips = self.amp, self.skips_in_a_row + 1 if overflowed else 0
        if not (amp.enabled and amp.dynamic_loss_scaling and loss_is_finite):
            return replace(self, skips_in_a_row=skips)
        if overflowed and max(self.strikes + 1, skips) < amp.hysteresis:
            return LossScale(amp, self.value, 0, self.strikes + 1, skips)
        if overflowed:
            return LossScale(amp, max(self.value * amp.backoff_factor, amp.min_scale), 0, 0, skips)
        if self.clean_steps + 1 >= amp.growth_interval:
            return LossScale(amp, min(self.value * amp.growth_factor, amp.max_scale))
        return LossScale(amp, self.value, self.clean_steps + 1, self.strikes)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "amp"} | {"settings": _settings(self.amp)}


def _settings(amp: AMPConfig) -> dict[str, Any]:
    """The settings that decide at which scale gradients overflow, and where the scale starts."""
    keys = ("level", "dtype", "precision_mode", "ops", "keep_fp32", "dynamic_loss_scaling", "init_scale")
    return {key: value for key, value in asdict(amp).items() if key in keys}
