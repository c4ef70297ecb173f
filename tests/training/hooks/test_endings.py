"""What ends a run before its `max_length`: `progress.stop()`, `max_time` and `smoke`."""

import time

import pytest

from launcher import Callback, Refusal
from launcher.config.period import parse_duration
from launcher.testing import load_config
from tests.toys import HUGE, Net, Toy, column, printed, records, target, weight


class Exporting(Toy):
    def export(self, model, folder):
        (folder / "exported").write_text(str(model.w.item()))


class Stop(Callback):
    def __init__(self, hook="after_step", step=2, rank=1):
        self.where = hook, step, rank

    def stop_in(self, hook):
        if (hook, self.progress.step, self.progress.rank) == self.where:
            self.progress.stop()

    def before_step(self, model):
        self.stop_in("before_step")

    def after_step(self, model, result):
        self.stop_in("after_step")

    def after_validation(self, model, metrics):
        self.stop_in("after_validation")


def ending(run):
    return run.summary["ended_by"], run.summary["steps"], run.validation["step"], (run.run_dir / "exported").read_text()


def test_stop_on_one_rank_completes_the_run_and_a_resume_leaves_it_ended(toy):
    recipe, keys = Exporting(validation=[1]), {"global_batch_size": 2, "callbacks": [Stop]}
    first = toy(recipe, **keys)
    assert ending(first) == ("stop", 2, 2, "-2.0")
    again = toy(recipe, resume=first.run_dir, slots=1, **keys)
    assert ending(again) == ("stop", 2, 2, "-2.0") and "another max_length" in printed(again)


@pytest.mark.long
@pytest.mark.parametrize("hook", ["before_step", "after_validation"])
def test_a_stopped_run_trains_on_with_another_length(toy, hook):
    recipe, keys = Exporting(validation=[1]), {"global_batch_size": 2, "callbacks": [Stop(hook)]}
    first = toy(recipe, "validate.every=2", slots=3, **keys)
    assert ending(first) == ("stop", 2, 2, "-2.0")
    assert ending(toy(recipe, "max_length.steps=5", resume=first.run_dir, **keys)) == ("max_length", 5, 5, "-5.0")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2h", 7200), ("90m", 5400), ("1h30m", 5400), ("1.5 days", 129600), ("01:00:30", 3630), ("45s", 45), (0.5, 0.5)],
)
def test_a_duration_has_several_forms(text, seconds):
    assert parse_duration(text) == parse_duration(load_config(f"max_time='{text}'").max_time) == seconds


@pytest.mark.parametrize("text", ["0", "-1", "2epochs", "5ms", "1h30", "h", "inf", "true", "1:30"])
def test_another_max_time_is_refused(text):
    with pytest.raises(Refusal, match="max_time"):
        load_config(f"max_time={text}")


class SlowThirdStep(Exporting):
    """Rank 0 puts its clock forward by an hour in every third step. The other ranks' clocks stay."""

    def before_step(self, model):
        if self.progress.step % 3 == 0 and self.progress.rank == 0:
            clock = time.monotonic
            from launcher.training import loop
            from launcher.training.duties import time_limit

            hours = loop.hours = getattr(loop, "hours", 0) + 1  # of this process, where the recipe's would be saved
            loop.time = time_limit.time = type("Clock", (), {"monotonic": lambda: clock() + 3600 * hours})


def test_max_time_completes_the_run_and_counts_the_time_before_a_resume(toy):
    recipe = SlowThirdStep([1] * 2, [1])
    first = toy(recipe, "max_time=1h", global_batch_size=2)
    assert ending(first) == ("max_time", 3, 3, "-3.0")
    # Two more hours are left, and not three.
    assert ending(toy(recipe, "max_time=3h", resume=first.run_dir, slots=1)) == ("max_time", 9, 9, "-9.0")


