"""`progress.log`: from a value to the records, the report and the loggers."""

import base64
import io
import json
import math
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from launcher import Callback, TrainingError
from launcher.reporting.page import write_report
from launcher.runs.loggers.forwarding import Loggers
from launcher.training.hooks.log_writer import LogWriter
from tests.toys import Toy, records

PIL = pytest.importorskip("PIL.Image")
TEXT = "<script>alert(1)</script> **bold** [a](b)\nsecond line"


@pytest.fixture
def log(tmp_path):
    """Logs values at the next step, as rank 0 does, and returns their record."""
    with ExitStack() as stack:

        def log(**values):
            for name, value in values.items():
                writer.add(name, value, replace=True)
            writer.write(tmp_path, "step", len(records(tmp_path, "logged.jsonl")) + 1)
            return records(tmp_path, "logged.jsonl")[-1]

        log.notes = []
        writer = LogWriter(log.notes.append, stack)
        yield log


def pixels(folder, image):
    return np.asarray(PIL.open(folder / image["file"])).tolist()


def test_every_form_of_a_number_is_a_number(log):
    tensor = torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)
    logged = log(a=1, b=True, c=np.float32(2), d=tensor, e=torch.tensor([3]), f=math.nan, g=np.bool_(True))
    assert logged["numbers"] == {"a": 1, "b": 1, "c": 2, "d": 0.5, "e": 3, "f": None, "g": 1}


def test_every_form_of_an_image_gives_the_same_pixels(log, tmp_path):
    hwc = np.arange(30, dtype=np.uint8).reshape(2, 5, 3) * 8
    chw = torch.from_numpy(hwc).permute(2, 0, 1)
    forms = {"array": hwc, "chw": chw, "floats": chw / 255, "hwc": torch.from_numpy(hwc), "pil": PIL.fromarray(hwc)}
    images = log(**forms, batch=chw[None], grey=chw[0], sheet=[chw[:1], chw[1:2], chw[2:]])["images"]
    assert all(pixels(tmp_path, images[name]) == hwc.tolist() for name in [*forms, "batch"])
    assert pixels(tmp_path, images["grey"]) == hwc[:, :, 0].tolist()
    red, green, blue = hwc.transpose(2, 0, 1)
    assert pixels(tmp_path, images["sheet"]) == np.block([[red, green], [blue, 0 * blue]]).tolist()
    assert log.notes == []
    assert pixels(tmp_path, log(wide=torch.tensor([[-1.0, 0.6, 1.0]]))["images"]["wide"]) == [[0, 204, 255]]
    assert "scaled" in log.notes[0]


@pytest.mark.parametrize(
    ("count", "cells"), [(3, [[0, 51], [102, 0]]), (4, [[0, 51], [102, 153]]), (5, [[0, 51, 102], [153, 204, 0]])]
)
def test_a_list_of_grey_images_is_a_grid(log, tmp_path, count, cells):
    images = log(
        pil=[PIL.new("L", (8, 8), 51 * number) for number in range(count)],
        tensors=[torch.full((8, 8), number / 5) for number in range(count)],
        arrays=tuple(np.full((8, 8), number / 5) for number in range(count)),
    )["images"]
    assert [pixels(tmp_path, image) for image in images.values()] == [np.kron(cells, np.ones((8, 8))).tolist()] * 3


def test_the_images_of_a_list_may_differ_in_size_and_mode(log, tmp_path):
    palette = PIL.new("RGB", (2, 1), (255, 0, 0)).convert("P")
    images = log(mixed=[palette, torch.full((1, 1), 0.2)], deep=PIL.fromarray(np.uint16([[0, 1000, 5000]])))["images"]
    assert pixels(tmp_path, images["mixed"]) == [[[255, 0, 0], [255, 0, 0], [51, 51, 51], [0, 0, 0]]]
    assert pixels(tmp_path, images["deep"]) == [[0, 51, 255]]


