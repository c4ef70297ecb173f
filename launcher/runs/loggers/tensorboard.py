"""The TensorBoard logger. It writes event files itself, since torch's SummaryWriter would import torch."""

import time
import uuid
from pathlib import Path
from typing import Any

from launcher.runs.loggers.forwarding import scalars


class TensorBoard:
    """The TensorBoard logger. It writes to `log_dir`, which is relative to the run folder unless it is absolute."""

    def __init__(self, log_dir: str = "tensorboard") -> None:
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise ImportError(f"{error}. Run: pip install tensorboard") from None
        self._events, self._open_writer = event_pb2, RecordWriter
        self._log_dir = Path(log_dir).expanduser()
        self._last_step: int | None = None

    def start(self, folder: Path, config: dict[str, Any]) -> None:
        directory = folder / self._log_dir
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._writer = self._open_writer((directory / name).open("wb"))
        self._write(self._events.Event(file_version="brain.Event:2"))

    def log(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            step, trained = record["step"], record["kind"] == "train"
            if trained and (self._last_step is None or step <= self._last_step):
                # On a new session, TensorBoard drops what it holds from that step on.
                session = self._events.SessionLog(status=self._events.SessionLog.START)
                self._write(self._events.Event(step=step, session_log=session))
            if trained:
                self._last_step = step
            event = self._events.Event(step=step)
            for name, value in scalars(record):
                event.summary.value.add(tag=name, simple_value=value)
            self._write(event)
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
