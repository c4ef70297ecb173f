"""`evaluate` and `predict`, held against a plain model that has the run's weights."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher import Refusal, TrainingError
from launcher.cli.main import main
from tests.evaluation.recipes import examples, make_model
from tests.toys import Net, records, summary

STORED = Path(__file__).parents[1] / "data"
SUMS = f"recipe={Path(__file__).with_name('recipes.py')}:Sums"
# The objective is the highest loss, so that the best step is not the last.
JOB = (SUMS, "global_batch_size=8", "micro_batch_size=4", "optimizer.lr=0.05", "objective.mode=max", "ema.decay=0.5")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "a run"
    run = launcher.train(*JOB, "max_length.steps=6", "validate.every=2", device="cpu", report=False, run_dir=folder)
    assert run.best_step == 2
    return run


@torch.no_grad()
def plain(file, split):
    """The outputs and the loss."""
    model = make_model().eval()
    model.load_state_dict(load_file(file))
    batch = torch.utils.data.default_collate(examples(split))
    outputs = model(batch["x"])
    return outputs[:, 0].tolist(), (outputs - batch["y"]).square().mean().item()


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def scores(record):
    return {name: value for name, value in record.items() if name not in ("kind", "step")}


def test_evaluate_gives_the_best_validation_again_on_other_slots(trained, capsys):
    before = contents(trained.run_dir)
    assert main(["evaluate", str(trained.run_dir), "slots=3", "--out", "new/m.json", "recipe.trained=true"]) == 0
    printed = capsys.readouterr()
    metrics = json.loads(printed.out)
    assert metrics == json.loads(Path("new/m.json").read_text()) and "validation 13/13 examples" in printed.err
    assert metrics == pytest.approx(scores(trained.metrics("validation")[0]), rel=1e-6)
    loss = plain(trained.run_dir / "best.safetensors", "validation")[1]
    assert metrics == pytest.approx({"loss": loss, "count": 13, "at": 2, "words": 13, "longest": 2})
    assert contents(trained.run_dir) == before and os.listdir() == ["new"]


def test_predict_writes_each_example_of_an_unlabelled_set_in_order(trained):
    overrides = ("recipe.labels=false", "recipe.trained=true", "slots=3")
    out = launcher.predict(trained, *overrides, split="test", weights="last", out="p.jsonl")
    lines = records(out.parent, out.name)
    assert [line.pop("y") for line in lines] == pytest.approx(
        plain(trained.run_dir / "model.safetensors", "test")[0], abs=1e-6
    )
    assert lines == [
        {"id": i, "word": f"Größe 数 {i}", "ragged": list(range(i % 3)), "odd": [None, None, 0.5]} for i in range(150)
    ]
    assert "Größe 数" in out.read_text(encoding="utf-8") and os.listdir() == ["p.jsonl"]


@pytest.mark.long
def test_streams_and_named_sets(trained):
    one = launcher.predict(trained, split="test", out="one.jsonl").read_bytes()
    for slots in (1, 3):
        stream = launcher.predict(trained, "recipe.form=stream", split="test", out="s.jsonl", slots=slots)
        assert stream.read_bytes() == one
    launcher.predict(trained, "recipe.form=sets", "loader.workers=1", out="sets.jsonl", slots=2)
    assert [(line["set"], line["id"]) for line in records(".", "sets.jsonl")] == list(
        zip("aaaaabb", range(7), strict=True)
    )
    metrics = launcher.evaluate(trained, "recipe.form=sets", slots=2)
    assert (metrics["a/count"], metrics["b/count"], metrics["b/words"]) == (5, 2, 2)
    assert launcher.evaluate(trained, "validate.batches=2", split="test")["count"] == 16


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(3))])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mixed_precision_gives_the_runs_own_scores(train, device, level):
    amp = (f"amp.level={level}", "amp.init_scale=128", "aggregation_frequency=2")
    run = train(*JOB, *amp, "max_length.steps=4", "validate.every=2", device=device)
    (record,) = (each for each in run.metrics("validation") if each["step"] == run.best_step)
    assert launcher.evaluate(run, slots=3) == pytest.approx(scores(record), rel=1e-9)
    outputs, loss = plain(run.run_dir / "best.safetensors", "validation")
    assert launcher.evaluate(run, amp="none", device="cpu", slots=1)["loss"] == pytest.approx(loss, rel=1e-6)
    launcher.predict(run, out="p.jsonl", slots=3)
    assert [line["y"] for line in records(".", "p.jsonl")] == pytest.approx(outputs, abs=0.01)


@pytest.mark.long
def test_a_run_without_weight_files_gives_the_ema_in_its_checkpoints(trained, capsys):
    shutil.copytree(trained.run_dir, "copy")
    for name in ("best.safetensors", "model.safetensors", "summary.json"):
        os.remove(f"copy/{name}")
    first, _, last = map(scores, trained.metrics("validation"))
    assert launcher.evaluate("copy") == pytest.approx(first)
    assert launcher.evaluate("copy", weights="last") == pytest.approx(last)
    assert "weights of its latest checkpoint, step-6" in capsys.readouterr().err
    assert launcher.evaluate("copy/checkpoints/step-2", weights="last") == pytest.approx(first)


@pytest.mark.parametrize("name", ["run-v1", pytest.param("run-v1-sharded", marks=pytest.mark.long)])
def test_a_stored_run_gives_the_scores_in_its_summary(name):
    before = contents(STORED / name)
    # They were made in fp16, whose kernels differ between machines.
    assert launcher.evaluate(STORED / name, slots=1) == pytest.approx(
        scores(summary(STORED / name)["validation"]), rel=1e-3
    )
    assert contents(STORED / name) == before


@pytest.mark.long
def test_a_stored_run_has_the_state_that_is_no_weight():
    shutil.copy(STORED / "run-v1-state/stored_recipe.py", "moved.py")
    with pytest.raises(Refusal, match=r"If it has moved, add recipe=FILE.py:Stored"):
        launcher.evaluate(STORED / "run-v1-state", weights="last")
    moved = {"recipe": "moved.py:Stored", "device": "cpu", "slots": 1, "weights": "last"}
    metrics = launcher.evaluate(STORED / "run-v1-state", "validate.batches=1", split="train", **moved)
    # Rank 0 had seen 1, 3 and 5 in three calls. The examples are now 1 and 2.
    assert (metrics["calls"], metrics["total"], metrics["moved"]) == (4.5, 11, (-4 + 1) / 2)
    with pytest.raises(Refusal, match=r'has no validation split.\n  dataset\("validation"\) returned None'):
        launcher.evaluate(STORED / "run-v1-state", **moved)


@pytest.mark.long
def test_a_recipe_that_came_from_python(train):
    class Local(Net):
        pass

    run = train(Local(width=3), "max_length.steps=1")
    with pytest.raises(Refusal, match=r"Add recipe=FILE.py:Local. From Python, you can also give the object"):
        launcher.evaluate(run)
    assert launcher.evaluate(run, recipe=Local(width=3)) == pytest.approx(scores(run.validation))
    with pytest.raises(Refusal, match='does not tell "test" from "validation"'):
        launcher.evaluate(run, recipe=Local(width=3), split="test")
    with pytest.raises(Refusal, match="Local does not define predict"):
        launcher.predict(run, recipe=Local(width=3), out="p.jsonl")

    run = train(Net, "recipe.width=3", "max_length.steps=1")
    assert launcher.evaluate(run.run_dir) == pytest.approx(scores(run.validation))
    with pytest.raises(Refusal, match=r"best.safetensors do not fit the model"):
        launcher.evaluate(run, "recipe.width=4")


def test_a_missing_split_is_one_error(trained):
    with pytest.raises(
        Refusal, match=r"Sums has no tset split.\n  dataset\(\"tset\"\) raised KeyError\('tset'\), at .*line"
    ):
        launcher.evaluate(trained, split="tset")


@pytest.mark.long
def test_a_failure_leaves_the_earlier_file_as_it_was(trained, monkeypatch):
    Path("p.jsonl").write_text("earlier\n")
    monkeypatch.setenv("LAUNCHER_PID", str(os.getpid()))
    for fault, error, words in (
        ("raise", TrainingError, "ZeroDivisionError"),
        ("rows", TrainingError, r"Prediction failed: predict\(\) returned 1 rows of 'id' for a micro-batch of 4"),
        ("interrupt", KeyboardInterrupt, None),
    ):
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(error, match=words):
                launcher.predict(trained, f"recipe.fault={fault}", split="test", out="p.jsonl", slots=2)
        finally:
            signal.signal(signal.SIGINT, before)
        assert os.listdir() == ["p.jsonl"] and Path("p.jsonl").read_text() == "earlier\n"


def test_what_cannot_work_is_refused_before_any_worker_starts(trained, capsys, monkeypatch):
    def refused(*words):
        assert main(list(map(str, words))) == 2
        return capsys.readouterr().err

    assert "There is no such folder" in refused("evaluate", "nowhere")
    assert "no best weights.\n" in refused("evaluate", STORED / "run-v1-state")
    assert "Add --weights last" in refused("evaluate", trained.run_dir / "checkpoints/step-6")
    assert "required: --out" in refused("predict", trained.run_dir)
    assert "the run's own files" in refused("predict", trained.run_dir, "--out", trained.run_dir / "metrics.jsonl")
    assert "not an ordinary file" in refused("predict", trained.run_dir, "--out", ".")
    assert "Did you mean slots?" in refused("evaluate", trained.run_dir, "slot=2")
    assert "on one node" in refused("evaluate", trained.run_dir, "nodes=2")
    Path("copy").mkdir()
    shutil.copy(trained.run_dir / "config.yaml", "copy")
    assert "copy has no weights" in refused("evaluate", "copy", "--weights", "last")
    Path("copy/best.safetensors").write_bytes((trained.run_dir / "best.safetensors").read_bytes()[:-4])
    assert "best.safetensors is damaged" in refused("evaluate", "copy")
    assert "It cannot be written" in refused("predict", trained.run_dir, "--out", "copy/config.yaml/p.jsonl")


@pytest.mark.long
def test_a_validation_calls_predict_even_without_summarize(train, tmp_path):
    class Writes(Net):
        def predict(self, model, batch):
            (tmp_path / "called").touch()
            return {}

    train(Writes(), "max_length.steps=1", slots=1)
    assert (tmp_path / "called").exists()
