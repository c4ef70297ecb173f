"""`evaluate` on a run that removes and replaces its files meanwhile."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.inference import commands
from launcher.runs.folder import lock_folder
from tests.toys import Toy, records, target, until


@pytest.mark.parametrize(("place", "weights", "links"), [("", "best", True), ("checkpoints/step-2", "last", False)])
def test_the_chosen_weights_outlive_their_files(toy, monkeypatch, place, weights, links):
    def remove_and_run(*arguments, run_task=commands.run_task):
        shutil.rmtree(folder / "checkpoints")
        (folder / "best.safetensors").unlink()
        return run_task(*arguments)

    def other_disk(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    folder = toy(Toy, "recipe.validation=[3]", "max_length.steps=2", slots=1).run_dir
    lock = lock_folder(folder)
    monkeypatch.setattr(commands, "run_task", remove_and_run)
    if not links:
        monkeypatch.setattr(os, "link", other_disk)
    assert launcher.evaluate(folder / place, weights=weights)["loss"] == -6
    os.close(lock)


@pytest.mark.long
def test_a_run_that_saves_in_every_step_gets_the_score_of_one_of_its_steps(cli):
    job = ("recipe.validation=[1]", "optimizer=sgd", "optimizer.lr=1", "validate.every=1", "checkpoint.keep=1")
    cli.start(target("Toy"), *job, "max_length.steps=1000000", "run_dir=live")
    until(lambda: len(records("live")) > 10)
    for weights in ("best", "last") * 3:
        loss = launcher.evaluate(Path("live"), weights=weights)["loss"]
        assert loss == int(loss) < -3


def test_weights_whose_other_state_is_lost_are_not_scored_without_it(toy):
    class Keeps(Toy):
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, state):
            pass

    folder = toy(Keeps(validation=[3]), "max_length.steps=1", slots=1).run_dir
    (folder / "checkpoints/step-1/state-0.safetensors").write_text("cut")
    with pytest.raises(launcher.Refusal, match="step-1 is damaged"):
        launcher.evaluate(folder, recipe=Keeps(validation=[3]))
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(launcher.Refusal, match="the checkpoint of step 1 is gone"):
        launcher.evaluate(folder, recipe=Keeps(validation=[3]))
