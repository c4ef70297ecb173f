"""What training changes is state, without a `state_dict`. On real workers."""

import copy
import itertools
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import launcher
from launcher import Callback
from tests.toys import INF, Net, Toy, column, printed, records, same_weights, weight

STORED = Path(__file__).parents[2] / "data"
GLOBAL = np.random.RandomState(0)


class Changing(Net):
    """Its hooks unfreeze a layer, change a mode and a rate of dropout, and anneal a weight of the loss."""

    def __init__(self):
        super().__init__(size=64, dropout=0.2)
        self.weights = {"decay": [0.0]}

    def build_model(self):
        model = nn.Sequential(super().build_model(), nn.Dropout(0.5), nn.Linear(1, 1))
        model[0][0].requires_grad_(False)
        return model

    def param_groups(self, model):
        return [{"params": list(model.parameters())}]

    def loss(self, model, batch):
        return super().loss(model, batch) + self.weights["decay"][0] * model(batch[0]).square().mean()

    def before_step(self, model):
        if self.progress.step == 2:
            model[0][0].requires_grad_(True)
            model[0][2].p = 0.5
            model[1].eval()

    def after_step(self, model, result):
        self.weights["decay"][0] += 1 / 8

    def after_validation(self, model, metrics):
        model.eval()


class Average(Callback):
    """Pulls the weights towards their running mean, by a random share."""

    def __init__(self):
        self.draws = random.Random(0)

    def on_start(self, model):
        self.means = [torch.zeros_like(each) for each in model.parameters()]

    @torch.no_grad()
    def after_step(self, model, result):
        for mean, each in zip(self.means, model.parameters(), strict=True):
            mean.data.lerp_(each, 0.5)
            each.lerp_(mean, self.draws.random() / 10)


@pytest.mark.parametrize(
    ("more", "slots"),
    [
        ("reproducible=true", (2, 1, 1)),
        pytest.param("reproducible=true", (1, 3, 2), marks=pytest.mark.long),
        pytest.param("amp.level=O2 amp.dtype=bf16 shard_optimizer=true", (2, 2, 2), marks=pytest.mark.long),
        pytest.param("shard_model=true activation_checkpointing=true", (2, 2, 2), marks=pytest.mark.long),
        pytest.param(
            "device=cuda amp.level=O1 cuda_graphs=true", (1, 1, 1), marks=[pytest.mark.long, pytest.mark.gpus(1)]
        ),
    ],
)
def test_a_run_that_is_resumed_twice_has_the_unbroken_runs_bits(train, more, slots):
    keys = ("global_batch_size=4", "micro_batch_size=2", "validate.every=3", "optimizer=adam", *more.split())
    whole = train(Changing, *keys, "max_length.steps=9", callbacks=[Average], slots=slots[0])
    run = train(Changing, *keys, "max_length.steps=3", callbacks=[Average], slots=slots[0])
    for steps, count in zip((6, 9), slots[1:], strict=True):
        run = train(Changing, *keys, f"max_length.steps={steps}", callbacks=[Average], resume=run.run_dir, slots=count)
    assert same_weights(run, whole) and column(run, "loss") == column(whole, "loss")
    assert "heckpoints lack" not in printed(run) and "no place" not in printed(run)


@pytest.mark.long
def test_tensors_that_are_sharded_like_the_weights_load_on_other_slots(train):
    keys = ("global_batch_size=4", "micro_batch_size=2", "optimizer=sgd", "optimizer.lr=0.1")
    whole = train(Net, *keys, "max_length.steps=6", callbacks=[Average], slots=1)
    run = train(Net, *keys, "max_length.steps=2", callbacks=[Average], slots=1)
    for more in ("max_length.steps=4 slots=2 shard_model=true", "max_length.steps=6 slots=1 shard_model=false"):
        run = train(Net, *keys, *more.split(), callbacks=[Average], resume=run.run_dir)
    torch.testing.assert_close(run.state_dict(), whole.state_dict())


class WithLateTeacher(Net):
    teacher = None

    def blocks(self, model):
        return [model[0]]

    def after_step(self, model, result):
        if self.progress.step == 1:
            self.teacher = copy.deepcopy(model).eval().requires_grad_(False)

    def loss(self, model, batch):
        return super().loss(model, (batch[0], batch[1] + (self.teacher(batch[0]) if self.teacher else 0)))


