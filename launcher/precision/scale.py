"""The loss scale: an immutable value, whose `update` returns the next one."""

from dataclasses import dataclass, replace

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

    @property
    def exhausted(self) -> bool:
        return self.skips_in_a_row >= self.amp.max_skips

    def update(self, overflowed: bool) -> "LossScale":
        """The scale for the next step.

        It backs off on the `hysteresis`-th overflow since it last changed, and on each one that directly follows.
        """
        amp, skips = self.amp, self.skips_in_a_row + 1 if overflowed else 0
        if not (amp.enabled and amp.dynamic_loss_scaling):
            return replace(self, skips_in_a_row=skips)
        if overflowed and max(self.strikes + 1, skips) < amp.hysteresis:
            return LossScale(amp, self.value, 0, self.strikes + 1, skips)
        if overflowed:
            return LossScale(amp, max(self.value * amp.backoff_factor, amp.min_scale), 0, 0, skips)
        if self.clean_steps + 1 >= amp.growth_interval:
            return LossScale(amp, min(self.value * amp.growth_factor, amp.max_scale))
        return LossScale(amp, self.value, self.clean_steps + 1, self.strikes)

    def state_dict(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name != "amp"}
