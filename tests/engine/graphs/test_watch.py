"""Passes that a replay would get wrong. Each job keeps its bits, and says why it has no graphs."""

import inspect
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.engine.graphs.recipes import Doing, Regression, passes

pytestmark = pytest.mark.gpus(1)

CALLS = 0


def count_in_recipe(self, model, x):
    self.calls += 1  # here
    return 1 / self.calls


def count_in_module(self, model, x):
    model.calls += 1  # here
    return 1 / model.calls


def count_in_class(self, model, x):
    Doing.shared += 1  # here
    return 1 / Doing.shared


def count_in_global(self, model, x):
    global CALLS
    CALLS += 1  # here
    return 1 / CALLS


def count_in_nested_list(self, model, x):
    self.nested["counts"][0] += 1  # here
    return 1 + self.nested["counts"][0] // 8


def count_in_array(self, model, x):
    self.array[1] += 1  # here
    return 1 / self.array[1]


def count_in_host_tensor(self, model, x):
    self.on_host.data += 1  # here
    return 1 / self.on_host


def count_in_slot(self, model, x):
    self.slotted.value += 1  # here
    return 1 / self.slotted.value


def make_closure():
    calls = 0

    def action(self, model, x):
        nonlocal calls
        calls += 1  # here
        return 1 / calls

    action.__qualname__ = "count_in_closure"
    return action


count_in_closure = make_closure()


def count_with_iterator(self, model, x):
    return 1 + next(self.counter) // 8  # here


def replace_tensor(self, model, x):
    self.on_gpu = 0.9 * self.on_gpu + x.mean().detach()  # here
    return self.on_gpu


def keep_history(self, model, x):
    self.history.append(x.square().mean())  # here
    return sum(self.history)


def draw_with_torch(self, model, x):
    return 2.0 if torch.rand(()) < 0.2 else 1.0  # here


def draw_with_numpy(self, model, x):
    return 2.0 if np.random.rand() < 0.2 else 1.0  # here


def draw_with_python(self, model, x):
    return 2.0 if random.random() < 0.2 else 1.0  # here


def draw_with_own_numpy(self, model, x):
    return 2.0 if self.numpy.random() < 0.2 else 1.0  # here


def draw_with_own_python(self, model, x):
    return 2.0 if self.python.random() < 0.2 else 1.0  # here


def draw_with_own_torch(self, model, x):
    return 2.0 if torch.rand((), generator=self.torch) < 0.2 else 1.0  # here


def use_the_seed(self, model, x):
    return 1 + torch.initial_seed() % 1000 / 1000  # here


def read_progress(self, model, x):
    return 1 + self.progress.step // 8  # here


def branch_on_value(self, model, x):
    model.eval()  # The capture ends before this is undone.
    is_large = x.mean().item() > 0  # here
    model.train()
    return 2.0 if is_large else 1.0


def select_by_mask(self, model, x):
    return x[x > 0].mean()  # here


def synchronize(self, model, x):
    torch.cuda.synchronize()  # here


def break_the_capture(self, model, x):
    (event := torch.cuda.Event()).record()
    event.synchronize()  # here


def sync_in_backward(self, model, x):
    share = model[0].bias.sum().exp()
    share.register_hook(lambda gradient: gradient * (gradient.item() > 0))  # here
    return share


def make_constant(self, model, x):
    return torch.tensor([0.5, 1.0], device=x.device).sum()  # here


def all_reduce(self, model, x):
    dist.all_reduce(total := x.square().mean())  # here
    return total


def case(action, cause, quick=False, **settings):
    marks = [] if quick else [pytest.mark.long]
    marks += [pytest.mark.gpus(settings["slots"])] if settings else []
    return pytest.param(action, cause, settings, id=action.__qualname__, marks=marks)