def test_a_histogram_counts_the_finite_values(log):
    logged = log(a=[0, 1, 1, 64, math.inf], same=torch.full((3,), 1e20), w=torch.nn.Parameter(torch.eye(2)))
    a, same, w = logged["histograms"].values()
    assert (a["edges"], a["counts"], a["sum"]) == (list(range(65)), [1, 2, *[0] * 61, 1], 66)
    assert (sum(same["counts"]), w["counts"][0], w["counts"][-1]) == (3, 2, 2)
    assert len(log.notes) == 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": 1}, "got a dict"),
        (None, "got a NoneType"),
        (["a", "b"], "got a list"),
        (torch.zeros(2, 5, 5), r"got values of shape \(2, 5, 5\)"),
        (torch.zeros(()).expand(5000, 5000), "5,000 x 5,000 pixels"),
        (1j, "complex"),
    ],
)
def test_another_value_is_refused_by_its_name(log, value, message):
    with pytest.raises(TrainingError, match=rf"progress.log\('x'\) .*{message}"):
        log(x=value)


@pytest.fixture
def folder(log, tmp_path):
    """A run folder with one value of each kind at steps 1 and 2."""
    for step in (1, 2):
        log(**{"<b>n</b>": step / 4, "../text": TEXT, "image": torch.eye(2) / step, "values": torch.arange(4.0) * step})
    (tmp_path / "metrics.jsonl").write_text('{"kind": "train", "step": 1, "loss": 1}\n')
    return tmp_path


def test_the_report_shows_each_kind_and_keeps_text_as_text(folder):
    secret = folder.parent / "secret.png"
    secret.write_bytes(b"\x89PNG\r\n\x1a\nsecret")
    damaged = {"images": {"bad": {"file": "../secret.png"}}, "histograms": {"bad": {"edges": [1, 1], "counts": [0]}}}
    with (folder / "logged.jsonl").open("a") as file:
        print(json.dumps({"kind": "step", "step": 3, "numbers": [], **damaged}), file=file)
    write_report([folder], folder / "report.html")
    page = (folder / "report.html").read_text().partition("Logged values")[2]
    assert re.findall("<figcaption>(.*?)<", page) == ["&lt;b&gt;n&lt;/b&gt;", "values", "image", "bad", "../text"]
    assert "<script" not in page and page.count("&lt;script&gt;alert(1)") == 2
    images = [PIL.open(io.BytesIO(base64.b64decode(each))) for each in re.findall('base64,(.*?)"', page)]
    assert [image.getpixel((0, 0)) for image in images] == [255, 128]


def forward(folder, target, **arguments):
    """Steps 1 and 2 come twice, as after a restart. Returns the warnings."""
    warnings = []
    loggers = Loggers({"_target_": target, **arguments}, folder, {}, warnings.append)
    for record in records(folder, "logged.jsonl") * 2:
        loggers.log({"kind": "train", "step": record["step"], "loss": 1.0})
        loggers.log(record, is_logged=True)
    loggers.close("completed")
    return warnings


