"""Passes and updates whose effects are not in the plain attributes of the recipe or the model."""

import functools
import itertools
import os
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.engine.graphs.recipes import Regression, passes

pytestmark = [pytest.mark.gpus(1), pytest.mark.long]


class ReadingTheRate(Regression):
    def on_start(self, model):
        self.group = self.progress.optimizers["main"].param_groups[0]

    def factor(self, model, x):
        return 1000 * self.group["lr"] if hasattr(self, "group") else 1.0


SHARE = 1.0


def rate_and_share(updates):
    global SHARE
    SHARE = 1.0 + (updates >= 5)
    return 1.0


class WithGlobalShare(Regression):
    def factor(self, model, x):
        return SHARE


def own_schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, rate_and_share)


class WithStepHook(WithGlobalShare):
    def on_start(self, model):
        def hook(optimizer, *_):
            rate_and_share(int(optimizer.state[model[0].bias]["step"]))

        self.progress.optimizers["main"].register_step_post_hook(hook)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (
            ReadingTheRate,
            "scheduler._target_=torch.optim.lr_scheduler.StepLR +scheduler.step_size=5 +scheduler.interval=step",
        ),
        (WithGlobalShare, f"scheduler._target_={__name__}.own_schedule +scheduler.interval=step"),
        (WithStepHook, ""),
    ],
)
def test_a_change_by_the_update_gives_a_new_graph(both_ways, recipe, options):
    assert passes(both_ways(recipe(), "optimizer=adamw", *options.split())) == (8, 2)


@functools.cache
def settings():
    return {"share": 1.0, "calls": 0}


@functools.lru_cache(maxsize=4)
def cached_share(name):
    return [SHARE]


class ChangingCaches(Regression):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def before_step(self, model):
        if self.change == "cleared" and self.progress.step == 3:
            rate_and_share(5)
        if self.progress.step == 6:
            if self.change == "cleared":
                cached_share.cache_clear()
            else:
                settings()["share"] = 2.0

    def factor(self, model, x):
        return settings()["share"] * cached_share("a")[0]


@pytest.mark.parametrize(("change", "eager"), [("result", 2), ("cleared", 3)])
def test_a_change_to_a_cached_result_gives_a_new_graph(both_ways, change, eager):
    assert passes(both_ways(ChangingCaches(change))) == (10 - eager, eager)


class CountingInCache(Regression):
    def factor(self, model, x):
        settings()["calls"] += model.training
        return 1.0 + settings()["calls"] // 7


class CountingByMethod(Regression):
    def build_model(self):
        self.tick = itertools.count().__next__
        return super().build_model()

    def factor(self, model, x):
        return 1.0 + self.tick() // 7


class WithNewGenerator(Regression):
    def factor(self, model, x):
        return 1.0 + (np.random.default_rng().random() > 1)


class WithClock(Regression):
    def factor(self, model, x):
        return 1.0 + (time.time() < 0)


class WithFile(Regression):
    def factor(self, model, x):
        with open(os.devnull, "w") as file:
            print(len(x), file=file)
        return 1.0


class SwappingWeights(Regression):
    """The capture fails while the weight has other memory, to which nothing was written."""

    def factor(self, model, x):
        own, model[0].weight.data = model[0].weight.data, model[0].weight.data / 2
        hidden = model[0](x).detach()
        share = hidden[hidden > 0].mean()
        model[0].weight.data = own
        return share


class Adversarial(Regression):
    def loss(self, model, batch):
        x, y = batch
        if model.training:
            super().loss(model, (x.requires_grad_(), y))[0].backward()
            x = x.detach() + 0.1 * x.grad.sign()
        return super().loss(model, (x, y))


class Reentrant(Regression):
    def loss(self, model, batch):
        x = batch[0].requires_grad_()
        return sum((checkpoint(model, x * k, use_reentrant=True) - batch[1]).square().mean() for k in (1, 2))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (CountingInCache, "settings()[0]['calls']"),
        (CountingByMethod, "changes recipe.tick"),
        (WithNewGenerator, "makes a seed or a generator on the host"),
        (WithClock, "reads the clock"),
        (WithFile, "opens a file"),
        (SwappingWeights, "makes the host wait"),
        (Adversarial, "gradient twice"),
        (Reentrant, "gradient twice"),
    ],
)
def test_such_a_job_stays_eager(both_ways, recipe, cause):
    run = both_ways(recipe(), "micro_batch_size=4")
    assert passes(run)[0] == 0 and cause in run.summary["cuda_graphs"]["reason"]


def test_a_steps_only_pass_may_call_backward(both_ways):
    assert passes(both_ways(Adversarial())) == (9, 1)


class WithGeneratedModule(Regression):
    """It stands for Inductor's modules, which a simulated GPU does not make."""

    def after_step(self, model, result):
        module = types.ModuleType(f"torch._inductor.runtime.compile_tasks.c{self.progress.step}")
        module.__file__ = str(self.progress.run_dir / "kernel.py")
        sys.modules[module.__name__] = module


def test_the_compilers_modules_are_not_watched(both_ways):
    assert passes(both_ways(WithGeneratedModule())) == (9, 1)


class Lazy(dict):
    def items(self):
        raise AssertionError("This would import every model.")


MODELS = Lazy()


def test_a_lazy_mapping_in_the_globals_is_not_read(both_ways):
    assert passes(both_ways(WithGlobalShare())) == (9, 1)


class AskingTransformers(Regression):
    """Some releases of Transformers ask this before they leave out a mask that does not exist."""

    def build_model(self):
        import transformers.masking_utils

        self.masking = transformers.masking_utils
        return super().build_model()

    def factor(self, model, x):
        return 1.0 + self.masking.is_tracing(None)


def test_transformers_without_a_padding_mask_takes_the_eager_path_in_a_capture(both_ways):
    pytest.importorskip("transformers")
    assert passes(both_ways(AskingTransformers())) == (9, 1)
