"""The TensorBoard logger. It writes event files itself, since torch's SummaryWriter would import torch."""

import time
import uuid
from pathlib import Path
from typing import Any

from launcher.runs.logged.records import read_image
from launcher.runs.loggers.forwarding import logged_values, scalars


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
        self._folder = folder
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

    def log_values(self, records: list[dict[str, Any]]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        for record in records:
            event = self._events.Event(step=record["step"])
            values = event.summary.value
            for name, number in logged_values(record, "numbers"):
                values.add(tag=name, simple_value=number)
            for name, text in logged_values(record, "texts"):
                # TensorBoard reads a text as Markdown, in which an indented block stays as it is.
                values.extend(text_pb(name, "".join(f"    {line}\n" for line in text.splitlines())).value)
            for name, image in logged_values(record, "images"):
                if png := read_image(self._folder, image):
                    size = {"width": image["width"], "height": image["height"]}
                    values.add(tag=name, image={"encoded_image_string": png, **size})
            for name, histogram in logged_values(record, "histograms"):
                edges, counts = histogram["edges"], histogram["counts"]
                totals = {"num": sum(counts), "sum": histogram["sum"], "sum_squares": histogram["sum_of_squares"]}
                buckets = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts}
                values.add(tag=name, histo=totals | buckets)
            self._write(event)
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