def test_tensorboard_gets_each_kind(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert forward(folder, "launcher.runs.loggers.tensorboard.TensorBoard") == []
    events = EventAccumulator(str(folder / "tensorboard"), {"histograms": 0}).Reload()
    assert [(each.step, each.value) for each in events.Scalars("logged/<b>n</b>")] == [(1, 0.25), (2, 0.5)]
    assert [each.histogram_value.sum for each in events.Histograms("logged/values")] == [6, 12]
    assert PIL.open(io.BytesIO(events.Images("logged/image")[-1].encoded_image_string)).getpixel((0, 0)) == 128
    assert events.Tensors("logged/../text")[0].tensor_proto.string_val[0].startswith(b"    <script>")


@pytest.mark.long
def test_mlflow_gets_each_kind(folder):
    mlflow = pytest.importorskip("mlflow")
    assert forward(folder, "launcher.runs.loggers.mlflow.MLflow") == []
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    history = client.get_metric_history(json.loads((folder / "mlflow.json").read_text())["run_id"], "logged/_b_n_/b_")
    assert sorted((each.step, each.value) for each in history) == [(1, 0.25), (2, 0.5)]
    (logged,) = folder.glob("mlartifacts/*/artifacts/logged")
    assert (logged / "_/text/step-2.txt").read_text() == TEXT
    assert PIL.open(logged / "image/step-2.png").getpixel((0, 0)) == 128
    assert json.loads((logged / "values/step-2.json").read_text())["sum"] == 12


@pytest.mark.long
def test_wandb_gets_each_kind(folder, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(folder / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    try:
        assert forward(folder, "launcher.runs.loggers.wandb.WandB", mode="offline") == []
    finally:
        wandb.teardown()
    (run,) = folder.glob("wandb/offline-run-*")
    assert sorted(PIL.open(path).getpixel((0, 0)) for path in run.glob("files/media/images/**/*.png")) == [128, 255]
    assert ["&lt;script&gt;" in path.read_text() for path in run.glob("files/media/html/**/*.html")] == [True] * 2
    stored = next(run.glob("*.wandb")).read_bytes()
    assert b"logged/<b>n</b>" in stored and b'"histogram"' in stored


class PlainLogger:
    """It has only `log`. With `strict`, it takes every record to have a loss."""

    def __init__(self, out, strict=False):
        self.out, self.strict = out, strict

    def log(self, records):
        with open(self.out, "a") as file:
            for record in records:
                print(json.dumps(record | ({"loss": record["loss"]} if self.strict else {})), file=file)


def test_a_logger_that_fails_on_logged_numbers_is_turned_off_with_one_warning(folder):
    (warning,) = forward(folder, f"{__file__}:PlainLogger", out=str(folder / "out"), strict=True)
    assert "failed with KeyError: 'loss'. It gets no more records" in warning
    assert [(record["kind"], record["step"]) for record in records(folder, "out")] == [("train", 1), ("train", 2)]


class LoggingToy(Toy):
    def loss(self, model, batch):
        self.progress.log("first x", batch[0])
        return super().loss(model, batch)

    def export(self, model, folder):
        self.progress.log("exported", 1)


class Logging(Callback):
    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def on_start(self, model):
        self.progress.log("hello", TEXT)

    def after_step(self, model, result):
        self.progress.log("w", model.w + self.progress.rank)
        self.progress.log("image", torch.eye(2) / self.progress.step)
        if self.progress.step == self.fails_at and self.progress.rank == 1:
            raise KeyError("planted")

    def after_validation(self, model, metrics):
        self.progress.log("score", metrics["loss"])

    def on_end(self, model):
        self.progress.log("bye", model.w)


def test_a_callback_that_raises_on_one_rank_is_named_and_the_resume_logs_everything_once(run, toy, tmp_path):
    recipe = LoggingToy([1, 3] * 4, [10])
    keys = ("optimizer=sgd", "optimizer.lr=1", "shuffle=false", "global_batch_size=2", "micro_batch_size=1")
    failed = run(recipe, *keys, "validate.every=2", callbacks={"mine": Logging(fails_at=3)})
    assert failed.status == "failed" and failed.error.count("Traceback") == 1
    assert re.search(r"Rank 1 failed:.*in after_step\n.*KeyError: 'planted'", failed.error, re.S)
    assert "after_step of the callback mine, at step 3" in failed.error and "Step 3 is saved." in failed.error

    logger = {"_target_": f"{__file__}:PlainLogger", "out": str(tmp_path / "out")}
    new = toy(recipe, resume=failed.run_dir, run_dir="new", slots=1, callbacks={"mine": Logging()}, logger=logger)
    logged = records(new.run_dir, "logged.jsonl")
    assert [(each["kind"], each["step"], each.get("numbers") or each["texts"]) for each in logged] == [
        ("start", 0, {"hello": TEXT}),
        *(("step", step, {"first x": 1, "w": -2 * step}) for step in (1, 2)),
        ("validation", 2, {"first x": 10, "score": -40}),
        *(("step", step, {"first x": 1, "w": -2 * step}) for step in (3, 4)),
        ("validation", 4, {"first x": 10, "score": -80}),
        ("end", 4, {"bye": -8, "exported": 1}),
    ]
    images = [each["images"]["image"] for each in logged if "images" in each]
    assert [pixels(new.run_dir, image)[0][0] for image in images] == [255, 128, 85, 64]
    assert [each["w"] for each in records(tmp_path, "out") if "w" in each] == [-8]
