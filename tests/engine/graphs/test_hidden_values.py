"""Values that a pass reads from less usual places. A hook changes each of them in step 6."""

import array
import collections
import contextvars
import importlib
import multiprocessing
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

from tests.engine.graphs.recipes import Regression, passes

pytestmark = [pytest.mark.gpus(1), pytest.mark.long]


def nested(depth):
    return SimpleNamespace(a=nested(depth - 1)) if depth else 1.0


# For each place: an expression that makes `it`, one that reads it, and a statement that changes it.
PLACES = {
    "environment": ("os", "float(it.environ.get('SHARE', 1))", "it.environ['SHARE'] = '2'"),
    "config": ("OmegaConf.create({'a': {'b': {'c': {'d': 1.0}}}})", "it.a.b.c.d", "it.a.b.c.d = 2.0"),
    "namespaces": ("nested(5)", "it.a.a.a.a.a", "it.a.a.a.a.a = 2.0"),
    "ChainMap": ("collections.ChainMap({'a': 1.0})", "it['a']", "it['a'] = 2.0"),
    "array": ("array.array('d', [1.0])", "it[0]", "it[0] = 2.0"),
    "shared value": ("multiprocessing.Value('d', 1.0)", "it.value", "it.value = 2.0"),
    "event": ("threading.Event()", "1 + it.is_set()", "it.set()"),
    "thread's own": ("threading.local()", "getattr(it, 'a', 1.0)", "it.a = 2.0"),
    "context": ("contextvars.ContextVar('a', default=1.0)", "it.get()", "it.set(2.0)"),
    "weight's attribute": ("model[0].bias", "getattr(it, 'share', 1.0)", "it.share = 2.0"),
    "accumulation hook": ("model[0].bias", "1.0", "it.register_post_accumulate_grad_hook(double)"),
}


def double(parameter):
    parameter.grad.mul_(2)


class Reading(Regression):
    def __init__(self, place):
        super().__init__()
        self.make, self.read, self.change = PLACES[place]

    def run(self, function, text, **names):
        libraries = (array, collections, contextvars, multiprocessing, os, threading)
        return function(
            text, globals() | {"OmegaConf": OmegaConf} | {each.__name__: each for each in libraries} | names
        )

    def on_start(self, model):
        self.it = self.run(eval, self.make, model=model)

    def before_step(self, model):
        if self.progress.step == 6:
            self.run(exec, self.change, it=self.it)

    def factor(self, model, x):
        return self.run(eval, self.read, it=self.it) if model.training and hasattr(self, "it") else 1.0


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen(both_ways, place):
    # OmegaConf fills a cache when a changed value is first read. A hook on the accumulation rules out graphs.
    assert passes(both_ways(Reading(place))) == {"config": (7, 3), "accumulation hook": (4, 6)}.get(place, (8, 2))


class ImportingLate(Regression):
    """Its module is first imported in the pass of step 1."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_start(self, model):
        sys.path.append(self.folder)

    def before_step(self, model):
        if self.progress.step == 6:
            importlib.import_module("late_settings").SHARE = 2.0

    def factor(self, model, x):
        return importlib.import_module("late_settings").SHARE if self.folder in sys.path else 1.0


def test_a_module_that_the_pass_imports_is_watched(both_ways, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/late_settings.py").write_text("SHARE = 1.0\n")
    assert passes(both_ways(ImportingLate(str(tmp_path / "late"))))[0] >= 7


class RareBranch(Regression):
    """The branch is first taken in step 2, and so by the pass that checks the graph."""

    def build_model(self):
        self.counts, self.on_host = np.ones(1), torch.ones(1)
        return super().build_model()

    def dataset(self, split):
        data = super().dataset(split)
        data.tensors[0][9] = 10.0
        return data

    def factor(self, model, x):
        if model.training and x.max() > 9:
            self.counts += 1
            self.on_host += 1
        return 1 / float(self.counts[0] + self.on_host[0])


def test_the_check_leaves_arrays_as_they_were(both_ways):
    assert passes(both_ways(RareBranch(), "shuffle=false")) == (0, 10)


class SummingOverRanks(Regression):
    """Rank 0 gets one shape twice, and wants a graph, before rank 1 does."""

    def dataset(self, split):
        lengths = [1 if index // 2 % 2 == 0 else 1 + index // 4 % 5 for index in range(40)]
        return [(torch.randn(6), torch.randn(1), torch.randn(n)) for n in lengths] if split == "train" else None

    def loss(self, model, batch):
        dist.all_reduce(total := batch[2].square().mean())
        return super().loss(model, batch[:2])[0] * total


@pytest.mark.gpus(2)
def test_a_collective_is_not_called_by_one_rank_alone(both_ways):
    run = both_ways(SummingOverRanks(), "shuffle=false", "global_batch_size=4", slots=2, timeout=30)
    assert passes(run) == (0, 10) and "calls a collective" in run.summary["cuda_graphs"]["reason"]
