"""Stored runs with the optional parts of format 2. They must never be made again."""

import shutil
from pathlib import Path

import pytest

import launcher
from tests.toys import column

STORED = Path(__file__).parents[1] / "data"


def test_a_stored_run_keeps_its_order_its_count_and_its_average(train, monkeypatch):
    """Its two slots took two steps. The values are those of a plain PyTorch loop."""
    shutil.copytree(STORED / "run-v2-order", "old")
    keys = ("python_path=[old]", "max_length.steps=4")
    monkeypatch.setenv("STORED_NAME", "another-name")
    with pytest.raises(launcher.Refusal, match=r"recipe\.name"):
        train(None, *keys, resume="old", slots=1)
    monkeypatch.setenv("STORED_NAME", "first-name")
    run = train(None, *keys, resume="old", slots=1)
    assert column(run, "loss") == pytest.approx([0.693147, 0.653272, 0.732919, 0.668295], abs=1e-5)
    assert run.state_dict()["weight"].flatten().tolist() == pytest.approx([-0.334001, 0.334001], abs=1e-5)
    assert Path("old/steps.txt").read_text() == "4\n"


@pytest.mark.long
def test_a_stored_run_of_a_stream_resumes(train):
    shutil.copytree(STORED / "run-v2-stream", "old")
    run = train(None, "python_path=[old]", "max_length.epochs=2", resume="old", slots=1)
    assert column(run, "loss") == [0, -5.25, -7.5, -22.75] and run.state_dict()["weight"].item() == -10


@pytest.mark.long
def test_a_stored_run_keeps_its_new_batch_size_and_its_window_for_spikes(train):
    """It took 2 steps of 1 example, and 6 of 2. Its step 7 was a spike, and so is step 9."""
    shutil.copytree(STORED / "run-v2-changes", "old")
    run = train(None, "python_path=[old]", "max_length.epochs=1", resume="old", slots=1)
    assert column(run, "count") == [1] * 2 + [2] * 8 and column(run, "skipped")[6:] == [True, False, True, False]
    assert run.state_dict()["weight"].item() == -8
    assert sorted(path.name for path in Path("old/checkpoints").iterdir()) == ["step-10", "step-2", "step-8"]