@pytest.mark.long
@pytest.mark.parametrize("more", ["amp.level=O1 activation_checkpointing=true", "amp.level=O2"])
def test_a_later_copy_of_the_model_is_saved_with_its_casts(train, more):
    keys = ("global_batch_size=8", "amp.dtype=bf16", *more.split())
    whole, part = (train(WithLateTeacher(norm=True), *keys, f"max_length.steps={steps}") for steps in (4, 2))
    run = train(WithLateTeacher(norm=True), "max_length.steps=4", resume=part.run_dir)
    assert same_weights(run, whole) and "heckpoints lack" not in printed(run)
    in_fp32 = launcher.evaluate(run, "amp.level=O0", recipe=WithLateTeacher(norm=True), weights="last", slots=1)
    assert in_fp32["loss"] == pytest.approx(run.validation["loss"], rel=0.02)


class Starting(Toy):
    def on_start(self, model):
        model.w.data += 16
        self.progress.optimizers["main"].param_groups[0]["lr"] /= 2


class OnlyOnResume(Callback):
    def on_start(self, model):
        model.w.data += 32 * bool(self.progress.step)


@pytest.mark.parametrize(
    "more",
    [
        "slots=1",
        pytest.param("slots=2 amp.level=O2 amp.dtype=bf16", marks=pytest.mark.long),
        pytest.param("slots=2 shard_model=true", marks=pytest.mark.long),
    ],
)
def test_what_on_start_did_when_the_run_began_is_not_done_twice(toy, more):
    run = toy(Starting, "max_length.steps=2", "global_batch_size=2", *more.split(), callbacks=[OnlyOnResume])
    for steps in (3, 4):
        keys = (f"max_length.steps={steps}", *more.split())
        run = toy(Starting, *keys, callbacks=[OnlyOnResume], resume=run.run_dir)
    assert weight(run) == 16 + 2 * 32 - 4 / 2


class LoggingIn(Toy):
    def __init__(self, api_key):
        super().__init__()
        self.credentials = [api_key]

    def after_step(self, model, result):
        self.header, self.text = f"Bearer {self.credentials[0]}", "no secret here"


@pytest.mark.long
def test_a_secret_of_the_config_does_not_reach_a_checkpoint(toy):
    run = toy(LoggingIn, "recipe.api_key=open-sesame", slots=1)
    (state,) = run.run_dir.glob("checkpoints/*/state-0.safetensors")
    assert b"no secret here" in state.read_bytes() and b"open-sesame" not in state.read_bytes()
    assert "recipe.header, which has changed, because it may hold a secret" in printed(run)


class Sampling(Toy):
    def build_model(self):
        model = super().build_model()
        model.fixed = nn.Dropout().eval()
        model.fixed.requires_grad_(False)
        return model

    def loss(self, model, batch):
        return model(batch).mean(), {"modes": 10 * model.training + model.fixed.training}

    def on_start(self, model):
        model.eval()

    def after_step(self, model, result):
        model.eval()

    after_validation = after_step


def test_training_goes_on_in_train_mode_after_a_hook_has_called_eval(toy):
    assert column(toy(Sampling(validation=[1]), "validate.every=2", global_batch_size=2, slots=1), "modes") == [10] * 4


class Noisy(Toy):
    def __init__(self):
        super().__init__()
        self.draws = [np.random.default_rng(0), np.random.default_rng(0), torch.Generator()]

    def loss(self, model, batch):
        first, second, third = self.draws
        noise = {"a": first.random(), "b": second.random(), "c": torch.rand((), generator=third), "d": GLOBAL.rand()}
        return model(batch).mean(), noise

    def after_step(self, model, result):
        self.progress.log("in hook", self.draws[0].random())


def test_a_generator_is_seeded_from_the_position_in_the_loss_and_goes_on_in_hooks(toy):
    keys = {"global_batch_size": 2, "micro_batch_size": 1}
    whole = toy(Noisy, slots=1, **keys)
    run = toy(Noisy, "max_length.steps=4", resume=toy(Noisy, "max_length.steps=2", **keys).run_dir)
    draws = [column(whole, name) for name in "abcd"]
    assert len(set(itertools.chain(*draws))) == 16
    assert np.allclose([column(run, name) for name in "abcd"], draws, rtol=1e-6)
    logged = [each["numbers"]["in hook"] for each in records(run.run_dir, "logged.jsonl")]
    assert logged == np.random.default_rng(0).random(4).tolist()


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, draws):
        self.draws = draws

    def __iter__(self):
        return (self.draws.random() for _ in range(4))


class WithStream(Toy):
    def dataset(self, split):
        self.draws = random.Random(0)
        return Shuffled(self.draws) if split == "train" else None


@pytest.mark.long
def test_a_streams_generator_is_left_alone(toy):
    draws = random.Random(0)
    run = toy(WithStream, slots=1, global_batch_size=1)
    assert column(run, "x") == pytest.approx([draws.random() for _ in range(4)])


