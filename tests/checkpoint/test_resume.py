"""Checkpoints and resuming."""

import collections
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from launcher import Callback, Refusal
from launcher.api.progress import current_run
from launcher.checkpoint.serialization import encode, read_state
from launcher.checkpoint.staging import Staging
from launcher.checkpoint.tensor_file import write_tensors
from tests.data_loading.test_loader import Witness
from tests.toys import Net, Toy, column, distance, same_weights, until, weight

NOISY = ("global_batch_size=12", "amp.level=O1", "amp.init_scale=256", "scheduler=cosine", "scheduler.total_steps=8")


def steps_saved(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("slots", "workers", "exchange"), [(2, 0, "auto"), (2, 2, "auto"), (3, 0, "ddp"), (3, 2, "auto")]
)
def test_a_resumed_run_has_the_unbroken_runs_bits(train, slots, workers, exchange):
    recipe = Net(size=54, width=5000, dropout=0.3, noise=0.1, norm=True)
    job = (*NOISY, f"slots={slots}", f"loader.workers={workers}", f"exchange={exchange}", "bucket_mb=0.05")
    unbroken = train(recipe, *job, "max_length.steps=8")
    first = train(recipe, *job, "max_length.steps=3")
    resumed = train(recipe, "max_length.steps=8", slots=slots, resume=first.run_dir)
    assert same_weights(unbroken, resumed) and resumed.metrics() == unbroken.metrics()
    assert resumed.run_dir == first.run_dir and resumed.summary["checksum"] == unbroken.summary["checksum"]


def test_the_scales_counters_survive(toy):
    first = toy(Toy(), "amp=default", "amp.init_scale=8", "amp.growth_interval=4", "max_length.steps=3")
    assert first.summary["loss_scale"] == 8
    assert toy(Toy(), "max_length.steps=4", resume=first.run_dir).summary["loss_scale"] == 16


def test_master_weights_survive(toy):
    job = (Toy(start=1.0), "amp.level=O2", "amp.dynamic_loss_scaling=false", "amp.init_scale=1", "optimizer.lr=1e-4")
    first = toy(*job, "max_length.steps=2")
    assert weight(toy(*job, "max_length.steps=4", resume=first.run_dir)) == pytest.approx(0.9996, abs=1e-6)


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_another_slot_count_goes_on_with_the_other_examples(train, slots):
    before, after = Witness(list(range(24)), "before"), Witness(list(range(24)), "after")
    first = train(before, "max_length.batches=2", global_batch_size=4)
    train(after, "max_length.epochs=1", slots=slots, resume=first.run_dir)
    assert len(after.seen()) == 16 and sorted(before.seen() + after.seen()) == list(range(24))


def test_resuming_reads_none_of_the_skipped_data(toy):
    class Guarded(list):
        def __getitem__(self, index):
            assert index >= 4 or not os.path.exists("resumed")
            return 1

    first = toy(Toy(Guarded([0] * 8)), "max_length.steps=2", global_batch_size=2)
    Path("resumed").touch()
    assert weight(toy(Toy(Guarded([0] * 8)), "max_length.epochs=1", resume=first.run_dir)) == -4


def test_an_extended_run_keeps_its_first_schedule(toy):
    first = toy(Toy(), "scheduler=linear", "scheduler.min_lr=0.5", "max_length.steps=2")
    assert column(toy(Toy(), "max_length.steps=4", resume=first.run_dir), "lr") == [1, 0.75, 0.5, 0.5]
    assert column(toy(Toy(), f"config={first.run_dir}/config.yaml"), "lr") == [1, 0.75, 0.5, 0.5]


def test_resuming_a_finished_run_changes_nothing(train):
    first = train(Net(), "validate.every=1")
    before = (first.run_dir / "metrics.jsonl").read_text(), first.summary["checksum"], first.objective
    again = train(Net(), resume=first.run_dir)
    assert ((again.run_dir / "metrics.jsonl").read_text(), again.summary["checksum"], again.objective) == before


def test_the_recipes_own_state_survives(toy):
    class Counting(Toy):
        calls = 0

        def loss(self, model, batch):
            self.calls += 1
            return model(batch).mean() * self.calls

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    first = toy(Counting(), "max_length.steps=2", global_batch_size=2)
    assert weight(toy(Counting(), "max_length.steps=3", resume=first.run_dir)) == -(1 + 2 + 3)


def test_state_comes_back_with_its_types(tmp_path):
    state = {
        1: (1, [2.5, None], {0.5, 3}, b"\0x", Path("a/b"), torch.bfloat16, float("inf")),
        "counter": collections.Counter({3: 2}),
        "deque": collections.deque([1], maxlen=4),
        "numpy": np.random.RandomState(0).get_state()[2:],
        "scalar": np.float32(0.5),
    }
    tensors = {
        "complex": torch.randn(2, dtype=torch.cdouble),
        "t": torch.arange(6).view(2, 3).T,
        "none": torch.zeros(0, 2),
    }
    raw, metadata = encode([state, tensors, np.arange(4, dtype=">u2").reshape(2, 2)])
    write_tensors(tmp_path / "state", Staging().copy(raw), metadata)
    back = read_state(tmp_path / "state")
    assert repr(back[0]) == repr(state) and back[2].tolist() == [[0, 1], [2, 3]]
    assert all(torch.equal(back[1][name], tensors[name]) for name in tensors)


