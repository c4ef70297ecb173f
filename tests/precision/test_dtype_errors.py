"""An op that fails because of a 16-bit tensor is reported with the override that avoids it."""

import copy
import re
import shlex

import pytest
import torch
import yaml
from torch import nn

from launcher import TrainingError
from launcher.precision.module_names import keep_fp32_override, shorten
from tests.toys import Net


class Router(nn.Module):
    """Computes in fp32 on purpose, with two child layers and a weight of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.mix = nn.Linear(6, 6), nn.Linear(6, 6), nn.Parameter(torch.eye(6))

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.second(self.first(x.float())) @ self.mix


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.router = nn.Linear(6, 6), Router()

    def forward(self, x):
        return self.router(self.dense(x))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


class Head(nn.Module):
    """The model's own `forward` turns autocast off."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))

    def forward(self, x):
        x = self.body(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float())


class Bare(Router):
    """The weight belongs to no sub-module."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.mix @ x.float().T


@pytest.mark.parametrize("level, dtype", [("O2", "fp16"), ("O2", "bf16"), ("O3", "fp16")])
@pytest.mark.parametrize("kind, kept", [(Blocks, ["blocks.*.router"]), (Head, ["head"]), (Bare, None)])
def test_a_layer_without_autocast_gets_fixes_that_work(precise, device, level, dtype, kind, kept):
    original, x = kind().to(device), torch.ones(2, 6, device=device)
    model = copy.deepcopy(original)
    with pytest.raises(TrainingError) as caught, precise(model, device, level=level, dtype=dtype).forward():
        model(x)
    assert re.search(r"test_dtype_errors.py:\d+: return self\.", str(caught.value))
    fixes = [
        {key.removeprefix("amp."): value for key, value in (word.split("=") for word in shlex.split(line))}
        for line in re.findall(r"^  (?:Try|or) (.*)", str(caught.value), re.M)
    ]
    assert fixes[0].get("keep_fp32") == (kept and f"[{kept[0]}]") and fixes[-1] == {"level": "O1"}
    for fix in fixes:
        model, settings = copy.deepcopy(original), {key: yaml.safe_load(value) for key, value in fix.items()}
        with precise(model, device, **{"level": level, "dtype": dtype} | settings).forward():
            result = model(x)
        torch.testing.assert_close(result, original(x), rtol=0.05, atol=0.02)


def test_other_errors_stay_as_they_are(precise):
    model = nn.Sequential(nn.Linear(6, 6))
    with pytest.raises(RuntimeError, match="shapes") as caught, precise(model, level="O2").forward():
        model(torch.ones(2, 5))
    assert not isinstance(caught.value, TrainingError)


def test_a_run_fails_with_the_fix_and_trains_with_it(run, train):
    class Routed(Net):
        def build_model(self):
            return nn.Sequential(Blocks(), nn.Linear(6, 1))

    job = Routed(), "amp.level=O2", "amp.init_scale=64"
    failed = run(*job, slots=1)
    assert "Module 0.blocks.0.router cannot run in fp16 at O2" in failed.error and failed.summary["restarts"] == 0
    fix = shlex.split(re.search("Try (.*)", failed.error)[1])
    assert train(*job, *fix, slots=1).summary["skipped"] == 0


def test_a_pattern_is_written_only_if_it_matches_just_the_chosen_modules():
    names = ["", "a", "a.0", "a.0.wo", "a.1", "a.1.wo", "a.1.wo.inner", "1", "1.10"]
    assert shorten({"a.0.wo", "a.1.wo", "a.1.wo.inner"}, names) == ["a.*.wo"]
    assert shorten({"a.1.wo"}, names) == ["a.1.wo"]
    assert keep_fp32_override(["1.10", "a"]) == """'amp.keep_fp32=["1.10",a]'"""