class Summing(Toy):
    """Each rank adds up its own examples, also those of a skipped step."""

    def __init__(self):
        super().__init__([1, 2, INF, 4, 5, 6], validation=[0])
        self.seen = {"sum": torch.zeros(()), "calls": [0]}

    def loss(self, model, batch):
        if model.training:
            self.seen["sum"] += batch.nan_to_num(posinf=3).sum()
            self.seen["calls"][0] += 1
        return model(batch).mean(), {"sum": self.seen["sum"].clone(), "calls": self.seen["calls"][0]}

    def on_end(self, model):
        print("SUM", self.seen["sum"].item(), self.seen["calls"])


@pytest.mark.long
def test_what_the_loss_changes_stays_per_rank_through_a_diagnosis_and_evaluate_has_it(toy):
    part = toy(Summing, "max_length.steps=2", global_batch_size=2)
    assert "Step 2 was skipped" in printed(part)
    run = toy(Summing, "max_length.steps=3", resume=part.run_dir)
    assert "SUM 9.0 [3]" in printed(run) and "SUM 12.0 [3]" in printed(run)
    assert launcher.evaluate(run.run_dir, weights="last", recipe=Summing, slots=1)["sum"] == 9


class OwnState(Toy):
    kept = lost = 0

    def loss(self, model, batch):
        return model(batch).mean(), {"kept": self.kept, "lost": self.lost}

    def after_step(self, model, result):
        self.kept, self.lost = self.kept + 1, self.lost + 1
        model.function = lambda: None

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


@pytest.mark.long
def test_an_own_state_dict_decides_and_what_cannot_be_saved_is_named(toy):
    part = toy(OwnState, "max_length.steps=2", "checkpoint.every=1", global_batch_size=2, slots=1)
    assert printed(part).count("Checkpoints lack model.function, which has changed, because it has a function") == 1
    run = toy(OwnState, "max_length.steps=3", resume=part.run_dir, slots=1)
    assert (column(run, "kept"), column(run, "lost")) == ([0, 1, 2], [0, 1, 0])
    assert "The checkpoint could not hold model.function" in printed(run)


class Anchored(Toy):
    """Its loss pulls the weight back to where it began."""

    def on_start(self, model):
        self.reference = copy.deepcopy(model).requires_grad_(False)

    def loss(self, model, batch):
        self.draws = getattr(self, "draws", None) or [random.Random()]
        return model(batch).mean() + (model.w - self.reference.w).square() / 4


@pytest.mark.long
def test_a_copy_of_the_weights_from_on_start_stays_that_of_the_first_start(toy):
    part = toy(Anchored(start=5.0), "max_length.steps=1", global_batch_size=2, slots=1)
    assert weight(toy(Anchored(start=5.0), "max_length.steps=2", resume=part.run_dir, slots=1)) == 5 - 1 - 0.5
    assert "The generator in recipe.draws was made after on_start" in printed(part)


def test_a_stored_run_with_changed_values_resumes(train):
    """The run must never be made again. Its two slots took two steps."""
    shutil.copytree(STORED / "run-v2-values", "old")
    run = train("recipe=old/stored_recipe.py:Stored", "max_length.steps=4", resume="old", slots=1)
    assert column(run, "loss") == [0, -1, -3, -5] and weight(run) == -4
    texts = [each["texts"]["state"] for each in records(run.run_dir, "logged.jsonl")]
    draws = random.Random(0)
    last = [draws.randrange(100) for _ in range(4)][-1]
    assert texts[-1] == f"[1, 2, 3, 4] {{'a': 1, 'b': 1}} [4.0, 4.0] Note(step=1) False True {last}"


@pytest.mark.long
def test_a_run_from_before_generators_were_seeded_goes_on_without_that(train):
    shutil.copytree(STORED / "run-v1-state", "old")
    with open("old/stored_recipe.py", "a") as file:
        file.write("import random\nStored.draws = random.Random(0)\n")
        file.write("Stored.loss = lambda self, model, x: (model(x).mean(), {'drawn': self.draws.random()})\n")
    for steps in (4, 5):
        run = train("recipe=old/stored_recipe.py:Stored", f"max_length.steps={steps}", resume="old")
    draws = random.Random(0)
    assert [each["drawn"] for each in run.metrics("train")[3:]] == pytest.approx([draws.random(), draws.random()])


class Slow(Toy):
    def loss(self, model, batch):
        time.sleep(0 if model.training else 0.5)
        return super().loss(model, batch)


@pytest.mark.long
def test_a_long_validation_shows_its_progress(toy):
    run = toy(Slow([1], [1] * 8), "timeout=3", global_batch_size=1, slots=1)
    assert 'examples of dataset("validation") in' in printed(run) and "set validate.batches" in printed(run)
