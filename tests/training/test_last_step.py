"""After a fault, a rank saves the last whole step, or says why not. Either way the run ends with the same bits."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from launcher import Phase, Recipe
from tests.toys import Points, rank, records, same_weights

long = pytest.mark.long
JOB = ("global_batch_size=8", "micro_batch_size=2", "max_length.steps=9", "optimizer=adamw", "ema.decay=0.5")


class Faulty(Recipe):
    """`fault` comes once, in step 6, on `at_rank`, at `place`."""

    def __init__(self, fault=None, place="loss", at_rank=1, width=8):
        self.fault, self.place, self.at_rank, self.width = fault, place, at_rank, width

    def build_model(self):
        return nn.Sequential(nn.Linear(6, self.width), nn.BatchNorm1d(self.width), nn.Linear(self.width, 1))

    def dataset(self, split):
        return Points(32, 0.1)

    def loss(self, model, batch):
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        self.fail("loss" if model.training else "validation")
        return loss

    def fail(self, place):
        if self.fault and (place, self.progress.step, rank()) == (self.place, 6, self.at_rank):
            if Path("failed").exists():
                return
            Path("failed").touch()
            if self.fault == "raise":
                raise KeyError("planted")
            time.sleep(1000) if self.fault == "sleep" else os.kill(os.getpid(), getattr(signal, self.fault))


class Hooks(Faulty):
    """Each hook changes weights, buffers, the optimizer and Python values, and no change may happen twice."""

    def on_start(self, model):
        self.factor, self.history, self.walk = 1.0, [], torch.zeros(())
        self.counts, self.dice = np.zeros(2), torch.Generator().manual_seed(0)

    def before_step(self, model):
        self.factor *= 0.9
        self.history.append({"step": self.progress.step})
        self.history[0]["step"] += 1
        self.counts[1] += 1
        self.walk += torch.rand((), generator=self.dice)
        model[0].weight.data.mul_(0.99)
        model[1].running_mean += 1
        model[1].momentum *= 0.9
        model[2].bias.requires_grad_(not model[2].bias.requires_grad)
        self.progress.optimizers["main"].param_groups[0]["eps"] *= 2
        self.fail("before_step")

    def loss(self, model, batch):
        more = self.walk.item() + self.counts.sum() + len(self.history) + self.history[0]["step"]
        return (self.factor + more / 100) * super().loss(model, batch)

    def after_step(self, model, result):
        model[2].weight.data.mul_(0.99)
        self.fail("after_step")
        self.factor += 0.01


class TwoPhases(Faulty):
    def phases(self, model):
        first = lambda model, batch: model(batch[0]).square().mean()  # noqa: E731
        return [Phase("body", model[:2], first), Phase("head", model[2], self.loss)]


class InLoss(Faulty):
    """The loss keeps a mean of its own rank's examples."""

    mean = 0.0

    def loss(self, model, batch):
        self.mean = 0.9 * self.mean + 0.1 * batch[0].mean().item() if model.training else self.mean
        return (1 + self.mean) * super().loss(model, batch)


TOTAL = [0.0]


class InGlobal(Faulty):
    def before_step(self, model):
        TOTAL[0] += 1

    def loss(self, model, batch):
        return (1 + TOTAL[0] / 100) * super().loss(model, batch)

    def state_dict(self):
        return {"total": TOTAL[0]}

    def load_state_dict(self, state):
        TOTAL[0] = state["total"]


class InClass(Faulty):
    total = 0.0

    def loss(self, model, batch):
        type(self).total += batch[0].mean().item() * model.training
        return (1 + self.total / 100) * super().loss(model, batch)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        type(self).total = state["total"]


class OnOneRank(Faulty):
    """Only the rank that will be lost has the value, and only since the step before."""

    factor = 1.0

    def after_step(self, model, result):
        if (self.progress.step, rank()) == (5, 1):
            self.factor = 2.0

    def loss(self, model, batch):
        return self.factor * super().loss(model, batch)


