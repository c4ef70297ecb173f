"""One version of the code and the data: on all nodes, after a restart, and after a resume."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from launcher import Refusal
from launcher.runs.sources import loaded_sources, read_record
from tests.toys import Net, Points, free_port, rank, records, summary, until

EDITS_ITSELF = """
from pathlib import Path
from tests.toys import Net


class Edited(Net):
    def loss(self, model, batch):
        import late_import
        return super().loss(model, batch)

    def misbehave(self, model):
        with open({file!r}, "a") as file:
            file.write({edit!r})
        raise KeyError("planted")
"""
RESTARTING = ("recipe=edited.py:Edited", "recipe.fault=raise", "recipe.at_rank=0", "recipe.at_call=5")
RESTARTING += ("recipe.once=once", "global_batch_size=8", "checkpoint.every=2", "max_restarts=1", "slots=1")


def write_recipe(file, edit):
    Path("edited.py").write_text(EDITS_ITSELF.format(file=file, edit=edit))
    Path("late_import.py").touch()


@pytest.mark.parametrize("file", ["edited.py", "late_import.py"])
def test_a_restart_stops_at_edited_code_and_a_resume_names_it_once(run, train, capsys, file):
    write_recipe(file, "SCALE = 2\n")
    stopped = run(*RESTARTING, run_dir="run")
    assert f"the code has changed since the job started: {Path(file).absolute()}." in stopped.error
    assert len(records("run")) == 4
    capsys.readouterr()
    assert train(resume="run", slots=1).summary["steps"] == 7
    assert f"The code has changed since this run last started: {Path(file).absolute()}." in capsys.readouterr().out
    train("max_length.steps=8", resume="run", slots=1)
    assert "has changed" not in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_a_restart_by_torchrun_stops_at_edited_code(cli):
    write_recipe("edited.py", "SCALE = 2\n")
    code, output = cli.finish(cli.torchrun(1, "--max-restarts=1", "-m", "launcher", *RESTARTING, "run_dir=run"))
    assert code != 0 and "the code has changed since the job started" in summary("run")["error"], output
    assert len(records("run")) == 4


def test_a_restart_that_cannot_import_the_recipe_keeps_the_checkpoints(run):
    write_recipe("edited.py", "half a line\n")
    error = run(*RESTARTING, run_dir="run").error
    assert error.startswith("The workers cannot restart.") and "SyntaxError" in error
    assert Path("run/checkpoints/step-4").is_dir() and summary("run")["status"] == "failed"


def test_a_restarted_script_is_told_to_have_changed(train, capsys):
    Path("train.py").write_text("open(__file__, 'w').write('print(2)'); raise KeyError")
    train("script=train.py", slots=1, max_restarts=1)
    assert "train.py has changed. The workers restart with the new version." in capsys.readouterr().out


def test_libraries_are_no_sources_unless_the_recipe_is_in_one():
    assert "tests.toys" in loaded_sources("tests.toys")
    assert not {"torch", "json", "launcher.errors", "pytest"} & loaded_sources("tests.toys").keys()
    assert loaded_sources("pytest")["pytest"].path == sys.modules["pytest"].__file__


@pytest.mark.parametrize("text", ["", "[]", '{"modules": 3}', '{"modules": {"a": {}}, "launch": 1}'])
def test_a_damaged_record_of_the_sources_counts_as_none(text):
    Path("sources.json").write_text(text)
    assert read_record(Path()).sources == {}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.examples = [Points(96, 0.0)[index] for index in range(size)]

    def __iter__(self):
        return iter(self.examples)

    def __len__(self):
        return len(self.examples)


class Stale(Net):
    """Rank 1 has an old copy of something."""

    def __init__(self, what):
        super().__init__()
        self.what = what

    def dataset(self, split):
        if self.what == "stream":
            return Stream(60 if rank() else 96)
        points = Points(60 if (self.what, rank()) == ("length", 1) else 96, 0.0)
        points.x *= 2 if (self.what, rank()) == (split, 1) else 1
        return points

    def build_model(self):
        sys.path.insert(0, f"node-{rank()}")
        __import__("layers")
        torch.__version__ = f"2.{rank()}"
        return super().build_model()


@pytest.mark.long
@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("length", r'dataset\("train"\) gives 96 examples on the node .* \(rank 0\), and 60 examples on .* \(rank 1\)'),
        ("validation", r'Example 0 of dataset\("validation"\) differs between .* \(rank 0\) and .* \(rank 1\)'),
        ("code", r"These files differ between .* \(rank 0\) and .* \(rank 1\): .*node-1/layers.py"),
        ("stream", r'dataset\("train"\) has the length 96 on .* \(rank 0\), and 60 on .* \(rank 1\)'),
    ],
    ids=["length", "validation", "code", "stream"],
)
def test_a_node_with_a_stale_copy_is_refused_by_name(run, capsys, what, words):
    for node in (0, 1):
        Path(f"node-{node}").mkdir()
        Path(f"node-{node}/layers.py").write_text(f"WIDTH = {node}")
    place = {"nodes": 2, "rendezvous": f"127.0.0.1:{free_port()}", "run_dir": "run", "slots": 1}
    place["global_batch_size"] = 8
    with ThreadPoolExecutor(2) as pool:
        host = pool.submit(run, Stale(what), **place)
        until(Path("run/config.yaml").exists)
        for node in (host, pool.submit(run, Stale(what), **place)):
            with pytest.raises(Refusal, match=words):
                node.result()
    assert ("torch is 2.0 on the node" in capsys.readouterr().out) == (what == "code")
    assert not Path("run").exists()
