"""How often something happens: `100` steps, `2epochs`, `30s`, `10m`. Also a share of the run, and a duration."""

import re
from dataclasses import dataclass
from fractions import Fraction

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_DURATIONS = _SECONDS | {"": 1, "d": 86400, "day": 86400}
_AMOUNT = r"\d+(?:\.\d+)?"
_COUNTS = {"": "steps", "step": "steps", "epoch": "epochs", "batch": "batches", "batche": "batches"}


@dataclass(frozen=True)
class Period:
    """An interval, in steps, batches, epochs or seconds."""

    amount: float
    unit: str  # steps, batches, epochs or seconds


def parse_period(text: int | str) -> Period | None:
    """None if the text is not a valid period."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(text).strip().lower())
    if not match or float(match[1]) == 0:
        return None
    amount, unit = float(match[1]), match[2] if match[2] in ("s", "ms") else match[2].removesuffix("s")
    if unit in _SECONDS:
        return Period(amount * _SECONDS[unit], "seconds")
    return Period(amount, _COUNTS[unit]) if unit in _COUNTS and amount.is_integer() else None


def parse_share(value: object) -> Fraction | None:
    """A text from `0%` to `100%` as an exact fraction. None for anything else."""
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) ?%", value) if isinstance(value, str) else None
    return share if match and (share := Fraction(match[1]) / 100) <= 1 else None


def parse_duration(text: float | str) -> float | None:
    """The seconds of `2h`, `90m`, `1h30m`, `1.5 days`, `12:00:00` or a number. None if the text is none of those."""
    if isinstance(text, float):
        return text
    text = str(text).strip().lower()
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if not re.fullmatch(rf"{_AMOUNT}|({_AMOUNT} *[a-z]+ *)+", text):
        return None
    seconds = 0.0
    for amount, unit in re.findall(rf"({_AMOUNT}) *([a-z]*)", text):
        if (factor := _DURATIONS.get(unit if len(unit) < 3 else unit.removesuffix("s"))) is None:
            return None
        seconds += float(amount) * factor
    return seconds


def rung_step(share: Fraction, total_steps: int) -> int | None:
    """The step at which a job of a pruned sweep has trained `share` of its length. None if that is its last step."""
    step = max(1, int(share * total_steps))
    return step if step < total_steps else None