class Perturbing(Faulty):
    def loss(self, model, batch):
        before = model[0].weight.detach().clone()
        with torch.no_grad():
            model[0].weight.add_(1)
            self.fail("perturbed")
            model[0].weight.copy_(before)
        return super().loss(model, batch)


def swap(weight, other):
    weight.data, other.data = other.data, weight.data


class Teacher:
    def __init__(self):
        self.weight = torch.ones(8, 6)

    def swap_with(self, model):
        swap(model[0].weight, self.weight)


class Swapping(Faulty):
    def on_start(self, model):
        self.teacher = Teacher()

    def loss(self, model, batch):
        self.teacher.swap_with(model)
        self.fail("swapped")
        self.teacher.swap_with(model)
        return super().loss(model, batch)


class HookInClass(InClass):
    def before_step(self, model):
        type(self).total += 1


def with_closure(total):
    class InClosure(Faulty):
        def loss(self, model, batch):
            total[0] += batch[0].mean().item() * model.training
            return (1 + total[0] / 100) * super().loss(model, batch)

        def state_dict(self):
            return {"total": total[0]}

        def load_state_dict(self, state):
            total[0] = state["total"]

    class HookInClosure(InClosure):
        def before_step(self, model):
            total[0] += 1

    return InClosure, HookInClosure


InClosure, HookInClosure = with_closure([0.0])


class LargeArray(Faulty):
    def on_start(self, model):
        self.table = np.zeros(1 << 21)

    def before_step(self, model):
        self.table[1] += self.progress.step == 6

    def loss(self, model, batch):
        return (1 + self.table[1]) * super().loss(model, batch)


class Logging(Faulty):
    def after_step(self, model, result):
        self.fail("after_step")
        self.progress.log("norm", model[0].weight.norm())


class InUpdate(Faulty):
    def on_start(self, model):
        self.progress.optimizers["main"].register_step_post_hook(lambda *_: self.fail("update"))


@pytest.fixture
def restart(train, capfd):
    """Returns the step from which the run went on, and what it has printed."""

    def restart(kind, *overrides, fault, place="loss", at_rank=1, width=8, **settings):
        job, timeout = (*JOB, *overrides), 3 if fault in ("SIGSTOP", "sleep") else 120
        unbroken = train(kind(width=width), *job, **settings)
        broken = train(kind(fault, place, at_rank, width), *job, max_restarts=1, timeout=timeout, **settings)
        assert broken.summary["restarts"] == 1 and same_weights(broken, unbroken)
        for name in ("metrics.jsonl", "logged.jsonl"):
            assert records(broken.run_dir, name) == records(unbroken.run_dir, name)
        starts = [event["step"] for event in records(broken.run_dir, "events.jsonl") if event["kind"] == "start"]
        return starts[1], "".join(capfd.readouterr())

    return restart


@pytest.mark.parametrize(
    ("kind", "fault", "place", "at_rank", "more", "step"),
    [
        (Faulty, "SIGKILL", "loss", 0, "", 5),
        (Hooks, "raise", "before_step", 0, "slots=1", 5),
        pytest.param(Faulty, "SIGSTOP", "loss", 1, "exchange=ddp", 5, marks=long),
        pytest.param(Faulty, "sleep", "loss", 0, "slots=1", 5, marks=long),
        pytest.param(Faulty, "raise", "loss", 0, "slots=1 amp.level=O2", 5, marks=long),
        pytest.param(Faulty, "SIGKILL", "validation", 1, "validate.every=3", 6, marks=long),
        pytest.param(Hooks, "SIGKILL", "loss", 1, "slots=3 amp.level=O2 scheduler=cosine", 5, marks=long),
        pytest.param(Hooks, "SIGKILL", "after_step", 0, "", 6, marks=long),
        pytest.param(TwoPhases, "SIGKILL", "loss", 0, "scheduler=cosine", 5, marks=long),
        pytest.param(InLoss, "raise", "loss", 0, "slots=1", 5, marks=long),
        pytest.param(InGlobal, "raise", "loss", 0, "slots=1", 5, marks=long),
        pytest.param(HookInClass, "raise", "loss", 0, "slots=1", 5, marks=long),
        pytest.param(InUpdate, "SIGKILL", "update", 0, "", 6, marks=long),
    ],
)
def test_a_fault_costs_at_most_one_step(restart, kind, fault, place, at_rank, more, step):
    start, output = restart(kind, *more.split(), fault=fault, place=place, at_rank=at_rank)
    assert start == step and f"Step {step} is saved." in output