@pytest.mark.long
def test_a_run_whose_time_is_used_up_takes_no_step_on_a_resume(toy):
    first = toy(Exporting(validation=[1]), "max_time=0.000001", global_batch_size=2)
    assert ending(first) == ending(toy(Exporting(validation=[1]), resume=first.run_dir)) == ("max_time", 1, 1, "-1.0")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_smoke_run_tries_every_stage_and_makes_room_for_the_real_run(toy, tmp_path):
    recipe, folder = Exporting([HUGE] * 2 + [1] * 14, [1] * 100), tmp_path / "run"
    keys = ("amp=fp16", "amp.init_scale=8", "global_batch_size=2", f"run_dir={folder}", "resume=auto")
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    smoke = toy(recipe, *keys, smoke=True)
    assert ending(smoke) == ("smoke", 5, 5, "-4.0") and column(smoke, "count", "validation") == [4, 4]
    assert [event["step"] for event in records(folder, "events.jsonl") if event["kind"] == "start"] == [0, 3]

    real = toy(recipe, *keys, slots=1)
    assert ending(real) == ("max_length", 8, 8, "-7.0") and column(real, "count", "validation") == [100]
    assert (folder / "notes.txt").exists() and (tmp_path / "run-smoke/exported").read_text() == "-4.0"


@pytest.mark.long
def test_a_smoke_run_leaves_a_real_run_and_its_store_alone(toy, tmp_path):
    real = toy(Exporting(validation=[1]), "max_length.steps=2", global_batch_size=2)
    before, store = files_of(real.run_dir), tmp_path / "store"
    keys = {"smoke": True, "upload_to": f"file://{store}", "max_length": {"steps": 100}, "logger": "tensorboard"}
    resumed = toy(Exporting(validation=[1]), resume=real.run_dir, **keys)
    fresh = toy(Exporting(validation=[1]), run_dir=real.run_dir, **keys)
    assert (weight(resumed), weight(fresh)) == (-6, -4)
    assert [each.run_dir.name for each in (resumed, fresh)] == ["run-1-smoke", "run-1-smoke-2"]
    assert files_of(real.run_dir) == before and not store.exists() and not (fresh.run_dir / "tensorboard").exists()
    with pytest.raises(Refusal, match="resuming with smoke=false"):
        toy(Exporting(validation=[1]), resume=fresh.run_dir, smoke=False)


class ForgetfulToy(Toy):
    def state_dict(self):
        return {"seen": 1}

    def load_state_dict(self, state):
        self.seen = state["sen"]


@pytest.mark.long
def test_a_smoke_run_finds_a_mistake_in_the_resume(run):
    assert "KeyError: 'sen'" in run(ForgetfulToy, smoke=True).error


@pytest.mark.long
def test_a_smoke_run_works_under_torchrun(cli, tmp_path):
    words = ("-m", "launcher", target("Net"), "smoke=true", "global_batch_size=4", "device=cpu", "run_dir=run")
    status, output = cli.finish(cli.torchrun(2, *words))
    assert status == 0 and "Resuming from step 2" in output and "The smoke run passed" in output
    assert len(records(tmp_path / "run")) == 6


@pytest.mark.long
@pytest.mark.gpus(2)
@pytest.mark.parametrize("sharding", ["shard_model", "shard_optimizer"])
def test_a_smoke_run_is_the_start_of_the_real_run(train, sharding):
    keys = ("device=cuda", "amp=bf16", "global_batch_size=4", "aggregation_frequency=2", f"{sharding}=true")
    smoke, real = train(Net(dropout=0.5), *keys, "smoke=true"), train(Net(dropout=0.5), *keys, "max_length.steps=4")
    assert smoke.summary["checksum"] == real.summary["checksum"]


@pytest.mark.long
def test_a_schedule_that_needs_a_length_is_refused_with_max_time_alone(run):
    with pytest.raises(Refusal, match=r"(?s)with max_time alone.*scheduler.total_steps"):
        run(Toy(), "max_time=1h", "scheduler=cosine", slots=1)
