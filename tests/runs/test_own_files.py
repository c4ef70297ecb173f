"""No run, sweep or tool replaces or uploads a file that it did not make."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import launcher
from launcher import Refusal
from launcher.cli.main import main
from launcher.runs import own_files
from launcher.runs.resume import take_folder
from tests.config.test_compose import config
from tests.storage.test_jobs import contents, url
from tests.toys import Toy, target, write_files

STORED = Path(__file__).parents[1] / "data"


class Writes(Toy):
    """Writes files of its own, and stops after the step `stop`."""

    def __init__(self, stop=None, data=None):
        super().__init__(validation=[1.0])
        self.stop, self.file = stop, data

    def dataset(self, split):
        return [float(Path(self.file or "fixed.jsonl").read_text())] if split == "test" else super().dataset(split)

    def predict(self, model, batch):
        return {"y": model(batch)}

    def after_step(self, model, result):
        write_files({self.progress.run_dir / f"plots/{self.progress.step}.txt": "made"})
        if self.progress.step == self.stop:
            os.kill(os.getpid(), signal.SIGTERM)

    def export(self, model, folder):
        write_files({folder / "export/.gitattributes": "made"})


RECIPE = f"recipe={__name__}:Writes"


@pytest.mark.parametrize("resume", ["null", "auto"])
@pytest.mark.parametrize(
    "name",
    [
        *("best.safetensors", "config.yaml", "report.html", "timing.jsonl", "logged.jsonl", "sources.json"),
        *("checkpoints/epoch-1.pt", "media/step-9-ab.png", "profile/rank-0.json", "samples.png"),
    ],
)
def test_a_new_run_does_not_take_the_name_of_a_users_file(name, resume):
    write_files({f"exp/{name}": "seed: 1  # my notes"})
    with pytest.raises(Refusal, match=f"That folder has {name.removesuffix('/epoch-1.pt')}, which this command did"):
        take_folder(config("recipe=gan", "run_dir=exp", f"resume={resume}"), print)
    assert contents("exp") == {name: b"seed: 1  # my notes"}


def test_the_hidden_files_of_a_removed_run_neither_block_a_new_one_nor_vouch_for_a_config():
    write_files({"exp/.owner": "", "exp/.model.json": "{}", "exp/config.yaml": "seed: 1"})
    with pytest.raises(Refusal, match=r"That folder has config\.yaml"):
        take_folder(config("run_dir=exp", "resume=auto"), print)
    Path("exp/config.yaml").unlink()
    take_folder(config("run_dir=exp"), print).abandon()


def test_best_weights_without_a_checkpoint_are_not_trained_over():
    shutil.copytree(STORED / "run-v2", "run", ignore=shutil.ignore_patterns("checkpoints", "model.*", "summary.json"))
    before = contents("run")
    with pytest.raises(Refusal, match=r"would overwrite its results\.\n.*init_from=.*best\.safetensors"):
        take_folder(config("run_dir=run", "resume=auto"), print)
    assert contents("run") == before


@pytest.mark.parametrize("name", own_files.SWEEP_NAMES)
def test_a_sweep_does_not_take_the_name_of_a_users_file(name, capsys):
    write_files({f"sweep/{name}": "{}"})
    assert main(["-m", target("Toy"), "seed=1,2", "hydra.sweep.dir=sweep"]) == 2
    assert f"That folder has {name}" in capsys.readouterr().err and contents("sweep") == {name: b"{}"}


def test_only_what_the_run_made_is_uploaded_and_a_download_replaces_nothing(run, train):
    users = (".env", ".git/config", "train.py", "plots/old.txt", "logs/mine.log", "data/a/b.csv")
    write_files({f"project/{name}": "private" for name in users})
    job = (RECIPE, "recipe.stop=1", "max_length.steps=2", "slots=1", f"upload_to={url()}")
    assert run(*job, run_dir="project").status == "stopped"
    write_files({"project/notes.txt": "private", "project/plots/new.txt": "private"})
    train(resume="project", slots=1)
    write_files({"project/export/later.txt": "private"})
    assert main(["upload", "project"]) == 0
    stored = contents("store")
    assert not [name for name, data in stored.items() if data == b"private"]
    assert {name for name, data in stored.items() if data == b"made"} == {
        *("plots/1.txt", "plots/2.txt", "export/.gitattributes")
    }

    write_files({"other/plots/1.txt": "private"})
    with pytest.raises(Refusal, match=r"That folder has plots/1\.txt"):
        run(resume=url(), run_dir="other")
    assert contents("other") == {"plots/1.txt": b"private"}


def test_files_that_a_killed_launch_made_stay_the_runs(monkeypatch):
    monkeypatch.setattr(own_files, "_MAX_LISTED", 2)
    write_files({f"run/data/{number}": "" for number in range(5)})
    os.close(take_folder(config("run_dir=run"), print).lock)
    write_files({"run/sample.txt": "", "run/data/new": "", "run/.env.local": "", "run/src/__pycache__/a.pyc": ""})
    take_folder(config("resume=run"), print).release()
    assert sorted(own_files.made_files(Path("run"))) == ["config.yaml", "sample.txt"]


def test_of_an_older_run_the_files_from_before_its_start_are_the_users():
    shutil.copytree(STORED / "run-v1", "run", copy_function=shutil.copyfile)
    write_files({"run/train.py": "", "run/.netrc": ""})
    started = json.loads(Path("run/events.jsonl").read_text().splitlines()[0])["time"]
    for name, seconds in (("train.py", -1), ("samples.png", 1), ("config.yaml", -1)):
        os.utime(f"run/{name}", (started + seconds,) * 2)
    made = set(own_files.made_files(Path("run")))
    assert {"samples.png", "config.yaml", "logs/rank-0.log"} <= made and not made & {"train.py", ".netrc"}


def test_out_replaces_no_input_and_no_file_of_a_run(train):
    write_files({"data/test.jsonl": "2", "fixed.jsonl": "3", "net.py": "", "earlier.json": "{}"})
    folder = train(RECIPE, "recipe.data=data/test.jsonl", "max_length.steps=1", slots=1, run_dir="run").run_dir
    shutil.copytree(STORED / "run-v2", "other")
    Path("link").symlink_to("data/test.jsonl")
    before = contents(".")
    for out, overrides, words in [
        ("data/test.jsonl", [], "input of the job, which has it in recipe.data"),
        ("link", ["recipe.data=fixed.jsonl"], "input of the job"),
        ("fixed.jsonl", ["recipe.data=null"], "the job reads it"),
        ("net.py", [], "your code"),
        *((name, [], "the run's own files") for name in ("run/logged.jsonl", "run/plots/1.txt", "other/summary.json")),
    ]:
        with pytest.raises(Refusal, match=words):
            launcher.predict(folder, *overrides, split="test", out=out)
    assert contents(".") == before
    for out in ("earlier.json", "run/test.json", "run/test.json"):
        assert launcher.evaluate(folder, split="test", out=out) == json.loads(Path(out).read_text())


@pytest.mark.parametrize(
    "words",
    [
        "calibrate config=my.yaml --out my.yaml",
        "calibrate --config-dir conf --config-name job --out conf/amp/mine.yaml",
        "evaluate run config=my.yaml --out my.yaml",
        "report run --out my.yaml",
        "report run --out run/config.yaml",
        "report run --out run/logged.jsonl",
        "report run run",
        "compare --variant seed=1 --variant seed=2 --plot my.yaml",
        "compare --variant seed=1 --variant seed=2 run_dir=conf",
    ],
)
def test_no_tool_writes_over_a_config_or_a_users_page(words, capsys):
    shutil.copytree(STORED / "run-v1", "run")
    write_files({"my.yaml": "seed: 7", "conf/job.yaml": "defaults: [{amp: mine}]", "conf/amp/mine.yaml": "level: O1"})
    write_files({"report.html": "<!doctype html>mine", "conf/drift.html": "mine"})
    before = contents(".")
    assert main(words.split()) == 2 and "Choose another name" in capsys.readouterr().err
    assert contents(".") == before


def test_a_report_replaces_an_earlier_report():
    shutil.copytree(STORED / "run-v1", "run")
    assert main(["report", "run"]) == main(["report", "run"]) == 0
