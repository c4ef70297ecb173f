"""State that is not saved, no longer fits, or is made late: the result is right, or the job is refused."""

import itertools
import random
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import launcher
from launcher.model.changed_values import ChangedValues
from tests.toys import Toy, column, printed, weight


def double(module, inputs, output):
    return 2 * output


class Owner:
    def __init__(self):
        self.layer, self.act, self.average, self.cache = torch.nn.ReLU(), torch.relu, torch.zeros(100), {}
        self.log, self.linear, self.pruned = print, torch.nn.Linear(1, 1), torch.nn.Linear(2, 1)
        prune.l1_unstructured(self.pruned, "weight", 1)


@pytest.mark.parametrize(
    ("change", "is_state"),
    [
        (lambda owner: owner.layer.register_forward_hook(double), True),
        (lambda owner: setattr(owner, "act", torch.tanh), True),
        (lambda owner: setattr(owner.layer, "forward", lambda x: x), True),
        (lambda owner: setattr(owner, "batches", itertools.cycle([1, 2])), True),
        (lambda owner: owner.average.add_(1), True),
        (lambda owner: setattr(owner, "average", owner.average + 1), True),
        (lambda owner: owner.linear.weight.register_hook(lambda gradient: -gradient), True),
        (lambda owner: setattr(owner, "mean", AveragedModel(owner.linear, avg_fn=lambda *_: 0)), True),
        (lambda owner: setattr(owner, "table", torch.ones(100)), False),
        (lambda owner: owner.cache.update(a=torch.ones(100)), False),
        (lambda owner: setattr(owner, "cursor", sqlite3.connect(":memory:").cursor()), False),
        (lambda owner: setattr(owner, "lock", threading.Lock()), False),
        (lambda owner: setattr(owner, "log", lambda text: None), False),
        (lambda owner: setattr(owner, "api_key", "open-sesame"), False),
    ],
)
def test_only_training_state_counts_as_lost(change, is_state):
    owner = Owner()
    values = ChangedValues({"recipe": owner}, (), ())
    change(owner)
    _, unsaved = values.changes(max_bytes=100)
    assert len(unsaved) == 1 and list(values.lost) == list(unsaved) * is_state


def test_another_round_of_pruning_loses_nothing():
    values = ChangedValues({"recipe": (owner := Owner())}, (), ())
    prune.l1_unstructured(owner.pruned, "weight", 1)
    assert "recipe.pruned._forward_pre_hooks" in values.changes(1 << 20)[1] and not values.lost


class Hooked(Toy):
    def after_step(self, model, result):
        if self.progress.step == 1:
            model.register_forward_hook(double)


class HookedAgain(Hooked):
    def on_start(self, model):
        if self.progress.step >= 1:
            model.register_forward_hook(double)


@pytest.mark.long
def test_a_lost_hook_is_refused_unless_it_is_put_back_or_that_is_accepted(toy):
    part = toy(Hooked(validation=[1]), "max_length.steps=2", global_batch_size=2)
    assert "A resume is refused without allow_lost_state=true" in printed(part)
    message = r"(?s)model._forward_hooks was not saved.*allow_lost_state=true"
    with pytest.raises(launcher.Refusal, match=message):
        launcher.evaluate(part.run_dir, recipe=Hooked(validation=[1]))
    assert launcher.evaluate(part.run_dir, recipe=Hooked(validation=[1]), allow_lost_state=True)["loss"] == -3
    with pytest.raises(launcher.Refusal, match=message):
        launcher.train(Hooked(validation=[1]), "max_length.steps=3", resume=part.run_dir)
    assert weight(toy(Hooked(validation=[1]), "max_length.steps=3", "allow_lost_state=true", resume=part.run_dir)) == -4

    part = toy(HookedAgain, "max_length.steps=2", global_batch_size=2, slots=1)
    assert weight(toy(HookedAgain, "max_length.steps=3", resume=part.run_dir, slots=1)) == -5


class Unsaved(Toy):
    """The loss names the iterator, but only training draws from it. Evaluation does not name the average."""

    def on_start(self, model):
        self.factors = itertools.count(1)

    def after_step(self, model, result):
        self.average = AveragedModel(model, avg_fn=lambda *_: 0)

    def loss(self, model, batch):
        return model(batch).mean() * (next(self.factors) if model.training else 1)


@pytest.mark.long
def test_evaluate_is_not_refused_for_lost_state_that_only_training_needs(toy):
    run = toy(Unsaved(validation=[1]), "max_length.steps=1", slots=1)
    assert launcher.evaluate(run, recipe=Unsaved(validation=[1]))["loss"] == -1
    with pytest.raises(launcher.Refusal, match=r"recipe\.average was not saved.*recipe\.factors was not saved"):
        launcher.train(Unsaved(validation=[1]), "max_length.steps=2", resume=run.run_dir)