def test_state_that_would_need_pickle_is_named_and_the_weights_are_kept(run):
    class Pickly(Toy):
        def state_dict(self):
            return {"tools": [object()]}

    result = run(Pickly())
    assert "recipe.tools[0]" in result.error and (result.run_dir / "model.safetensors").exists()


def test_the_latest_and_the_best_are_kept(toy):
    run = toy(Toy([1, 1, -1, -1, -1], [1]), "validate.every=1", "checkpoint.every=1", slots=1, global_batch_size=1)
    assert steps_saved(run.run_dir) == ["step-2", "step-4", "step-5"] and run.objective == -2
    assert load_file(run.run_dir / "checkpoints/step-2/model.safetensors")["w"] == -2


class SecondSave(Net):
    """Calls `sabotage` as its second checkpoint is being made, in the first launch only."""

    saves = 0

    def state_dict(self):
        self.saves += 1
        if self.saves == 2 and not os.path.exists("sabotaged"):
            self.sabotage()
        return {}


def test_a_kill_in_the_middle_of_a_save_leaves_the_one_before(run, train):
    class Killed(SecondSave):
        def sabotage(self):
            until(Path("run-1/checkpoints/step-2").exists)
            os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)

    job = ("checkpoint.every=2", "max_length.steps=6", "global_batch_size=8")
    broken = run(Killed(width=5000), *job)
    assert "SIGKILL" in broken.error and steps_saved(broken.run_dir) == ["step-2"]
    Path("sabotaged").touch()
    resumed, unbroken = train(Killed(width=5000), resume=broken.run_dir), train(Net(width=5000), *job)
    assert same_weights(resumed, unbroken) and resumed.metrics() == unbroken.metrics()


def test_a_full_disk_is_an_error_with_the_path_and_leaves_no_litter(run, train):
    class Full(SecondSave):
        def sabotage(self):
            until(Path("run-1/checkpoints/step-2").exists)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    broken = run(Full(width=5000), "checkpoint.every=2", "checkpoint.keep=1", "max_length.steps=6", global_batch_size=8)
    assert f"Cannot write {broken.run_dir}/checkpoints/step-4" in broken.error and "Traceback" not in broken.error
    assert steps_saved(broken.run_dir) == ["step-2"]
    Path("sabotaged").touch()
    assert train(Full(width=5000), resume=broken.run_dir).summary["steps"] == 6


