"""Collecting the values of `progress.log` on rank 0, and writing them to logged.jsonl."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from launcher.errors import TrainingError
from launcher.redaction import redact, remember_secret_variables
from launcher.runs.folder import LOGGED, JsonLinesWriter, Record
from launcher.runs.logged.records import names_logged_at_starts, write_image
from launcher.training.hooks.log_values import BadValue, convert

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 200


class LogWriter:
    """A name has one value per record. `stack` closes the file, which is made only once there is a value."""

    def __init__(self, note: Callable[[str], None], stack: ExitStack) -> None:
        self._note, self._stack = note, stack
        self._file: JsonLinesWriter | None = None
        self._waiting: dict[str, tuple[str, Any]] = {}
        self._names: set[str] = set()
        remember_secret_variables()

    @property
    def has_values(self) -> bool:
        return bool(self._waiting)

    def add(self, name: str, value: Any, replace: bool) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise TrainingError(
                f"progress.log() got the name {name!r:.80}. A name is 1 to {MAX_NAME_LENGTH} printable characters."
            )
        if name in self._waiting and not replace:
            return
        self._names.add(name)
        if len(self._names) > MAX_NAMES:
            raise TrainingError(
                f"progress.log() has got more than {MAX_NAMES:,} names, such as {name!r}.\n"
                "  Use the same names in every step. Each value is recorded with its step."
            )
        try:
            self._waiting[name] = convert(value, lambda text: self._note(f"progress.log({name!r}) {text}"))
        except BadValue as error:
            raise TrainingError(f"progress.log({name!r}) got {error}") from None

    def write(self, folder: Path, kind: str, step: int) -> None:
        """Writes the waiting values as one record. What an earlier start of the run has logged is not repeated."""
        known = names_logged_at_starts(folder) if kind == "start" else ()
        sections: dict[str, Record] = {}
        for name, (section, value) in self._waiting.items():
            if name in known or value is None:
                continue
            if section == "images":
                value = {"file": write_image(folder, step, value.png), "width": value.width, "height": value.height}
            elif section == "texts":
                value = redact(value)
            sections.setdefault(section, {})[name] = float(value) if section == "numbers" else value
        self._waiting = {}
        if sections:
            self._file = self._file or self._stack.enter_context(closing(JsonLinesWriter(folder / LOGGED)))
            self._file.add({"kind": kind, "step": step, **sections})