RENAMED = """
import torch
from tests.toys import Toy

class Mine(Toy):
    def __init__(self):
        super().__init__(validation=[1])
        self.NAME = torch.zeros(2)

    def after_step(self, model, result):
        self.NAME += 1
"""


@pytest.mark.long
def test_a_saved_tensor_that_has_no_place_is_refused(toy, toys_on_path):
    Path("mine.py").write_text(RENAMED.replace("NAME", "average"))
    folder = toy("recipe=mine.py:Mine", "max_length.steps=1", slots=1).run_dir
    Path("mine.py").write_text(RENAMED.replace("NAME", "mean"))
    with pytest.raises(launcher.Refusal, match=r"saved recipe\.average does not fit"):
        launcher.evaluate(folder)
    with pytest.raises(launcher.Refusal, match=r"saved recipe\.average does not fit"):
        launcher.train(None, "max_length.steps=2", resume=folder)
    run = toy("recipe=mine.py:Mine", "max_length.steps=2", "allow_lost_state=true", resume=folder, slots=1)
    assert "no place for: recipe.average" in printed(run)


class MadeInHook(Toy):
    def before_step(self, model):
        if self.progress.step <= 1 and not hasattr(self, "draws"):
            self.draws = random.Random(0)

    def loss(self, model, batch):
        return model(batch).mean(), {"drawn": self.draws.random()}


class MadeInHookAndSaved(MadeInHook):
    def state_dict(self):
        return {"made": True}

    def load_state_dict(self, state):
        self.draws = random.Random(0)


@pytest.mark.parametrize("recipe", [MadeInHook, pytest.param(MadeInHookAndSaved, marks=pytest.mark.long)])
def test_a_generator_that_a_hook_makes_is_seeded_from_the_position(toy, recipe):
    keys = {"global_batch_size": 2, "micro_batch_size": 1}
    whole = toy(recipe, slots=1, **keys)
    run = toy(recipe, "max_length.steps=4", resume=toy(recipe, "max_length.steps=2", **keys).run_dir)
    assert column(run, "drawn") == pytest.approx(column(whole, "drawn")) and len(set(column(run, "drawn"))) == 4
    assert "made after on_start" not in printed(run)


class MadeInLoss(Toy):
    draws = None

    def loss(self, model, batch):
        self.draws = self.draws or random.Random(0)
        return model(batch).mean(), {"drawn": self.draws.random()}


@pytest.mark.long
def test_a_generator_that_the_loss_makes_needs_one_slot(toy):
    keys = {"global_batch_size": 2, "micro_batch_size": 1}
    with pytest.raises(launcher.Refusal, match=r"generator in recipe\.draws was made during a pass"):
        launcher.train(MadeInLoss, slots=2, device="cpu", run_dir="refused", **keys)
    part = toy(MadeInLoss, "max_length.steps=2", slots=1, **keys)
    run = toy(MadeInLoss, "max_length.steps=4", resume=part.run_dir)
    assert column(run, "drawn") == pytest.approx(column(toy(MadeInLoss, slots=1, **keys), "drawn"))


class Counting(Toy):
    def __init__(self):
        super().__init__(validation=[1])
        self.calls, self.history, self.scale = 0, [], 1

    def loss(self, model, batch):
        self.calls += 1
        self.history.append(len(batch))
        return self.scaled(model(batch).mean())

    def scaled(self, loss):
        return self.scale * loss


class Scaling(Counting):
    def after_step(self, model, result):
        self.scale += 1


@pytest.mark.long
def test_evaluate_without_the_checkpoint_refuses_only_for_a_changed_value_that_is_read(toy):
    counting, scaling = (toy(each, "max_length.steps=1", slots=1).run_dir for each in (Counting, Scaling))
    assert launcher.evaluate(scaling, recipe=Scaling)["loss"] == -2
    for folder in (counting, scaling):
        shutil.rmtree(folder / "checkpoints")
    assert launcher.evaluate(counting, recipe=Counting)["loss"] == -1
    with pytest.raises(launcher.Refusal, match=r"(?s)step 1 is gone.*It has recipe\.scale, which"):
        launcher.evaluate(scaling, recipe=Scaling)
    assert launcher.evaluate(scaling, recipe=Scaling, allow_lost_state=True)["loss"] == -1


class AddsHookOnce(torch.nn.Linear):
    """As the models of Transformers do, to collect their layers' outputs."""

    def forward(self, x):
        self._hooks_installed = True
        return super().forward(x)


def test_a_mark_that_hooks_were_added_is_not_saved_without_those_hooks():
    own, of_library = AddsHookOnce(1, 1), torch.nn.ReLU()
    of_library._is_on = False  # noqa: SLF001
    values = ChangedValues({"model": [own, of_library]}, (), ())
    own(torch.ones(1))
    vars(of_library).update(_is_on=True, _is_set_up=True)
    assert list(values.changes(1 << 20)[0]) == ["model[1]._is_on set"]
