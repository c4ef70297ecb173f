import json
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from launcher.config.compose.composer import Request, compose
from launcher.errors import Refusal
from launcher.runs.loggers import forwarding as loggers
from launcher.runs.loggers.forwarding import Loggers, scalars
from tests.toys import Net, records, target

CHECKOUT = Path(__file__).parents[2]
CONFIG = {"optimizer": {"lr": 0.5}, "logger": {"password": "hunter2"}}


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name, value in offline_wandb(tmp_path).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


def offline_wandb(home):
    """W&B's client without anything that uses the network, and with its own files in `home`."""
    switches = {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO", "VIEWER")}
    folders = {f"WANDB_{name}_DIR": str(home / "wandb-home") for name in ("CONFIG", "CACHE", "DATA")}
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **switches, **folders}


def option(name):
    return yaml.safe_load((CHECKOUT / "conf" / "logger" / f"{name}.yaml").read_text())


def steps(*numbers):
    return [{"kind": "train", "step": step, "loss": step / 4, "grad_norm": None, "top@5": 1} for step in numbers]


def validation(step):
    return [{"kind": "validation", "step": step, "loss": 0.5, "accuracy": 0.75}]


def run(spec, folder, records, status="completed"):
    warnings = []
    logger = Loggers(spec, folder, CONFIG, warnings.append)
    for record in records:
        logger.log(record)
    logger.close(status)
    return warnings


def built_by(factory):
    # `_target_` may be any callable, and this one passes its `call` on.
    return {"_target_": "launcher_test_logger:build", "call": factory}


