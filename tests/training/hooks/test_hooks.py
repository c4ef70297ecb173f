"""Callbacks and `Progress` on real workers."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from launcher import Callback, Phase, Recipe, Refusal
from tests.toys import HUGE, Net, Points, Toy, Weight, column, records, weight


class Diary(Callback):
    """Writes down each call on each rank. The entries are its state, so they go on through a resume."""

    def __init__(self):
        self.entries = []

    def add(self, *entry):
        progress = self.progress
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        self.entries.append([progress.step, progress.epoch, *entry, draws])

    def on_start(self, model):
        self.add("start", self.progress.total_steps, type(self.progress.optimizers["main"]).__name__)

    def before_step(self, model):
        self.add("before", model.w.item())

    def after_step(self, model, result):
        assert self.progress.results == {"main": result}
        self.add("after", model.w.item(), result.skipped)

    def after_validation(self, model, metrics):
        self.add("validated", metrics["loss"])

    def on_end(self, model):
        self.add("end", self.progress.full_weights()["w"].item())
        (self.progress.run_dir / f"diary-{self.progress.rank}.json").write_text(json.dumps(self.entries))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


def diary(run, rank=0):
    return json.loads((run.run_dir / f"diary-{rank}.json").read_text())


class Doubling(Toy):
    """Its loss grows with the step, and its hook doubles the weight after the first."""

    def loss(self, model, batch):
        return model(batch).mean() * self.progress.step

    def after_step(self, model, result):
        if self.progress.step == 1:
            model.w.data *= 2


def test_hooks_run_once_per_step_on_every_rank_and_go_on_through_a_resume_on_other_slots(toy):
    recipe = Doubling([1] * 4 + [HUGE] * 4, [10])
    keys = {"global_batch_size": 2, "aggregation_frequency": 2, "micro_batch_size": 1, "callbacks": [Diary]}
    overrides = ("amp=fp16", "amp.init_scale=8", "validate.every=3")
    whole = toy(recipe, *overrides, "max_length.steps=5", slots=3, **keys)
    assert [entry[:-1] for entry in diary(whole)] == [
        [0, 0, "start", 5, "SGD"],
        *([1, 0, "before", 0], [1, 0, "after", -2, False]),  # The recipe's hook ran first.
        *([2, 0, "before", -2], [2, 0, "after", -2, True]),
        *([3, 1, "before", -2], [3, 1, "after", -5, False], [3, 1, "validated", -150]),
        *([4, 1, "before", -5], [4, 1, "after", -5, True]),
        *([5, 2, "before", -5], [5, 2, "after", -10, False], [5, 2, "validated", -500]),
        [5, 2, "end", -10],
    ]
    assert diary(whole, 1) == diary(whole, 2) == diary(whole)
    assert len({tuple(entry[-1]) for entry in diary(whole)}) == len(diary(whole))

    part = toy(recipe, *overrides, "max_length.steps=3", slots=1, **keys)
    resumed = diary(toy(recipe, *overrides, "max_length.steps=5", slots=2, resume=part.run_dir, **keys), rank=1)
    assert resumed.pop(8)[:-1] == [3, 1, "start", 5, "SGD"]
    assert resumed[1:] == diary(whole)[1:]


class MomentumTeacher(Recipe):
    """With lr=0 the student stays at 2, so after 20 steps the teacher is 2 - 0.999**20."""

    def __init__(self, examples=160):
        self.examples = examples

    def build_model(self):
        model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("student", "teacher")})
        nn.init.constant_(model["student"].weight, 2.0)
        nn.init.constant_(model["teacher"].weight, 1.0).requires_grad_(False)
        return model

    def dataset(self, split):
        return TensorDataset(torch.randn(self.examples, 1)) if split == "train" else None

    def loss(self, model, batch):
        return F.mse_loss(model["student"](batch[0]), model["teacher"](batch[0]))

    @torch.no_grad()
    def after_step(self, model, result):
        model["teacher"].weight.lerp_(model["student"].weight, 0.001)


@pytest.mark.parametrize(
    "overrides",
    [
        "slots=3 amp.level=O2 amp.dtype=bf16 shard_optimizer=true",
        pytest.param("slots=1 micro_batch_size=4 reproducible=true", marks=pytest.mark.long),
        pytest.param("slots=2 micro_batch_size=4 reproducible=true", marks=pytest.mark.long),
        pytest.param("slots=2 recipe.examples=156", marks=pytest.mark.long),
        pytest.param("slots=2 device=simulated amp.level=O2", marks=[pytest.mark.long, pytest.mark.simulated]),
    ],
)
def test_a_momentum_teacher_moves_once_per_step(train, overrides):
    run = train(MomentumTeacher, "global_batch_size=8", "optimizer=sgd", "optimizer.lr=0", *overrides.split())
    assert run.state_dict()["teacher.weight"].item() == pytest.approx(1.01981, abs=1e-5)


class Clamping(Callback):
    @torch.no_grad()
    def after_step(self, model, result):
        for parameter in model.parameters():
            parameter.clamp_(-0.2, 0.2)

    def on_end(self, model):
        torch.save(self.progress.full_weights(), self.progress.run_dir / f"full-{self.progress.rank}.pt")


@pytest.mark.long
@pytest.mark.parametrize("more", ["exchange=ddp", "shard_optimizer=true", "shard_model=true"])
def test_a_change_to_trained_weights_gives_the_plain_loops_result(train, more):
    keys = ("slots=3", "global_batch_size=5", "aggregation_frequency=2", "shuffle=false", "optimizer=adam")
    run = train(Net(size=40), *keys, "optimizer.lr=0.05", more, callbacks=[Clamping])

    torch.manual_seed(0)
    model = Net().build_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for x, y in DataLoader(Points(40, 0.0), batch_size=10):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        Clamping().after_step(model, None)
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))
    torch.testing.assert_close(torch.load(run.run_dir / "full-2.pt", "cpu"), run.state_dict(), rtol=0, atol=0)


class Nudging(Toy):
    """Adds less to its weight than 16 bits can hold. Its gradient is -1/1024."""

    def before_step(self, model):
        model.w.data += 2**-14

    def after_step(self, model, result):
        self.progress.log("w", self.progress.full_weights()["w"])


@pytest.mark.long
@pytest.mark.gpus(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_small_change_to_a_trained_weight_lasts_at_o2_through_a_skipped_step_and_a_resume(toy, sharded):
    recipe = Nudging([-(2**-10)] * 2 + [60000] * 2 + [-(2**-10)] * 4, start=1.0)
    keys = ("amp.level=O2", "amp.init_scale=8", "global_batch_size=2", f"shard_optimizer={sharded}", "device=cuda")
    part = toy(recipe, *keys, "max_length.steps=3")
    run = toy(recipe, *keys, "max_length.steps=4", resume=part.run_dir, slots=1)
    logged = [record["numbers"]["w"] for record in records(run.run_dir, "logged.jsonl")]
    assert logged == [1 + updates / 2**10 + step / 2**14 for step, updates in enumerate([1, 1, 2, 3], 1)]
    assert weight(run) == logged[-1]


class TwoPhases(Toy):
    def build_model(self):
        return nn.ModuleDict({"a": Weight(), "b": Weight()})

    def phases(self, model):
        first = Phase("a", model["a"], lambda model, x: model["a"](x).mean() + 1)
        return [first, Phase("b", model["b"], lambda model, x: model["b"](x).mean() + 7, every=2)]

    def after_step(self, model, result):
        losses = {name: each.loss for name, each in self.progress.results.items()}
        self.progress.log("seen", json.dumps([result.loss, losses]))
        self.progress.optimizers["b"].param_groups[0]["weight_decay"] = self.progress.step - 1


@pytest.mark.long
def test_a_hook_has_the_result_and_the_optimizer_of_each_phase(toy):
    run = toy(TwoPhases(), global_batch_size=2)
    seen = [json.loads(record["texts"]["seen"]) for record in records(run.run_dir, "logged.jsonl")]
    assert seen == [[1, {"a": 1}], [7, {"a": 0, "b": 7}], [-1, {"a": -1}], [6, {"a": -2, "b": 6}]]
    assert run.state_dict()["b.w"] == 0  # -1 after step 2. In step 4, the gradient is 1 + 2 * -1.


class OwnNames(Toy):
    """Its parameters have other names than the declared ones, and its `encode` is a helper."""

    def order(self, data, number):
        return [2, 0]

    def make_batch(self, net, x):
        return self.encode(x)

    def encode(self, x):
        return 10 * x

    def before_step(self, net):
        net.w.data += 100

    def after_step(self, net, outcome):
        net.w.data += outcome.count


def test_methods_are_called_whatever_their_parameters_are_named(toy):
    run = toy(OwnNames([1, 2, 4]), slots=1, global_batch_size=1)
    assert column(run, "x") == [40, 10] and weight(run) == 2 * (100 + 1) - 50


class FailingAtTheEnd(Callback):
    def on_end(self, model):
        raise KeyError("planted")


@pytest.mark.long
def test_an_error_in_on_end_loses_no_step(run, toy):
    failed = run(Toy(), "optimizer=sgd", "optimizer.lr=1", global_batch_size=2, callbacks={"mine": FailingAtTheEnd})
    assert "on_end of the callback mine, at step 4" in failed.error
    resumed = toy(Toy(), "shuffle=true", "callbacks.mine=null", resume=failed.run_dir)
    starts = [event["step"] for event in records(resumed.run_dir, "events.jsonl") if event["kind"] == "start"]
    assert weight(resumed) == -4 and starts == [0, 4]


class WrongArguments(Callback):
    def after_step(self, model):
        pass


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "message"),
    [("WrongArguments", r"Define it as after_step\(self, model, result\)"), ("Weight", "Weight is not a callback")],
)
def test_a_wrong_callback_is_refused(run, toys_on_path, name, message):
    with pytest.raises(Refusal, match=message):
        run(Toy(), f"callbacks.mine={__file__}:{name}")
