"""`launcher.report`: how a script gives its metrics to the launcher, and shows that it is alive."""

import operator
import os
import signal
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

from launcher.config.period import rung_step
from launcher.config.schema import Config
from launcher.distributed.heartbeat import RankStatus
from launcher.errors import TrainingError
from launcher.runs import folder as files
from launcher.runs.folder import Record
from launcher.runs.ownership import FolderToken
from launcher.runs.validation import objective_in

_NO_LENGTH = (
    "prune=asha pauses a job at a share of its length, but launcher.report() got no total_steps.\n"
    "  Give it, as in launcher.report(loss=loss, step=epoch + 1, total_steps=epochs)."
)


class Reporter:
    """Takes the reports of one rank of a script. With `pause_at`, it stops the job after that share of its length."""

    current: "Reporter | None" = None  # in a script's worker

    def __init__(self, config: Config, status: RankStatus, pause_at: Fraction | None = None) -> None:
        self._objective, self._status, self._pause_at = config.objective, status, pause_at
        self._token, self._rank = FolderToken.of_worker(Path(str(config.run_dir))), int(os.environ["RANK"])
        self._file: files.JsonLinesWriter | None = None
        self._step, self._is_paused = 0, False

    def add(self, metrics: dict[str, float], step: int | None, total_steps: int | None) -> None:
        self._status.beats += 1
        if step is None and metrics:
            step = self._step + 1
        if step is not None:
            # After the last step, a script may take long to export its model.
            self._status.long_timeout = int(total_steps is not None and step >= total_steps)
        if step is None or not metrics or self._rank or self._is_paused:
            return
        self._step, record = step, {"kind": "validation", "step": step, **metrics}
        self._write(record, total_steps)
        if self._pause_at and self._objective.name_in(record) in metrics:
            if total_steps is None:
                raise TrainingError(_NO_LENGTH)
            if (rung_step(self._pause_at, total_steps) or total_steps) <= step < total_steps:
                self._pause(record)

    def _write(self, record: Record, total_steps: int | None) -> None:
        if self._file is None:
            # The first report shows where the script has started, or resumed. It will report the later steps again.
            folder, before = self._token.locate(), record["step"] - 1
            files.cut_records(folder, before, validated=True)
            files.add_event(folder, "start", step=before, validated=True, total_steps=total_steps)
            self._file = files.JsonLinesWriter(folder / files.METRICS)
        self._file.add(record)

    def _pause(self, record: Record) -> None:
        """The agent sends SIGTERM to all ranks, as for any stop. This rank waits for it, so it trains no further."""
        self._is_paused = True
        value = objective_in(record, self._objective)
        files.add_event(self._token.locate(), "rung", step=record["step"], objective=value)
        self._status.request_stop(signal.SIGTERM)
        while not self._status.stop_sent:
            time.sleep(0.01)


def report(*, step: int | None = None, total_steps: int | None = None, **metrics: Any) -> None:
    """Gives a script's metrics to the launcher: `launcher.report(loss=loss, step=epoch + 1, total_steps=epochs)`.

    Rank 0's values are recorded, and `objective.metric` among them ranks the job in a sweep. `step` counts in any
    unit, by default in reports. Pruning needs `total_steps`. From the first call on, a job that makes no call on any
    rank for `timeout` seconds counts as hung. Unless `script=` has started this process, nothing is recorded.
    """
    values = {name: _number(name, value) for name, value in metrics.items()}
    step, total_steps = _count("step", step, 0), _count("total_steps", total_steps, 1)
    if Reporter.current:
        Reporter.current.add(values, step, total_steps)


def _number(name: str, value: Any) -> float:
    if name == "kind":
        raise ValueError("launcher.report() cannot take a metric named kind, since its records have that field.")
    try:
        return float(value.item() if hasattr(value, "item") else None if isinstance(value, str | bytes) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"launcher.report() needs one number for {name}, and got {value!r:.80}.") from None


def _count(name: str, value: Any, lowest: int) -> int | None:
    if value is None:
        return None
    if not hasattr(value, "__index__") or operator.index(value) < lowest:
        raise ValueError(f"launcher.report() needs a whole number from {lowest} for {name}, and got {value!r:.80}.")
    return operator.index(value)
