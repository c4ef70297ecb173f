"""The MLflow logger."""

import json
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from launcher.runs.folder import write_json
from launcher.runs.logged.records import read_image
from launcher.runs.loggers.forwarding import logged_values, new_records, scalars
from launcher.runs.settings import flat_settings

_DATABASE, _ARTIFACTS = "mlflow.db", "mlartifacts"
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
# MLflow's limits for one request.
_MAX_METRICS, _MAX_PARAMS, _MAX_VALUE, _MAX_NAME = 1000, 100, 500, 250
# Setting up a database goes through Alembic's globals, which the jobs of a sweep may share.
_SETTING_UP = threading.Lock()


class MLflow:
    """A logger that writes to `tracking_uri`, else to MLFLOW_TRACKING_URI, else to mlflow.db in `run_dir`."""

    def __init__(
        self, tracking_uri: str | None = None, experiment: str = "amp-launcher", run_name: str | None = None
    ) -> None:
        # A logger that writes to a local file should not use the network.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        try:
            import mlflow
        except ImportError as error:
            raise ImportError(f"{error}. Run: pip install mlflow-skinny sqlalchemy alembic") from None
        # Its notes on setting up a database would break up the progress bar.
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        self._mlflow = mlflow
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._experiment, self._run_name = str(experiment), run_name

    def start(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder = folder = folder.resolve()
        with _SETTING_UP:
            self._client = self._mlflow.MlflowClient(self._uri or _database_uri(folder / _DATABASE))
        if not self._uri:
            _point_artifacts_to(folder)
        self._state_path = folder / "mlflow.json"
        if not self._continue_run():
            self._create_run(folder, config)

    def log(self, records: list[dict[str, Any]]) -> None:
        new = new_records(records, self._last_steps)
        self._log_numbers([(name, value, record["step"]) for record in new for name, value in scalars(record)])

    def log_values(self, records: list[dict[str, Any]]) -> None:
        """Texts, images and histograms become artifacts, named like `logged/NAME/step-7.png`."""
        numbers = []
        with tempfile.TemporaryDirectory() as temporary:
            for record in new_records(records, self._last_steps, "logged "):
                numbers += [(name, value, record["step"]) for name, value in logged_values(record, "numbers")]
                for name, suffix, content in self._files_of(record):
                    path = Path(temporary, _valid_name(name), f"step-{record['step']}.{suffix}")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
            if os.listdir(temporary) and self._uri:
                self._client.log_artifacts(self._run_id, temporary)
            elif os.listdir(temporary):
                # MLflow remembers the first place of a run's artifacts for as long as the process lives.
                shutil.copytree(temporary, self._folder / _ARTIFACTS / self._run_id / "artifacts", dirs_exist_ok=True)
        self._log_numbers(numbers)

    def _files_of(self, record: dict[str, Any]) -> Iterator[tuple[str, str, bytes]]:
        for name, text in logged_values(record, "texts"):
            yield name, "txt", text.encode()
        for name, image in logged_values(record, "images"):
            if png := read_image(self._folder, image):
                yield name, "png", png
        for name, histogram in logged_values(record, "histograms"):
            yield name, "json", json.dumps(histogram).encode()

    def _log_numbers(self, numbers: list[tuple[str, float, int]]) -> None:
        now = round(time.time() * 1000)
        metrics = [self._mlflow.entities.Metric(_valid_name(name), value, now, step) for name, value, step in numbers]
        for start in range(0, len(metrics), _MAX_METRICS):
            self._client.log_batch(self._run_id, metrics=metrics[start : start + _MAX_METRICS], synchronous=True)
        self._save_state()

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run_id, _STATUSES.get(status, "FAILED"))

    def _continue_run(self) -> bool:
        if not self._state_path.exists():
            return False
        state = json.loads(self._state_path.read_text())
        self._run_id: str = state["run_id"]
        self._last_steps: dict[str, int] = state["last_steps"]
        try:
            if self._client.get_run(self._run_id).info.lifecycle_stage != "active":
                return False
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        self._client.update_run(self._run_id, status="RUNNING")
        return True

    def _create_run(self, folder: Path, config: dict[str, Any]) -> None:
        run = self._client.create_run(
            self._experiment_id(folder), run_name=str(self._run_name or folder.name), tags={"run_dir": str(folder)}
        )
        self._run_id, self._last_steps = run.info.run_id, {}
        self._save_state()
        settings = {_valid_name(key): value[:_MAX_VALUE] for key, value in flat_settings(config).items()}
        params = [self._mlflow.entities.Param(key, value) for key, value in settings.items()]
        for start in range(0, len(params), _MAX_PARAMS):
            self._client.log_batch(self._run_id, params=params[start : start + _MAX_PARAMS], synchronous=True)

    def _experiment_id(self, folder: Path) -> str:
        if experiment := self._client.get_experiment_by_name(self._experiment):
            return experiment.experiment_id
        try:
            artifacts = None if self._uri else (folder / _ARTIFACTS).as_uri()
            return self._client.create_experiment(self._experiment, artifacts)
        except self._mlflow.MlflowException:
            # Another job of the sweep may have just created it.
            if experiment := self._client.get_experiment_by_name(self._experiment):
                return experiment.experiment_id
            raise

    def _save_state(self) -> None:
        write_json(self._state_path, {"run_id": self._run_id, "last_steps": self._last_steps})


def _database_uri(file: Path) -> str:
    from sqlalchemy import URL, make_url

    uri = URL.create("sqlite", database=str(file)).render_as_string()
    if make_url(uri).database != str(file):
        raise ValueError(f"this SQLAlchemy cannot open {file}. Run: pip install --upgrade 'sqlalchemy>=2.1'")
    return uri


def _point_artifacts_to(folder: Path) -> None:
    """The database has absolute paths, and the run folder may have moved. MLflow has no call that changes them."""
    place = (folder / _ARTIFACTS).as_uri()
    with closing(sqlite3.connect(folder / _DATABASE)) as database, database:
        ours = f"LIKE '%/{_ARTIFACTS}"
        database.execute(f"UPDATE experiments SET artifact_location = ? WHERE artifact_location {ours}'", [place])
        database.execute(
            f"UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE artifact_uri {ours}/%'", [place]
        )
        database.execute("UPDATE tags SET value = ? WHERE key = 'run_dir'", [str(folder)])


def _valid_name(name: str) -> str:
    """MLflow refuses a whole request if one name has a character such as @, or is not a normalized relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:_MAX_NAME].split("/")
    # An empty part gets a name too, so that `iou/` and `iou` stay two metrics.
    valid = "/".join(re.sub(r"^\.\.|^\.$", "_", part) or "_" for part in parts)
    return valid if len(valid) <= _MAX_NAME else valid[: _MAX_NAME - 1] + "_"
