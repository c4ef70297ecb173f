"""What a key's schema entry says besides its type: the values that it allows, and how a resume treats a change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

# free: a resume accepts the change. reported: it goes on, and names the change. refused: it would be another run.
# recorded: it takes effect from the checkpoint's step on, which the run records.
OnResume = Literal["free", "reported", "recorded", "refused"]


@dataclass(frozen=True)
class Allowed:
    """The values that a key allows. `description` completes the sentence "The key must be ..."."""

    description: str
    accepts: Callable[[Any], bool]


def setting(
    default: Any, allowed: Allowed | tuple[str, ...] | None = None, on_resume: OnResume = "refused", example: Any = None
) -> Any:
    """A dataclass field for a config key. A refusal offers `example`, or else the default."""
    metadata = {"allowed": allowed, "on_resume": on_resume, "example": default if example is None else example}
    return field(default=default, metadata=metadata)


def whole_number(low: int, high: int, *words: str) -> Allowed:
    """A whole number from `low` to `high`, or one of `words`."""
    description = " or ".join([f"a whole number from {low} to {high:,}", *words])
    return Allowed(description, lambda value: value in words or (isinstance(value, int) and low <= value <= high))


def positive_up_to(high: int, noun: str = "a number") -> Allowed:
    return Allowed(f"{noun} above 0, up to {high:,}", lambda value: 0 < value <= high)


COUNT = whole_number(1, 10**15)
POSITIVE = Allowed("a finite number above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Allowed("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