@pytest.mark.parametrize(
    ("action", "cause", "settings"),
    [
        case(count_in_recipe, "changes recipe.calls"),
        case(count_in_module, "changes model.calls"),
        case(count_in_class, "changes Doing.shared"),
        case(count_in_global, "test_watch.CALLS"),
        case(count_in_nested_list, "changes recipe.nested['counts'][0]", quick=True),
        case(count_in_array, "changes recipe.array"),
        case(count_in_host_tensor, "changes recipe.on_host"),
        case(count_in_slot, "changes recipe.slotted.value"),
        case(count_in_closure, "changes calls"),
        case(count_with_iterator, "changes recipe.counter"),
        case(replace_tensor, "changes recipe.on_gpu"),
        case(keep_history, "changes recipe.history"),
        case(draw_with_torch, "torch's CPU generator", quick=True),
        case(draw_with_numpy, "NumPy's generator"),
        case(draw_with_python, "Python's generator"),
        case(draw_with_own_numpy, "on the host, from recipe.numpy"),
        case(draw_with_own_python, "on the host, from recipe.python"),
        case(draw_with_own_torch, "on the host, from recipe.torch"),
        case(use_the_seed, "makes a seed"),
        case(read_progress, "uses progress"),
        case(branch_on_value, "makes the host wait", quick=True),
        case(select_by_mask, "makes the host wait"),
        case(synchronize, "makes the host wait"),
        case(break_the_capture, "its pass"),
        case(sync_in_backward, "makes the host wait"),
        case(make_constant, "copies values between the host and the GPU"),
        case(all_reduce, "calls a collective", slots=2),
    ],
)
def test_such_a_pass_stays_eager_and_its_line_is_named(both_ways, action, cause, settings):
    run = both_ways(Doing(action), **settings)
    lines, first = inspect.getsourcelines(action)
    number = first + next(place for place, line in enumerate(lines) if "# here" in line)
    reason = run.summary["cuda_graphs"]["reason"]
    assert passes(run) == (0, 10) and cause in reason and f"test_watch.py:{number})" in reason
    assert (run.run_dir / "logs/rank-0.log").read_text().count("runs without CUDA graphs") == 1


def draw_and_rewind(self, model, x):
    with torch.random.fork_rng([]):
        return 1 + torch.rand(())


def test_what_the_watch_cannot_see_fails_the_check_of_the_first_replay(both_ways):
    run = both_ways(Doing(draw_and_rewind))
    assert passes(run) == (0, 10) and "a replay did not give" in run.summary["cuda_graphs"]["reason"]


class Cycling(Regression):
    def build_model(self):
        self.shares = itertools.cycle([1.0] * 6 + [2.0])
        return super().build_model()

    def factor(self, model, x):
        return next(self.shares)


class OwnUpdate(Regression):
    """A hook trains a tensor that no optimizer has."""

    def build_model(self):
        self.share = torch.ones((), device="cuda", requires_grad=True)
        return super().build_model()

    def factor(self, model, x):
        return self.share

    def after_step(self, model, result):
        self.share.data -= 0.01 * self.share.grad
        self.share.grad = None


class Sparse(Regression):
    def build_model(self):
        return nn.Embedding(2, 1, sparse=True)

    def loss(self, model, batch):
        return (model((batch[0][:, 0] > 0).long()) - batch[1]).square().mean()


class WithObject(Regression):
    def collate(self, examples):
        return super().collate(examples), types.SimpleNamespace(share=random.random())

    def count(self, batch):
        return len(batch[0][0])

    def loss(self, model, batch):
        return super().loss(model, batch[0])[0] * batch[1].share


class WithNumber(WithObject):
    def collate(self, examples):
        return Regression.collate(self, examples), random.random()

    def loss(self, model, batch):
        return Regression.loss(self, model, batch[0])[0] * batch[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        (Cycling, "", "the iterator recipe.shares"),
        (OwnUpdate, "", "recipe.share gets a gradient"),
        (Sparse, "optimizer=sgd", "sparse gradient"),
        (WithObject, "", "its batch holds a SimpleNamespace"),
        (WithNumber, "", "same shapes and Python values"),
        (Regression, "micro_batch_size=auto", "micro_batch_size=auto"),
        (Regression, "amp.level=O3 amp.dtype=bf16", "16-bit weights"),
    ],
)
def test_such_a_job_stays_eager(both_ways, recipe, options, cause):
    run = both_ways(recipe(), *options.split())
    assert passes(run) == (0, 10) and cause in run.summary["cuda_graphs"]["reason"]
