"""Values that change between steps. Each job keeps its bits, and its graphs are captured again."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.engine.graphs.recipes import Doing, Regression, passes
from tests.toys import printed

pytestmark = pytest.mark.gpus(1)

SETTINGS = {"weights": [1.0]}


def all_shares(self, model, x):
    numbers = self.share * self.options.share * SETTINGS["weights"][0] * self.array[0] * self.table[5000]
    return numbers * self.on_host * self.on_gpu


def set_data(self, model):
    model[0].weight.data = model[0].weight.data * 0.5


CHANGES = {
    "attribute": lambda self, model: setattr(self, "share", 2.0),
    "namespace": lambda self, model: setattr(self.options, "share", 2.0),
    "global": lambda self, model: SETTINGS["weights"].insert(0, 2.0),
    "long list": lambda self, model: self.table.__setitem__(5000, 2.0),
    "array": lambda self, model: self.array.fill(2.0),
    "host tensor": lambda self, model: self.on_host.fill_(2.0),
    "new tensor": lambda self, model: setattr(self, "on_gpu", self.on_gpu * 2),
    "dropout": lambda self, model: setattr(model[3], "p", 0.5),
    "mode": lambda self, model: model[1].eval(),
    "requires_grad": lambda self, model: model[0].requires_grad_(False),
    "storage": set_data,
    "module": lambda self, model: model.__setitem__(2, nn.ReLU()),
    "forward hook": lambda self, model: model[2].register_forward_hook(lambda _, __, output: output * 2),
    "gradient hook": lambda self, model: model[0].bias.register_hook(lambda gradient: gradient * 2),
}


def change_in_step_6(change, self, model, step):
    if step == 6:
        CHANGES[change](self, model)


@pytest.mark.parametrize(
    "change", [name if name in ("mode", "storage") else pytest.param(name, marks=pytest.mark.long) for name in CHANGES]
)
def test_a_change_between_steps_gives_a_new_graph(both_ways, change):
    assert passes(both_ways(Doing(all_shares, partial(change_in_step_6, change)), "optimizer=adamw")) == (8, 2)


def test_a_value_that_keeps_changing_is_named(both_ways):
    run = both_ways(Doing(all_shares, lambda self, model, step: setattr(self, "share", 1 / step)))
    assert run.summary["cuda_graphs"]["reason"] == "recipe.share keeps changing between steps"
    assert printed(run).count("in a tensor on the GPU") == 1


@pytest.mark.long
def test_a_value_that_is_set_again_is_no_change(both_ways):
    run = both_ways(Doing(all_shares, lambda self, model, step: setattr(self, "share", step / step / 2)))
    assert passes(run) == (9, 1)


class ChangedByReading(Regression):
    """No hook runs, so the values are looked at only while the GPU works."""

    share = 1.0

    def __init__(self, is_stream):
        super().__init__()
        self.is_stream = is_stream

    def dataset(self, split):
        data = super().dataset(split)
        return Stream(data) if self.is_stream else data

    def collate(self, examples):
        if any(torch.equal(x, super(ChangedByReading, self).dataset("train")[50][0]) for x, _ in examples):
            self.share = 2.0
        return super().collate(examples)

    def factor(self, model, x):
        return self.share


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


@pytest.mark.parametrize(
    ("is_stream", "options"),
    [
        (False, "loader.read_ahead=true"),
        pytest.param(False, "loader.read_ahead=false", marks=pytest.mark.long),
        pytest.param(True, "aggregation_frequency=2", marks=pytest.mark.long),
    ],
)
def test_a_change_made_while_reading_data_gives_a_new_graph(both_ways, is_stream, options):
    replayed, eager = passes(both_ways(ChangedByReading(is_stream), "optimizer=adamw", "shuffle=false", options))
    assert replayed >= 8 and eager >= 2