@long
@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "more"), [(Hooks, "amp.level=O1"), (TwoPhases, "exchange=buffers")])
def test_a_second_thread_saves_while_the_main_one_is_stuck_in_nccl(restart, kind, more):
    assert restart(kind, more, "device=simulated", fault="SIGKILL")[0] == 5


@long
def test_a_frozen_rank_that_is_alone_is_woken_to_save(restart):
    class Slow(Faulty):
        def fail(self, place):
            super().fail(place)
            time.sleep(0.2 * bool(self.fault))

    assert restart(Slow, fault="SIGSTOP", at_rank=0, slots=1)[0] >= 5


@long
def test_with_restarts_the_default_does_not_shard(restart):
    assert restart(Faulty, fault="SIGKILL", width=1 << 12)[0] == 5


@pytest.mark.parametrize(
    ("kind", "fault", "place", "at_rank", "more", "why"),
    [
        (OnOneRank, "SIGKILL", "loss", 1, "", "may differ between the ranks (recipe.factor)"),
        pytest.param(InLoss, "SIGKILL", "loss", 1, "", "may differ between the ranks (recipe.mean)", marks=long),
        pytest.param(InClosure, "raise", "loss", 0, "slots=1", "the loss has changed state", marks=long),
        pytest.param(Perturbing, "raise", "perturbed", 0, "slots=1", "has changed model.0.weight", marks=long),
        pytest.param(Swapping, "raise", "swapped", 0, "slots=1", "through .data", marks=long),
        pytest.param(HookInClosure, "raise", "loss", 0, "slots=1", "reads total from a closure", marks=long),
        pytest.param(LargeArray, "raise", "loss", 0, "slots=1", "recipe.table has changed", marks=long),
        pytest.param(Hooks, "raise", "after_step", 0, "slots=1", "the hooks after it were cut off", marks=long),
        pytest.param(InUpdate, "raise", "update", 0, "slots=1", "an update or the hooks", marks=long),
        pytest.param(Logging, "SIGKILL", "after_step", 0, "", "progress.log()", marks=long),
        pytest.param(Faulty, "SIGKILL", "loss", 1, "shard_optimizer=true", "shard_optimizer", marks=long),
        pytest.param(Faulty, "SIGKILL", "loss", 0, "slots=1", "no rank is left", marks=long),
    ],
)
def test_in_doubt_the_run_goes_back_to_its_checkpoint(restart, kind, fault, place, at_rank, more, why):
    start, output = restart(kind, "checkpoint.every=4", *more.split(), fault=fault, place=place, at_rank=at_rank)
    assert start == 4 and why in output and "goes back to its last checkpoint" in output


@long
@pytest.mark.parametrize(("kind", "why"), [(TwoPhases, "one phase of the next step"), (Hooks, "before_step has")])
def test_a_large_model_is_not_copied_in_each_step(restart, kind, why):
    start, output = restart(kind, fault="raise", at_rank=0, width=1 << 16, slots=1)
    assert start == 0 and why in output


def test_without_restarts_a_later_resume_has_the_step(run, train):
    failed = run(Faulty("raise"), *JOB)
    assert failed.error.startswith("Rank 1 failed:\n  Step 5 is saved.\n")
    assert (failed.run_dir / "checkpoints/step-5/config.yaml").read_text() == (
        failed.run_dir / "config.yaml"
    ).read_text()
    assert [path.name for path in (failed.run_dir / "checkpoints").iterdir()] == ["step-5"]
    assert same_weights(train(Faulty("raise"), resume=failed.run_dir), train(Faulty(), *JOB))
