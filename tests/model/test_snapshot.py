"""Undoing a failed step's changes to Python values and tensors, in this process."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from launcher.model.snapshot import Snapshot
from launcher.model.undo import CannotUndo, WriteLog


def after_steps(step, steps, **values):
    state = SimpleNamespace(**values)
    snapshot = Snapshot({"recipe": state}, ())
    for number in range(steps):
        step(state, number)
        snapshot.update()
        snapshot.mark()
    return state, snapshot


@pytest.mark.parametrize("steps", [0, 3, 17, 40])
def test_the_values_go_back_to_the_last_mark(steps):
    def step(state, number):
        state.count += 1
        state.history.append(number)
        state.sums["all"][0] += 1
        state.sums = {"all": [*state.sums["all"]]}
        state.in_place.add_(1)
        state.replaced.add_(1)
        state.replaced = state.replaced.clone()
        state.array += 1

    tensors = {"in_place": torch.zeros(2), "replaced": torch.zeros(2), "array": np.zeros(2)}
    state, snapshot = after_steps(step, steps, count=0, history=[], sums={"all": [0]}, **tensors)
    step(state, steps)
    snapshot.update()
    step(state, steps)
    state.new = 1
    snapshot.restore(after_hook=True)
    assert (state.count, state.history, state.sums) == (steps, list(range(steps)), {"all": [steps]})
    assert [getattr(state, name).tolist() for name in tensors] == [[steps] * 2] * 3 and not hasattr(state, "new")


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (lambda: torch.zeros(2), lambda value: value.data.add_(1)),
        (lambda: torch.zeros(10_000), lambda value: value[1].add_(1)),
        (lambda: np.zeros(10_000), lambda value: value.put(1, 1)),
        (lambda: [0] * 2000, lambda value: value.__setitem__(7, 1)),
        (lambda: [[0] * 100 for _ in range(100)], lambda value: value[-1].pop()),
        (lambda: iter([1, 2]), next),
        (np.random.default_rng, lambda value: value.random()),
    ],
)
def test_a_change_without_a_copy_is_named(value, change):
    state, snapshot = after_steps(lambda *_: None, 2, value=value())
    change(state.value)
    with pytest.raises(CannotUndo, match=r"recipe\.value"):
        snapshot.restore(after_hook=False)


@pytest.mark.parametrize("make", [float, torch.tensor, np.array, lambda number: {"a": [number]}])
def test_only_the_same_changes_give_the_same_signature(make):
    def signature(number):
        return after_steps(lambda state, _: setattr(state, "value", make(number)), 2, value=None)[1].signature

    assert signature(1) == signature(1) != signature(2)


def test_writes_through_views_and_data_are_undone():
    layer, large = torch.nn.Linear(2, 2), torch.ones(1 << 20)
    before = [each.tolist() for each in layer.parameters()]
    with WriteLog() as log, torch.no_grad():
        layer.weight.data[0] = large.sum()
        layer.state_dict()["weight"].mul_(2)
        torch.nn.init.ones_(layer.weight)
        layer.bias.detach().numpy()[:] = 3
        layer.bias.data = torch.zeros(2)
        torch.add(layer.bias, 1, out=layer.bias)
    assert log.is_complete
    log.undo()
    assert [each.tolist() for each in layer.parameters()] == before
    with log:
        large += 1
    assert not log.is_complete