@pytest.mark.parametrize("source", ["", "checkpoints/step-2"])
def test_resuming_into_another_folder_leaves_the_first_alone(toy, source):
    a = toy(Toy(), "max_length.steps=2", "checkpoint.every=1", "checkpoint.keep=1", run_dir="a")
    before = contents("a")
    b = toy(Toy(), "max_length.steps=5", resume=a.run_dir / source, run_dir="b")
    assert contents("a") == before and steps_saved("b") == ["step-5"] and column(b, "step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:-1] + b"\x55"),
        lambda path: (path / "state-1.safetensors").unlink(),
        lambda path: (path / "manifest.json").write_text('{"form'),
    ],
    ids=["flipped", "missing", "manifest"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(toy, capsys, damage):
    first = toy(Toy(), "max_length.steps=4", "checkpoint.every=2")
    damage(first.run_dir / "checkpoints/step-4")
    resumed = toy(Toy(), "max_length.steps=5", resume=first.run_dir)
    output = capsys.readouterr().out
    assert "step-4 is damaged" in output and "Using step-2" in output
    assert weight(resumed) == -5 and column(resumed, "step") == [1, 2, 3, 4, 5]


def test_with_no_sound_checkpoint_nothing_is_overwritten(toy):
    first = toy(Toy())
    (first.run_dir / "checkpoints/step-1/model.safetensors").write_bytes(b"")
    before = {name: (first.run_dir / name).read_bytes() for name in ("metrics.jsonl", "summary.json", "config.yaml")}
    with pytest.raises(Refusal, match="step-1 is damaged"):
        toy(Toy(), resume=first.run_dir)
    assert before == {name: (first.run_dir / name).read_bytes() for name in before}


def test_a_complete_run_without_its_checkpoints_is_not_started_over(toy):
    shutil.rmtree(toy(Toy(), run_dir="run").run_dir / "checkpoints")
    with pytest.raises(Refusal, match="init_from="):
        toy(Toy(), resume="run")


def test_a_resume_that_fails_to_start_keeps_the_runs_standing(toy, run):
    class Fragile(Toy):
        def load_state_dict(self, state):
            raise KeyError("planted")

        def state_dict(self):
            return {"any": 1}

    failed = run(Fragile(), resume=toy(Fragile(), "max_length.steps=3").run_dir)
    assert (failed.status, failed.summary["steps"]) == ("failed", 3)


@pytest.mark.parametrize(("file", "newer"), [("summary.json", 2), ("checkpoints/step-1/manifest.json", 3)])
def test_a_newer_format_is_refused(toy, file, newer):
    path = toy(Toy(), run_dir="run").run_dir / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": newer}))
    with pytest.raises(Refusal, match=rf"format {newer}(.|\n)*Upgrade"):
        toy(Toy(), resume="run")


def test_changed_settings_are_reported_by_name(toy, capsys):
    toy(Toy(), run_dir="run")
    with pytest.raises(Refusal) as refused:
        toy(Toy(), "optimizer.lr=2", "seed=1", "max_restarts=3", resume="run")
    assert [problem.what for problem in refused.value.problems] == [
        "resuming with seed=1",
    ]
    toy(Toy(), micro_batch_size=2, resume="run")
    assert "micro_batch_size was 32 and is now 2" in capsys.readouterr().err
    with pytest.raises(Refusal, match="It had 8 training examples, and now there are 3"):
        toy(Toy([1, 2, 3]), resume="run")


def test_a_folder_that_holds_another_run_is_refused(toy):
    toy(Toy(), run_dir="run")
    with pytest.raises(Refusal, match="resume=auto"):
        toy(Toy(), run_dir="run")


def test_replicas_that_differ_fail_the_run(run):
    error = run(Net(fault="drift"), "checkpoint.every=4", "max_length.steps=9", global_batch_size=8).error
    assert "replicas differ at step 4: rank 1" in error and "0.bias" in error


class WithoutWarmUp(Callback):
    """Gives a new run the EMA with which the stored runs began."""

    def on_start(self, model):
        for phase in current_run().engine().phases.values():
            phase.optimizer._ema_updates = None  # noqa: SLF001


def test_a_version_1_run_folder_resumes(train):
    """The folder must never be made again: it stands for the runs that users have."""
    shutil.copytree(Path(__file__).parents[1] / "data/run-v1", "old")
    before = [json.loads(line) for line in Path("old/metrics.jsonl").read_text().splitlines()]
    unbroken = train(
        "config=old/config.yaml",
        "max_length.steps=6",
        "scheduler.total_steps=3",
        callbacks={"as_stored": WithoutWarmUp()},
    )
    resumed = train("max_length.steps=6", slots=3, resume="old")
    assert resumed.metrics()[:3] == before[:3] and column(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert column(resumed, "loss_scale") == column(unbroken, "loss_scale") and column(resumed, "lr") == column(
        unbroken, "lr"
    )
    # Its first steps ran on another machine, so they are equal only up to fp16's rounding.
    start = load_file(Path(__file__).parents[1] / "data/run-v1/model.safetensors")
    assert distance(resumed.state_dict(), unbroken.state_dict()) < 0.02 * distance(start, unbroken.state_dict())


def test_a_version_1_run_with_a_logger_shards_an_ema_and_two_optimizers_resumes(train):
    """Like `run-v1`, this folder must never be made again."""
    stored = Path(__file__).parents[1] / "data/run-v1-sharded"
    shutil.copytree(stored, "old")
    unbroken = train("config=old/config.yaml", "max_length.steps=6", callbacks={"as_stored": WithoutWarmUp()})
    resumed = train("max_length.steps=6", slots=2, resume="old")
    assert column(resumed, "step") == [1, 2, 3, 4, 5, 6] and column(resumed, "lr") == column(unbroken, "lr")
    assert column(resumed, "step", "validation") == [3, 6] and len(list(Path("old/tensorboard").iterdir())) == 2
    start = load_file(stored / "model.safetensors")
    assert distance(resumed.state_dict(), unbroken.state_dict()) < 0.02 * distance(start, unbroken.state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def test_a_version_1_run_with_forward_state_a_stream_and_gpu_tensors_resumes(train, device, capsys):
    """It has the optional parts of format 1, and was made on simulated GPUs. It must never be made again."""
    shutil.copytree(Path(__file__).parents[1] / "data/run-v1-state", "old")
    run = train("recipe=old/stored_recipe.py:Stored", "max_length.steps=6", resume="old", device=device)
    assert column(run, "calls") == [1, 2, 3, 4, 5, 6] and column(run, "moved") == [0, 2, 2, 2, 2, 2]
    assert column(run, "total") == [1.5, 4.5, 9.5, 16.5, 25.5, 36.5]
    assert column(run, "loss_scale") == [64, 64, 128, 128, 256, 256] and run.state_dict()["w"] == -39
    assert "order" not in capsys.readouterr().out
