"""Trained state reaches the disk before what can fail, and nothing is deleted before its replacement is safe."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher import Loader, Refusal, Trainer
from launcher.checkpoint.weights import read_weights
from launcher.runs import checkpoints
from tests.checkpoint.test_resume import steps_saved
from tests.toys import Net, Toy, Weight, column, rank, until, weight

PLAIN = ("optimizer=sgd", "optimizer.lr=1", "shuffle=false", "global_batch_size=1", "slots=1")


def saved_weight(path):
    return load_file(Path(path, "model.safetensors"))["w"].item()


class Fails(Toy):
    """Fails in `place` if its weight is `at`, until the file `mended` exists."""

    def __init__(self, place, at):
        super().__init__(validation=[1])
        self.place, self.at = place, at

    def fail(self, place, model):
        if self.place.startswith(place) and model.w == self.at and not os.path.exists("mended"):
            if self.place.endswith("is killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("planted")

    def loss(self, model, batch):
        self.fail("training" if model.training else "validation", model)
        return super().loss(model, batch)

    def export(self, model, folder):
        self.fail("export", model)


@pytest.mark.parametrize(("place", "every"), [("validation", "null"), ("validation is killed", 2), ("export", "null")])
def test_the_trained_state_is_on_disk_before_the_last_validation_and_the_export(run, train, place, every):
    job = (*PLAIN, "slots=2", "global_batch_size=2", "max_length.steps=4", f"validate.every={every}")
    failed = run(Fails(place, -4), *job)
    assert failed.status == "failed"
    assert saved_weight(failed.run_dir) == saved_weight(failed.run_dir / "checkpoints/step-4") == -4
    Path("mended").touch()
    resumed = train(Fails(place, -4), resume=failed.run_dir)
    assert resumed.objective == -4 and column(resumed, "step") == [1, 2, 3, 4]
    assert column(resumed, "step", "validation") == ([2, 4] if every == 2 else [4])


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_in_the_last_save_leaves_a_run_that_completes_or_its_weights(run, train, fault):
    class InLastSave(Toy):
        def state_dict(self):
            if not os.path.exists("mended"):
                assert fault == "kill", "planted"
                os.kill(os.getpid(), signal.SIGKILL)
            return {}

    job = (InLastSave(validation=[1]), *PLAIN, "max_length.steps=3", "resume=auto", "run_dir=run")
    assert run(*job).status == "failed"
    Path("mended").touch()
    if fault == "kill":
        assert train(*job).objective == -3
    assert saved_weight("run") == -3 and not list(Path("run").glob("*.partial"))


def test_a_first_validation_that_raises_costs_no_training(run):
    failed = run(Fails("validation", -3), *PLAIN, "validate.every=3")
    assert "planted" in failed.error and steps_saved(failed.run_dir) == ["step-3"]


def test_a_save_that_is_being_written_survives_an_error_in_the_next_step(run):
    class SlowDisk(Net):
        def state_dict(self):
            if rank() == 0:
                os.fsync = lambda fd: (until(Path("once").exists), time.sleep(0.1))
            return {}

    failed = run(SlowDisk(width=5000, fault="raise", once="once"), "checkpoint.every=2", global_batch_size=8)
    assert "planted" in failed.error and steps_saved(failed.run_dir) == ["step-2"]


# The weight, and so the validation loss, is -1, -2, -1, 0, 1, 2, 3 and 4 after each step.
VALLEY = Toy([1, 1, -1, -1, -1, -1, -1, -1], [1])
EVERY_STEP = (*PLAIN, "validate.every=1", "checkpoint.every=1", "checkpoint.keep=1")


def test_a_typo_in_the_objective_deletes_nothing_and_can_be_taken_back(run, train, capsys):
    folder = train(VALLEY, *EVERY_STEP, "max_length.steps=4").run_dir
    failed = run(VALLEY, "objective.metric=los", "max_length.steps=6", slots=1, resume=folder)
    assert "Resume with objective.metric=loss" in failed.error and "Did you mean loss?" in capsys.readouterr().out
    assert steps_saved(folder) == ["step-2", "step-5"]
    assert train(VALLEY, "objective.metric=loss", slots=1, resume=folder).objective == -2
    assert steps_saved(folder) == ["step-2", "step-6"]


def test_the_best_checkpoint_of_an_earlier_objective_stays_also_in_a_copy(train):
    folder = train(VALLEY, *EVERY_STEP, "max_length.steps=4").run_dir
    assert train(VALLEY, "objective.mode=max", "max_length.steps=6", slots=1, resume=folder).objective == 2
    assert steps_saved(folder) == ["step-2", "step-6"]
    train(VALLEY, "max_length.steps=7", slots=1, resume=folder, run_dir="copy")
    assert steps_saved("copy") == ["step-2", "step-7"] and saved_weight("copy/checkpoints/step-2") == -2


def test_a_streams_last_step_stays_the_best_when_the_run_is_extended(train):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1, 1])

    class Worse(Toy):
        def loss(self, model, batch):
            return model(batch).mean() if model.training else (model.w + 2).abs()

    recipe = Worse(Stream(), [1])
    folder = train(recipe, *PLAIN, "checkpoint.every=1", "checkpoint.keep=1", "max_length.epochs=1").run_dir
    assert train(recipe, "max_length.epochs=2", slots=1, resume=folder).objective == 0
    assert steps_saved(folder) == ["step-2", "step-4"]


def test_a_finished_run_that_is_extended_and_stopped_gives_its_newest_weights(run, train, capsys):
    class Stopped(Toy):
        def loss(self, model, batch):
            if model.w == -4:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().loss(model, batch)

    folder = train(Stopped(), *PLAIN, "max_length.steps=2").run_dir
    stopped = run(Stopped(), "max_length.steps=8", slots=1, resume=folder)
    assert stopped.status == "stopped" and weight(stopped) == -5 and saved_weight(folder) == -2
    capsys.readouterr()
    assert weight(train(Toy(), *PLAIN, "max_length.steps=1", init_from=folder)) == -6
    assert "its latest checkpoint, step-5" in capsys.readouterr().out
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(Refusal, match="would overwrite its results"):
        run(Stopped(), resume=folder)
    assert saved_weight(folder) == -2


def test_a_resume_that_fails_in_its_first_step_keeps_the_config_and_the_final_ema(run, train):
    recipe = Fails("training", -2)
    folder = train(recipe, *PLAIN, "max_length.steps=2", "ema.decay=0.5").run_dir
    config, average = (folder / "config.yaml").read_text(), saved_weight(folder)
    assert run(recipe, "max_length.steps=3", slots=1, resume=folder).status == "failed"
    assert (folder / "config.yaml").read_text() == config and read_weights(folder)["w"] == average != -2


def test_records_that_end_before_the_checkpoint_get_a_note(train, capsys):
    folder = train(Toy(), *PLAIN, "max_length.steps=4").run_dir
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text(lines[0] + lines[1][:20])
    assert column(train(Toy(), "max_length.steps=5", slots=1, resume=folder), "step") == [1, 5]
    output = capsys.readouterr().out
    assert output.count("has no records") == 1 and "metrics.jsonl has no records of steps 2 to 4" in output


def test_a_second_save_at_one_step_of_the_loader_is_the_one_that_is_loaded():
    with launcher.join("cpu") as team:
        model, loader = Weight(), Loader(torch.ones(1), team, global_batch_size=1)
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=1.0), team)
        for step in loader:
            for name in ("first", "second"):
                trainer.step(step, lambda model, batch: model(batch).mean())
                trainer.save("checkpoints", loader, extra=name, keep=1)
        model.w.data.zero_()
        assert trainer.load("checkpoints", loader) == "second" and model.w == -2 and steps_saved(".") == ["step-1"]
        trainer.close()


@pytest.mark.parametrize(("renames", "found"), [(0, "first"), (1, "first"), (2, "second")])
def test_a_kill_while_a_step_is_saved_again_leaves_one_of_the_two(tmp_path, monkeypatch, renames, found):
    def save(name):
        (tmp_path / f".partial-{name}").mkdir()
        checkpoints.complete(tmp_path / f".partial-{name}", 3, {}, {"name": name})

    def rename(source, target, left=iter(range(renames)), rename=Path.rename):  # noqa: B008
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(source, target)

    def latest():
        return json.loads((checkpoints.list_checkpoints(tmp_path)[3] / "manifest.json").read_text())["name"]

    save("first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        save("second")
    assert latest() == found
    checkpoints.clean_up(tmp_path)
    assert latest() == found and os.listdir(tmp_path) == ["step-3"]
