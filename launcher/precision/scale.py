"""The loss scale: a small value with a pure update."""

from dataclasses import dataclass, replace

from launcher.config.amp import AMPConfig


@dataclass(frozen=True)
class LossScale:
    amp: AMPConfig
    value: float
    clean_steps: int = 0  # since the last overflow or growth
    strikes: int = 0  # overflows since the scale last moved
    skips_in_a_row: int = 0

    @classmethod
    def initial(cls, amp: AMPConfig) -> "LossScale":
        return cls(amp, float(amp.init_scale or 1.0) if amp.enabled else 1.0)

    @property
    def exhausted(self) -> bool:
        return self.skips_in_a_row >= self.amp.max_skips

    def update(self, overflowed: bool) -> "LossScale":
        """The scale for the next step.

        It backs off on the `hysteresis`-th overflow since it last moved, and on every further one in that streak.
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
