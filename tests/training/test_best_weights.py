"""`best.safetensors`. In a `Toy` run, `w` is minus the number of steps, so each best step is known by hand."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from launcher.runs.weights import step_of_best
from tests.toys import HUGE, Toy, rank, until, weight

STORED = Path(__file__).parents[1] / "data"
JOB = ("global_batch_size=3", "micro_batch_size=1", "validate.every=1")


class Valley(Toy):
    """The validation loss is the distance of `w` from `lowest`. It is NaN where `w` is `nan_at`."""

    def __init__(self, lowest=-3.0, nan_at=None, train=(1.0,) * 48):
        super().__init__(train, validation=[1.0] * 4)
        self.lowest, self.nan_at = lowest, nan_at

    def loss(self, model, batch):
        if model.training:
            return model(batch).mean()
        w = model(batch).mean().float()
        return w * math.nan if w == self.nan_at else (w - self.lowest).abs(), {"w": w}


def best(run):
    return run.best_step, load_file(run.run_dir / "best.safetensors")["w"].item()


def test_the_best_weights_follow_the_objective_through_resumes(toy, train):
    first = toy(Valley(nan_at=-1.0), *JOB, "max_length.steps=5", "checkpoint.every=1", "checkpoint.keep=4", report=True)
    assert (
        best(first) == (3, -3.0)
        and weight(first) == -5.0
        and "best step" in (first.run_dir / "report.html").read_text()
    )

    # The other folder's best weights come from a step that this one never reaches.
    earlier = train(Valley(), resume=first.run_dir / "checkpoints/step-2", run_dir="other", max_length={"steps": 2})
    assert best(earlier) == (2, -2.0)

    other_objective = train(Valley(), "objective.mode=max", resume=first.run_dir, slots=1)
    assert best(other_objective) == (5, -5.0)
    back = train(Valley(), "objective.mode=min", resume=first.run_dir, slots=1)
    assert best(back) == (3, -3.0) and weight(back) == -5.0


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(3))])
def test_the_best_weights_are_the_ema_that_was_scored(toy, device):
    # Step 2 is skipped. The EMA is then -0.9, -0.9, -1.89, -2.889 and -3.8889.
    recipe = Valley(-2.8, train=[1.0] * 6 + [HUGE] * 6 + [1.0] * 18)
    amp = ("amp.level=O2", "amp.init_scale=8", "aggregation_frequency=2", "ema.decay=0.1")
    run = toy(recipe, *JOB, *amp, slots=3, device=device)
    assert run.summary["skipped"] == 1 and weight(run) == pytest.approx(-3.8889, abs=0.01)
    assert best(run) == (4, pytest.approx(-2.889, abs=0.01))


class KilledAtItsBest(Valley):
    """Is killed once the best weights of step 4 are written, and before that step's checkpoint is."""

    def state_dict(self):
        if self.w == -4 and not os.path.exists("killed") and rank() == 0:
            until(lambda: step_of_best(Path(os.environ["LAUNCHER_RUN_DIR"])) == 4)
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    def loss(self, model, batch):
        self.w = model.w.item()
        return super().loss(model, batch)


@pytest.mark.long
def test_best_weights_from_a_lost_step_are_replaced(run, train):
    job = ("optimizer=sgd", "optimizer.lr=1", *JOB, "validate.every=2", "checkpoint.every=1", "max_length.steps=6")
    killed = run(KilledAtItsBest(-3.75), *job)
    assert killed.status == "failed" and best(killed) == (4, -4.0)
    # It goes on from step 3, and never again validates a weight as good as that of step 2.
    resumed = train(KilledAtItsBest(-3.75), "validate.every=6", resume=killed.run_dir)
    assert best(resumed) == (2, -2.0) and weight(resumed) == -6.0

    os.remove("killed")
    restarted = train(KilledAtItsBest(-3.75), *job, max_restarts=1)
    assert restarted.summary["restarts"] == 1 and best(restarted) == (4, -4.0)


@pytest.mark.long
def test_a_run_that_only_scores_nan_has_no_best_weights(toy):
    run = toy(Valley(nan_at=-1.0), *JOB, "max_length.steps=1")
    assert run.best_step is None and not (run.run_dir / "best.safetensors").exists()


@pytest.mark.long
def test_a_resume_gives_a_stored_run_its_best_weights(train):
    shutil.copytree(STORED / "run-v1", "stored")
    run = train(None, resume="stored")
    ours, final = load_file("stored/best.safetensors"), load_file(STORED / "run-v1/model.safetensors")
    assert run.best_step == 3 and ours.keys() == final.keys() and all(torch.equal(ours[k], final[k]) for k in final)


def test_a_file_that_is_cut_short_has_no_step(tmp_path):
    whole = save({"w": torch.zeros(4)}, {"step": "7"})
    for content, step in ((whole, 7), (whole[:-1], None), (whole[:20], None), (b"", None), (b"\xff" * 64, None)):
        (tmp_path / "best.safetensors").write_bytes(content)
        assert step_of_best(tmp_path) == step
