"""Errors that are shown to the user as a message, without a traceback."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from launcher.redaction import redact


@dataclass(frozen=True)
class Problem:
    """One reason for a refusal: the settings at fault, the reason, and what to type instead."""

    what: str
    why: str
    fix: str
    rule: str = ""  # the rule's name, if it is one of `config.rules.RULES`

    def __str__(self) -> str:
        if not (self.why or self.fix):
            return redact(self.what)
        return f"Cannot start: {redact(self.what)}.\n  {redact(self.why)}\n  {redact(self.fix)}"


class Refusal(ValueError):
    """The job cannot work as it was asked for. The command exits with status 2.

    Your own code can raise it with a plain message: `raise Refusal("The data need at least two classes.")`.
    """

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = tuple(each if isinstance(each, Problem) else Problem(str(each), "", "") for each in problems)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.problems))


class TrainingError(RuntimeError):
    """Training cannot go on. It is shown without a traceback, and not retried: a restart would fail the same way."""

    def __str__(self) -> str:
        return redact(super().__str__())


def refusal(what: str, why: str, fix: str, rule: str = "") -> Refusal:
    """The `Refusal` to raise for bad input: what was given, why it cannot work, and what to do instead."""
    return Refusal(Problem(what, why, fix, rule))


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, which needs Python 3.11. A note that the error has already is not added again."""
    if note not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)


def first_names(names: Sequence[object], most: int = 5) -> str:
    """For a message, as in "a, b, c and 2 more"."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that is closest in spelling to `word`, or None if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None
