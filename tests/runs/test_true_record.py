"""What changes between two commands is refused or named, and the run's record stays true."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import launcher
from launcher import Refusal
from launcher.cli.main import main
from launcher.config.object_arguments import object_record
from launcher.config.yaml_file import read_yaml
from launcher.launch.forkserver.client import warm_servers
from launcher.sweep import sweep
from tests.runs.test_resume_changes import Scaled
from tests.toys import Toy, weight, write_files


def test_a_resume_names_a_new_init_from_and_keeps_the_first(toy, capsys):
    for name, value in (("first.pt", 10.0), ("second.pt", 20.0)):
        torch.save({"w": torch.tensor(value)}, name)
        result = toy(Toy, f"max_length.steps={value / 10}", init_from=name, resume="auto", run_dir="run", slots=1)
    assert weight(result) == 8 and "Ignoring init_from=" in capsys.readouterr().err
    assert read_yaml(Path("run/config.yaml"))["init_from"] == str(Path("first.pt").absolute())


def test_an_objects_other_arguments_are_named_and_its_class_alone_is_refused(toy, capsys):
    folder = toy(Scaled(3, validation=[1]), "max_length.steps=1", slots=1).run_dir
    for call in (lambda: toy(None, resume=folder), lambda: launcher.evaluate(folder)):
        with pytest.raises(Refusal, match=r"given an object with data=<hash .*, factor=3"):
            call()
    assert launcher.evaluate(folder, "recipe.factor=3", "recipe.validation=[1]")["loss"] == -9
    toy(Scaled(5, validation=[1]), "max_length.steps=2", resume=folder, slots=1)
    said = capsys.readouterr().err
    assert "recipe._object_.factor was 3 and is now 5" in said and "_object_.data" not in said
    assert read_yaml(folder / "config.yaml")["recipe"]["_object_"]["factor"] == 5
    assert weight(toy(None, "recipe.factor=5", "recipe.validation=[1]", "max_length.steps=3", resume=folder)) == -13


def test_an_objects_record_has_no_text_and_no_secret():
    def record(**attributes):
        recipe = Toy()
        vars(recipe).update(attributes)
        return object_record(recipe)

    first = record(name="private", api_key="a", weights=torch.ones(2), net=torch.nn.Linear(1, 1))
    assert first == record(name="private", api_key="b", weights=torch.ones(2), net=torch.nn.Linear(1, 1))
    assert record(name="private") != record(name="other") and "private" not in str(first)
    assert record(weights=torch.ones(2)) != record(weights=torch.zeros(2))


def test_a_sweep_does_not_rank_old_and_edited_code_together(monkeypatch, toys_on_path, capsys):
    monkeypatch.setattr(sweep, "shared_servers", lambda: nullcontext(warm_servers()))
    words = ["-m", "recipe=edited_net.py:Net", "optimizer=sgd", "device=cpu", "report=false", "run_dir=sweep"]
    source = "from tests.toys import Toy\nclass Net(Toy):\n    def __init__(self): super().__init__(validation=[{}])"
    write_files({"edited_net.py": source.format(100)})
    assert main([*words, "optimizer.lr=1"]) == 0
    write_files({"edited_net.py": source.format(1)})
    assert main([*words, "optimizer.lr=1,2"]) == 0
    assert "The code has changed since 1 job of this sweep finished" in capsys.readouterr().err
    rows = [line.split(",")[0] for line in Path("sweep/sweep.csv").read_text().splitlines()[1:]]
    assert rows == ["1", ""] and "completed, older code" in Path("sweep/sweep.csv").read_text()
    jobs = json.loads(Path("sweep/sweep.json").read_text())["jobs"]
    assert [(job["objective"], job["edited"]) for job in jobs] == [(-100, [f"{Path.cwd()}/edited_net.py"]), (-2, [])]
    assert main([*words, "optimizer.lr=1,2,3", "prune=asha"]) == 2 and "Undo the change" in capsys.readouterr().err
