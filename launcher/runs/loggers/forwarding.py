"""Feeding a run's records to its loggers, without ever blocking training."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from launcher.config.secrets import shown_values
from launcher.config.targets import arguments_of, has_target, load_target
from launcher.redaction import redact

BATCH_SECONDS = 1.0
MAX_BATCH = 1000
MAX_WAITING = 200_000
CLOSE_SECONDS = 60.0


class Logger(Protocol):
    """What `logger._target_` builds from the other `logger` keys. Only `log` is required.

    All calls, the constructor's too, come from one background thread, so they may be slow.
    """

    def start(self, folder: Path, config: dict[str, Any]) -> None:
        """Called first, with the run folder and the config, in which secrets are hidden. A resume calls it again."""

    def log(self, records: list[dict[str, Any]]) -> None:
        """The next lines of metrics.jsonl. After a restart, the steps since the checkpoint come again."""

    def log_values(self, records: list[dict[str, Any]]) -> None:
        """The next lines of logged.jsonl, which has the values of `progress.log`.

        Without this method, `log` gets their numbers, in records of the kind "logged".
        """

    def close(self, status: str) -> None:
        """Called last, with "completed", "failed" or "stopped"."""


class Loggers:
    """The loggers of the config's `logger` section. Each has its own thread, so none can hold up or stop another."""

    def __init__(
        self, section: dict[str, Any], folder: Path, config: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        # The section is one logger, or has several by their names.
        specs = list(section.values()) if all(map(has_target, section.values())) else [section]
        self._threads = [LoggerThread(spec, folder, config, warn) for spec in specs]

    def log(self, record: dict[str, Any], is_logged: bool = False) -> None:
        """`is_logged` if the record is from logged.jsonl."""
        for thread in self._threads:
            thread.log(record, is_logged)

    def close(self, status: str) -> None:
        """Waits for the loggers to take what is left, for `CLOSE_SECONDS` at most in all."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.end(status)
        for thread in self._threads:
            thread.wait(deadline)


class LoggerThread:
    """Runs one logger on a background thread. If it fails, the user is warned once and it is turned off."""

    def __init__(self, spec: dict[str, Any], folder: Path, config: dict[str, Any], warn: Callable[[str], None]) -> None:
        self._name = spec.get("_target_", "without a _target_")
        self._warn = warn
        self._waiting: deque[tuple[bool, dict[str, Any]]] = deque()
        self._closing = threading.Event()
        self._status = "failed"
        self._warned = threading.Lock()
        self._accepting = True
        # A daemon, so that a logger that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, args=(spec, folder, config), name="logger", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any], is_logged: bool = False) -> None:
        if not self._accepting:
            return
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append((is_logged, dict(record)))
        else:
            self._give_up(f"fell {MAX_WAITING:,} records behind")

    def end(self, status: str) -> None:
        if not self._closing.is_set():
            self._status, self._accepting = status, False
            self._closing.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._give_up(f"did not finish within {CLOSE_SECONDS:g} seconds")

    def _serve(self, spec: dict[str, Any], folder: Path, config: dict[str, Any]) -> None:
        try:
            logger: Logger = load_target(spec["_target_"])(**arguments_of(spec))
            if hasattr(logger, "start"):
                logger.start(folder, shown_values(config))
            try:
                self._feed(logger)
            except BaseException as error:
                self._fail(error)
                # The run goes on, and the logger should still be told how it ended.
                self._closing.wait()
            if hasattr(logger, "close"):
                logger.close(self._status)
        except BaseException as error:
            self._fail(error)

    def _feed(self, logger: Logger) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(BATCH_SECONDS)
            while self._waiting:
                batch = self._next_batch()
                if records := [record for is_logged, record in batch if not is_logged]:
                    logger.log(records)
                if logged := [record for is_logged, record in batch if is_logged]:
                    _log_values(logger, logged)

    def _next_batch(self) -> list[tuple[bool, dict[str, Any]]]:
        """It ends at a restart. The logged values of a batch come last, and must not follow the repeated steps."""
        batch: list[tuple[bool, dict[str, Any]]] = []
        last_step = -1
        while self._waiting and len(batch) < MAX_BATCH:
            is_logged, record = self._waiting[0]
            if not is_logged and record.get("kind") == "train":
                if record["step"] <= last_step:
                    break
                last_step = record["step"]
            batch.append(self._waiting.popleft())
        return batch

    def _fail(self, error: BaseException) -> None:
        self._give_up(f"failed with {type(error).__name__}: {redact(str(error).rstrip('.'))}")
        self._waiting.clear()

    def _give_up(self, reason: str) -> None:
        self._accepting = False
        if self._warned.acquire(blocking=False):
            self._warn(f"The logger {self._name} {reason}. It gets no more records; metrics.jsonl has them all.")


def _log_values(logger: Logger, records: list[dict[str, Any]]) -> None:
    if hasattr(logger, "log_values"):
        logger.log_values(records)
    elif numbers := [{**r["numbers"], "kind": "logged", "step": r["step"]} for r in records if "numbers" in r]:
        logger.log(numbers)


def new_records(
    records: Iterable[dict[str, Any]], last_steps: dict[str, int], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    """The records that come after the last step of their kind, which this updates in `last_steps`.

    MLflow and W&B cannot replace a value, so a step that comes again after a restart would be drawn twice.
    `prefix` keeps the kinds of logged.jsonl apart from those of metrics.jsonl.
    """
    for record in records:
        if record["step"] > last_steps.get(prefix + record["kind"], -1):
            last_steps[prefix + record["kind"]] = record["step"]
            yield record


def scalars(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """A record's finite numbers, named like `train/loss`, `train/generator/loss` and `validation/accuracy`."""
    kind = record["kind"]
    phases = record.get("phases") or {}
    for prefix, fields in ((kind, record), *((f"{kind}/{name}", each) for name, each in phases.items())):
        for name, value in fields.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                yield f"{prefix}/{name}", float(value)


def logged_values(record: dict[str, Any], section: str) -> Iterator[tuple[str, Any]]:
    """One section of a line of logged.jsonl, with names like `logged/NAME`. Secrets in texts are hidden."""
    for name, value in record.get(section, {}).items():
        if value is not None:
            yield f"logged/{name}", redact(value) if isinstance(value, str) else value
