"""Which modules are a model's blocks."""

import pytest
from torch import nn

import launcher
from launcher.api.blocks import blocks_of
from launcher.errors import Refusal


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

    def forward(self, x):
        return self.experts[0](x)


def names(model, recipe=None):
    by_module = {module: name for name, module in model.named_modules()}
    return [by_module[block] for block in blocks_of(recipe or launcher.Recipe(), model)]


def test_the_default_finds_the_outermost_repeated_modules():
    assert names(nn.Transformer(4, 1, 2, 1, 4, batch_first=True)) == [
        *("encoder.layers.0", "encoder.layers.1", "decoder.layers.0")
    ]
    assert names(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.LayerNorm(2))) == ["0", "2"]
    assert names(nn.ModuleDict({"0": Layer(), "1": Layer()})) == ["0", "1"]
    assert names(nn.ModuleList([Layer()] * 3)) == ["0"]
    stages = nn.Sequential(nn.Sequential(Layer(), Layer()), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert names(stages) == ["0.0", "0.1", "1"]
    assert names(nn.ModuleDict({"cats": nn.Linear(2, 2), "dogs": nn.Linear(2, 2)})) == []


def test_a_recipe_names_its_blocks():
    def recipe(choose):
        return type("Own", (launcher.Recipe,), {"blocks": lambda self, model: choose(model)})()

    model = nn.Sequential(Layer(), Layer())
    assert names(model, recipe(lambda m: [m[1], m[0].experts[2], m[1]])) == ["0.experts.2", "1"]
    for choose, why in [
        (lambda m: None, "It returned NoneType"),
        (lambda m: [Layer()], "a Layer, which is not a module of the model"),
        (lambda m: ["0"], "a str, which is not a module"),
        (lambda m: [m[0].experts], "0.experts is a ModuleList, which has no forward"),
    ]:
        with pytest.raises(Refusal, match=why):
            names(model, recipe(choose))
