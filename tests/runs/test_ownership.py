"""Who may write to a run folder."""

import os
import shutil
from pathlib import Path

import pytest

from launcher import TrainingError
from launcher.runs.folder import JsonLinesWriter, cut_records
from launcher.runs.ownership import FolderToken
from tests.checkpoint.test_resume import contents, steps_saved
from tests.toys import Net, column, records, same_weights

JOB = ("global_batch_size=8", "max_length.steps=6", "checkpoint.every=2")


def test_a_new_round_or_launch_ends_the_earlier_tokens(tmp_path):
    launcher = FolderToken.create(tmp_path)
    first = FolderToken(tmp_path, launcher.start_round())
    assert first.locate() == tmp_path
    second = FolderToken(tmp_path, launcher.start_round())
    assert (launcher.find(), first.find(), second.find()) == (tmp_path, None, tmp_path)
    launcher.end_round()
    assert (launcher.find(), second.find()) == (tmp_path, None)
    FolderToken.create(tmp_path)
    with pytest.raises(TrainingError, match="no longer belongs to this run"):
        launcher.locate()


def test_a_writer_of_an_earlier_round_cannot_add_records(tmp_path):
    stale = JsonLinesWriter(tmp_path / "metrics.jsonl")
    stale.add({"kind": "train", "step": 1})
    cut_records(tmp_path, 1, False)
    stale.add({"kind": "train", "step": 2})
    stale.close()
    assert records(tmp_path) == [{"kind": "train", "step": 1}]


class Renamed(Net):
    """In step 3, its folder gets another name, and a finished run takes the old one."""

    crashes = False

    def misbehave(self, model):
        self.move("run", "moved")
        shutil.copytree("other", "run")
        if self.crashes:
            raise KeyError("planted")

    def move(self, old, new):
        os.rename(old, new)


def same_files(a, b):
    a, b = ({path.relative_to(each): data for path, data in contents(each).items()} for each in (a, b))
    return a == b


@pytest.mark.parametrize("crashes", [False, True])
def test_a_renamed_run_goes_on_in_its_own_folder(train, crashes):
    other, recipe = train(Net(), *JOB, run_dir="other"), Renamed(fault=True, once="once")
    recipe.crashes = crashes
    moved = train(recipe, *JOB, run_dir="run", max_restarts=1, report=True)
    assert same_files("run", "other") and moved.run_dir == Path("moved").absolute()
    assert same_weights(moved, other) and column(moved, "step") == [1, 2, 3, 4, 5, 6]
    assert "step-6" in steps_saved("moved") and Path("moved/report.html").exists()


def test_a_run_whose_folder_is_gone_fails_and_leaves_the_new_one_alone(run, train):
    class Removed(Renamed):
        def move(self, old, new):
            shutil.rmtree(old)

    train(Net(), *JOB, run_dir="other")
    assert "no longer belongs to this run" in run(Removed(fault=True), *JOB, run_dir="run").error
    assert same_files("run", "other")
