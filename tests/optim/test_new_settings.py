"""After a change, the rates are those of a plain PyTorch schedule that has had the new settings from the start."""

import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as torchs

from launcher import Refusal
from launcher.config.schema import Objective
from launcher.optim.new_settings import build_configured, keeping_new_settings
from launcher.optim.schedule import Schedule

SCHEDULERS = {
    "cosine": lambda optimizer, steps: torchs.CosineAnnealingLR(optimizer, steps, eta_min=0.01),
    "to zero": torchs.CosineAnnealingLR,
    "step": lambda optimizer, steps: torchs.StepLR(optimizer, steps // 5),
    "sequence": lambda optimizer, steps: torchs.SequentialLR(
        optimizer, [torchs.LinearLR(optimizer, total_iters=2), torchs.PolynomialLR(optimizer, steps)], [2]
    ),
    "cycle": lambda optimizer, steps: torchs.OneCycleLR(optimizer, 1.0, steps),
    "plateau": lambda optimizer, steps: torchs.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
}


def build(name, steps, kind=optim.SGD, timing=None, **arguments):
    groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": 0.3}]
    optimizer = build_configured(kind, groups, {"lr": 0.1} | arguments)
    schedule = name and Schedule(optimizer, [SCHEDULERS[name](optimizer, steps)], **timing or {})
    return optimizer, schedule


def advance(optimizer, schedule, steps):
    """Returns each step's values."""
    seen = []
    for step in steps:
        schedule.begin_step(step // 2)
        seen += [group[key] for group in optimizer.param_groups for key in ("lr", "momentum", "weight_decay")]
        optimizer.step()
        schedule.after_update()
        schedule.after_validation({"loss": 1.0})
    return seen


def resume(old, new, changes, has_new_length=False):
    with keeping_new_settings(*new, changes, has_new_length):
        new[0].load_state_dict(old[0].state_dict())
        if new[1]:
            new[1].load_state_dict(copy.deepcopy(old[1].state_dict()))
    return new


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("timing", [{}, {"warmup": 2}, {"warmup": 7}, {"by_epoch": True, "warmup": 7}])
@pytest.mark.parametrize(
    ("name", "steps", "lr"),
    [
        ("cosine", 10, 0.4),
        ("cosine", 20, 0.1),
        ("step", 20, 0.4),
        ("sequence", 20, 0.4),
        ("cycle", 30, 0.1),
        ("plateau", 10, 0.4),
    ],
)
def test_the_schedule_goes_on_as_if_it_had_begun_so(name, steps, lr, timing):
    make = partial(build, name, timing=timing | {"objective": Objective()})
    advance(*(old := make(10)), range(5))
    changes = {"weight_decay": (0, 0.5)} | ({"lr": (0.1, lr)} if lr != 0.1 else {})
    new = resume(old, make(steps, lr=lr, weight_decay=0.5), changes, steps != 10)
    advance(*(unbroken := make(steps, lr=lr, weight_decay=0.5)), range(5))
    assert advance(*new, range(5, 10)) == pytest.approx(advance(*unbroken, range(5, 10)))


@pytest.mark.parametrize("done", [1, 5, 10])
@pytest.mark.parametrize(("name", "expected"), [("to zero", True), ("cosine", False), ("cycle", True)])
def test_the_end_of_a_schedule_is_found_without_changing_it(name, expected, done):
    asked, other = (build(name, 8, timing={"length": 8, "warmup": 2}) for _ in range(2))
    advance(*asked, range(done)), advance(*other, range(done))
    assert asked[1].ends_at_zero() == expected
    assert advance(*asked, range(done, 12)) == advance(*other, range(done, 12))


def test_a_rate_that_a_hook_has_set_stays_if_another_number_changes():
    advance(*(old := build("step", 100)), range(3))
    old[0].param_groups[0]["lr"] = 0.007
    new = resume(old, build("step", 100, momentum=0.5), {"momentum": (0, 0.5)})
    assert advance(*new, [3])[:2] == [0.007, 0.5]


@pytest.mark.parametrize(
    ("name", "kind", "key", "old", "why"),
    [
        ("cycle", optim.SGD, "lr", 0.1, "The scheduler sets this value"),
        ("cycle", optim.SGD, "momentum", 0.9, "The scheduler sets this value"),
        (None, optim.Rprop, "lr", 0.1, "only in its first step"),
        (None, optim.Adagrad, "initial_accumulator_value", 0, "only in its first step"),
        (None, optim.RMSprop, "momentum", 0, "began without momentum"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(name, kind, key, old, why):
    with pytest.raises(Refusal, match=why):
        resume(build(name, 10, kind, **{key: old}), build(name, 10, kind, **{key: 0.5}), {key: (old, 0.5)})