@pytest.fixture(autouse=True)
def builder_module(tmp_path, monkeypatch):
    (tmp_path / "launcher_test_logger.py").write_text("def build(call):\n    return call()\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_a_record_becomes_named_numbers():
    record = {"kind": "train", "step": 3, "loss": None, "skipped": True, "overflow": {}, "phases": {"g": {"lr": 2}}}
    assert dict(scalars(record)) == {"train/skipped": 1.0, "train/g/lr": 2.0}


def test_none_does_nothing(tmp_path):
    threads = set(threading.enumerate())
    logger = Loggers(option("none"), tmp_path, CONFIG, pytest.fail)
    logger.log(steps(1)[0])
    assert set(threading.enumerate()) <= threads
    logger.close("completed")


def test_the_logger_in_the_docs_gets_every_record_in_order(tmp_path):
    source = (CHECKOUT / "docs/guides/reports.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "losses.py").write_text(source)
    assert run({"_target_": f"{tmp_path}/losses.py:Losses", "name": "a.csv"}, tmp_path, steps(*range(2500))) == []
    assert (tmp_path / "a.csv").read_text().splitlines() == [f"{step},{step / 4}" for step in range(2500)]


def test_records_arrive_while_the_run_is_live(tmp_path):
    arrived = threading.Event()

    class OnlyLog:
        def log(self, records):
            arrived.set()

    logger = Loggers(built_by(OnlyLog), tmp_path, CONFIG, pytest.fail)
    logger.log(steps(1)[0])
    assert arrived.wait(60)
    logger.close("completed")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"_target_": "no_such_package.Logger"}, "No module named 'no_such_package'"),
        ({"_target_": "sys.exit"}, "SystemExit"),
        ({"_target_": "builtins.object"}, "no attribute 'log'"),
        ({"_target_": "launcher.runs.loggers.tensorboard:TensorBoard", "typo": 1}, "typo"),
        ({"log_dir": "x"}, "without a _target_"),
    ],
)
def test_a_logger_that_cannot_start_warns_once(tmp_path, spec, message):
    (warning,) = run(spec, tmp_path, steps(1, 2))
    assert message in warning


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_package_is_named(tmp_path, monkeypatch, name):
    for module in {name, *(module for module in sys.modules if module.startswith(f"{name}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    (warning,) = run(option(name), tmp_path, steps(1))
    assert f"pip install {name}" in warning


def test_a_logger_that_fails_warns_once_and_still_hears_the_end(tmp_path):
    calls = []

    class Broken:
        def log(self, records):
            calls.append("log")
            raise OSError("disk full")

        def close(self, status):
            calls.append(status)
            raise OSError("still full")

    (warning,) = run(built_by(Broken), tmp_path, steps(*range(3000)), "stopped")
    assert "OSError: disk full" in warning and calls == ["log", "stopped"]


@pytest.mark.parametrize(("count", "message"), [(5, "did not finish"), (50, "fell 10 records behind")])
def test_a_logger_that_hangs_holds_up_neither_training_nor_the_end(tmp_path, monkeypatch, count, message):
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(loggers, "MAX_WAITING", 10)
    release = threading.Event()
    try:
        (warning,) = run(built_by(lambda: release.wait(60)), tmp_path, steps(*range(count)))
    finally:
        release.set()
    assert message in warning


def test_tensorboard_reads_each_step_once_through_a_restart_and_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert run(option("tensorboard"), tmp_path, steps(1, 2, 3) + steps(2, 3, 4), "stopped") == []
    assert run(option("tensorboard"), tmp_path, steps(4, 5) + validation(5)) == []
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [(n, n / 4) for n in range(1, 6)]
    assert [(each.step, each.value) for each in events.Scalars("validation/accuracy")] == [(5, 0.75)]
    assert "train/grad_norm" not in events.Tags()["scalars"]


def test_tensorboard_needs_no_torch(tmp_path):
    pytest.importorskip("tensorboard")
    code = (
        "import pathlib, sys; from launcher.runs.loggers.forwarding import Loggers\n"
        f"logger = Loggers({option('tensorboard')}, pathlib.Path(sys.argv[1]), {{}}, print)\n"
        f"logger.log({steps(1)[0]}); logger.close('completed'); print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=CHECKOUT, capture_output=True, timeout=60)
    assert result.stdout.strip() == b"False"


@pytest.mark.long
def test_mlflow_reads_one_run_through_a_restart_and_a_resume(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("alembic")
    folder = tmp_path / "my run"
    folder.mkdir()
    assert run(option("mlflow"), folder, steps(1, 2, 3) + steps(2, 3, 4), "stopped") == []
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    run_id = json.loads((folder / "mlflow.json").read_text())["run_id"]
    assert client.get_run(run_id).info.status == "KILLED"

    assert run(option("mlflow"), folder, steps(*range(4, 701)) + validation(700)) == []
    (result,) = client.search_runs([client.get_experiment_by_name("amp-launcher").experiment_id])
    assert (result.info.run_id, result.info.run_name, result.info.status) == (run_id, "my run", "FINISHED")
    history = sorted((each.step, each.value) for each in client.get_metric_history(run_id, "train/loss"))
    assert history == [(step, step / 4) for step in range(1, 701)]
    assert result.data.metrics["validation/accuracy"] == 0.75 and result.data.metrics["train/top_5"] == 1
    assert result.data.params == {"optimizer.lr": "0.5", "logger.password": "***"}
    assert list(Path.cwd().iterdir()) == []


@pytest.mark.long
def test_mlflow_logs_metrics_whose_names_are_not_paths(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("alembic")
    names = {"iou": "iou", "iou/": "iou/_", "a//b": "a/_/b", "../c": "_/c", "d/.": "d/_", "/" * 300: "_/" * 119 + "_"}
    record = {"kind": "validation", "step": 1} | {name: float(number) for number, name in enumerate(names)}
    assert run(option("mlflow"), tmp_path, [record]) == []
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    logged = client.get_run(json.loads((tmp_path / "mlflow.json").read_text())["run_id"]).data.metrics
    assert logged == {f"validation/{name}": number for number, name in enumerate(names.values())}


@pytest.mark.long
def test_jobs_side_by_side_each_get_their_mlflow_run(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("alembic")
    folders = [tmp_path / name for name in ("lr=0.1,a", "b")]
    for folder in folders:
        folder.mkdir()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda folder: run(option("mlflow"), folder, steps(1, 2)), folders)) == [[], []]
    for folder in folders:
        run_id = json.loads((folder / "mlflow.json").read_text())["run_id"]
        assert mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").get_run(run_id).data.metrics["train/loss"] == 0.5


def test_a_launched_run_feeds_its_logger_each_record_once(train):
    method = "def log(self, records): open('fed', 'a').writelines(json.dumps(each) + chr(10) for each in records)"
    Path("lines.py").write_text(f"import json\nclass Lines:\n {method}")
    first = train(Net(), "logger=lines.py:Lines", "max_length.steps=2")
    train(Net(), "max_length.steps=4", resume=first.run_dir)
    assert Path("fed").read_text() == (first.run_dir / "metrics.jsonl").read_text()


def test_a_logger_that_fails_does_not_end_a_launched_run(train, capsys):
    assert train(Net(), "logger=no.such:Logger").exit_code == 0
    assert "The logger no.such:Logger failed" in capsys.readouterr().err


def chosen(*overrides):
    return compose(Request(overrides)).config.logger


def test_each_logger_of_a_list_has_its_own_settings():
    both = {"tensorboard": option("tensorboard") | {"log_dir": "tb"}, "wandb": option("wandb") | {"project": "p"}}
    settings = ["logger.tensorboard.log_dir=tb", "logger.wandb.project=p"]
    assert chosen("logger=[tensorboard,wandb]", *settings) == both
    assert chosen("logger=wandb", *settings) == chosen("logger=wandb", "logger.project=p") == both["wandb"]
    assert chosen("logger=[tensorboard,wandb]", *settings, "~logger.wandb") == {"tensorboard": both["tensorboard"]}
    assert chosen("logger=[my.py:Losses]", "logger.losses.name=a") == {
        "losses": {"_target_": f"{Path.cwd()}/my.py:Losses", "name": "a"}
    }
    assert chosen("logger=[]") == chosen("logger=[none]") == chosen("logger.log_dir=tb") == {}


@pytest.mark.parametrize(
    "text",
    [
        "logger: [tensorboard, wandb]",
        "defaults: [{logger: [tensorboard, wandb]}]",
        yaml.safe_dump({"logger": {name: option(name) for name in ("tensorboard", "wandb")}}),
    ],
    ids=["list", "defaults", "saved"],
)
def test_a_later_choice_replaces_the_loggers_of_a_file(text):
    Path("two.yaml").write_text(text)
    assert chosen("config=two.yaml") == {name: option(name) for name in ("tensorboard", "wandb")}
    assert chosen("config=two.yaml", "logger.wandb.name=a")["wandb"]["name"] == "a"
    assert chosen("config=two.yaml", "logger=[mlflow]") == {"mlflow": option("mlflow")}
    assert chosen("config=two.yaml", "logger=a.b:C") == {"_target_": "a.b:C"}
    assert chosen("config=two.yaml", "logger=none") == {}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["logger=[wandb,mlflow]", "logger.project=p"], "Did you mean logger.wandb.project?"),
        (["logger=[wandb,mlflow]", "logger.mlfow.experiment=p"], "Did you mean logger.mlflow?"),
        (["logger=[wandb,tensorbord]"], "Did you mean logger=tensorboard?"),
        (["logger=[wandb,wandb]"], "wandb twice"),
    ],
)
def test_a_mistake_in_a_list_of_loggers_is_refused(overrides, message):
    with pytest.raises(Refusal) as caught:
        chosen(*overrides)
    assert message in str(caught.value)


def test_a_logger_that_fails_or_hangs_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "CLOSE_SECONDS", 2)
    got, release = [], threading.Event()

    class Good:
        log, close = got.extend, got.append

    section = {"hangs": built_by(lambda: release.wait(60)), "fails": built_by(lambda: 1 / 0), "good": built_by(Good)}
    try:
        warnings = run(section, tmp_path, steps(1, 2))
    finally:
        release.set()
    assert got == [*steps(1, 2), "completed"]
    assert len(warnings) == 2 and "ZeroDivisionError" in warnings[0] and "did not finish" in warnings[1]


def stored_by_wandb(folder, kind):
    """The records of one kind in W&B's files. These have LevelDB's log format: pieces, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, size, piece = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if piece in (1, 4):
                found.append(Record.FromString(whole))
                whole = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.long
def test_wandb_stores_one_run_through_a_restart_and_a_resume(tmp_path, request):
    request.addfinalizer(pytest.importorskip("wandb").teardown)
    folder = tmp_path / "lr=0.1,a#b"
    folder.mkdir()
    spec = option("wandb") | {"mode": "offline", "tags": [1]}
    assert run(spec, folder, steps(1, 2, 3) + steps(2, 3, 4), "failed") == []
    assert run(spec, folder, steps(*range(4, 701)) + validation(700)) == []

    first, second = stored_by_wandb(folder, "run")
    assert first.run_id == second.run_id == json.loads((folder / "wandb.json").read_text())["run_id"]
    assert (first.project, first.display_name, first.tags) == ("amp-launcher", folder.name, ["1"])
    assert as_dict(first.config.update).items() >= {"optimizer": {"lr": 0.5}, "logger": {"password": "***"}}.items()
    assert ("*", "step") in [(each.glob_name, each.step_metric) for each in stored_by_wandb(folder, "metric")]
    rows = [as_dict(row.item) for row in stored_by_wandb(folder, "history")]
    assert [row["_step"] for row in rows] == list(range(701))
    assert [(row["step"], row["train/loss"]) for row in rows[:-1]] == [(n, n / 4) for n in range(1, 701)]
    assert (rows[-1]["step"], rows[-1]["validation/accuracy"]) == (700, 0.75)
    assert [each.exit_code for each in stored_by_wandb(folder, "exit")] == [1, 0]
    assert list(Path.cwd().iterdir()) == []


def test_wandb_without_a_key_warns_and_does_not_ask(tmp_path, monkeypatch):
    client = Mock(run=None, **{"Settings.return_value.api_key": None, "login.return_value": False})
    monkeypatch.setitem(sys.modules, "wandb", client)
    (warning,) = run(option("wandb") | {"mode": "online"}, tmp_path, steps(1))
    assert "wandb login" in warning and not client.init.called
    client.login.assert_called_once_with(prompt=False, verify=False)


@pytest.mark.long
def test_each_job_of_a_sweep_has_its_own_wandb_run_beside_tensorboard(cli):
    pytest.importorskip("wandb")
    pytest.importorskip("tensorboard")
    words = [target("Net"), "logger=[tensorboard,wandb]", "logger.wandb.mode=offline", "env_set.API_KEY=hunter2hunter2"]
    status, output = cli("-m", *words, "seed=1,2", "max_length.steps=2", "run_dir=grid", "report=false")
    assert status == 0 and "The logger" not in output and "wandb:" not in output, output
    status, output = cli("resume=grid/1", "max_length.steps=3")
    assert status == 0 and "The logger" not in output, output

    (one,), (two, resumed) = (stored_by_wandb(f"grid/{job}", "run") for job in (0, 1))
    assert one.run_id != two.run_id == resumed.run_id
    assert [(each.run_group, each.display_name) for each in (one, two)] == [("grid", "grid/0"), ("grid", "grid/1")]
    for job in ("grid/0", "grid/1"):
        rows = [as_dict(row.item) for row in stored_by_wandb(job, "history")]
        losses = [record["loss"] for record in records(job) if record["kind"] == "train"]
        assert [row["train/loss"] for row in rows if "train/loss" in row] == losses
        assert list(Path(job, "tensorboard").iterdir())
        assert not [
            path for path in Path(job, "wandb").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
        ]
    assert cli.leftovers() == []
