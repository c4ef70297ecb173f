"""MLflow's database and artifacts stay in the run folder."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from launcher.runs.loggers.mlflow import MLflow

pytestmark = pytest.mark.long


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    pytest.importorskip("alembic")
    return pytest.importorskip("mlflow")


def launch(folder, step):
    logger = MLflow()
    logger.start(folder, {"seed": 0})
    logger.log_values([{"kind": "step", "step": step, "texts": {"sample": f"text {step}"}}])
    logger.close("stopped")


def test_a_moved_run_with_any_name_keeps_all_in_its_folder(mlflow):
    pytest.importorskip("sqlalchemy", "2.1")
    first, second = Path("first/a?b").absolute(), Path("second/c%20d #e?f=1").absolute()
    first.mkdir(parents=True)
    launch(first, 1)
    assert list(first.parent.iterdir()) == [first]
    shutil.copytree(first, second)
    shutil.rmtree("first")
    launch(second, 2)
    assert not Path("first").exists() and list(second.parent.iterdir()) == [second]

    client = mlflow.MlflowClient(f"sqlite:///{quote(str(second))}/mlflow.db")
    run_id = json.loads((second / "mlflow.json").read_text())["run_id"]
    files = [
        Path(client.download_artifacts(run_id, each.path)) for each in client.list_artifacts(run_id, "logged/sample")
    ]
    assert [file.read_text() for file in files] == ["text 1", "text 2"]

    (second / "mlflow.json").unlink()
    launch(second, 3)
    new_id = json.loads((second / "mlflow.json").read_text())["run_id"]
    assert [each.path for each in client.list_artifacts(new_id, "logged/sample")] == ["logged/sample/step-3.txt"]
