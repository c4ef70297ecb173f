"""Models that move their weights, thaw them late or choose TF32 train on a GPU as they do on a CPU."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher.compare import ModelComparer
from tests.toys import Toy, Weight, column, records

pytestmark = pytest.mark.gpus(2)


class Moving(Toy):
    """Each forward pass moves the weight to other memory, as an RNN's `flatten_parameters` does."""

    def __init__(self, how):
        super().__init__([1.0] * 6, [1.0] * 2)
        self.how = how

    def build_model(self):
        return Weight([[0.0] * 50] * 4)

    def loss(self, model, batch):
        w = model.w
        with torch.no_grad():
            moved = torch.cat([w.new_zeros(3), w.flatten()])[3:].view_as(w)
            if self.how == "set_":
                w.set_(moved)
            elif self.how == "resized":
                w.data = w.new_zeros(4, 51)
            else:
                w.data = moved.t().contiguous().t() if self.how == "transposed" else moved
        return w.float().sum() * batch.mean()


@pytest.mark.parametrize(
    ("how", "overrides"),
    [
        ("data", "shard_optimizer=true exchange=ddp"),
        ("set_", "shard_optimizer=true exchange=buffers"),
        ("transposed", "shard_optimizer=true exchange=buffers"),
        ("data", "shard_optimizer=true amp.level=O2 amp.init_scale=8"),
        ("set_", "slots=1"),
    ],
)
def test_a_weight_that_moves_to_other_memory_is_trained_and_averaged(toy, how, overrides):
    run = toy(
        Moving(how), *overrides.split(), "ema.decay=0.125", "validate.every=1", device="cuda", global_batch_size=2
    )
    assert column(run, "loss") == [0, -200, -400]
    assert column(run, "loss", "validation") == [-175, -371.875, -571.484375]
    assert run.state_dict()["w"].unique().tolist() == [-571.484375 / 200]


def test_a_weight_that_changes_its_shape_is_an_error(run):
    assert "final shape and dtype" in run(Moving("resized"), slots=1, global_batch_size=2).error


class Thawing(Toy):
    """The second weight is trained on the examples that are 2."""

    def build_model(self):
        return nn.ModuleList([Weight(1.0), Weight(1.0).requires_grad_(False)])

    def param_groups(self, model):
        return [{"params": list(model.parameters())}]

    def loss(self, model, batch):
        model[1].requires_grad_(bool(batch[0] == 2))
        return (model[0](batch) + model[1](batch)).mean()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SGD", {"momentum": 0.5}),
        ("SGD", {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.5, "maximize": True}),
        ("AdamW", {}),
    ],
)
def test_a_fused_optimizer_takes_a_weight_that_thaws_after_a_resume(train, kind, arguments):
    recipe = Thawing([1.0] * 2 + [2.0] * 4)
    job = [f"optimizer=torch.optim.{kind}", "optimizer.lr=0.5", *(f"optimizer.{k}={v}" for k, v in arguments.items())]
    job += ["device=cuda", "global_batch_size=2", "shuffle=false", "run_dir=run"]
    train(recipe, *job, "max_length.steps=1", slots=1)
    run = train(recipe, *job, "max_length.steps=3", resume="auto")
    model = recipe.build_model()
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.5, **arguments)
    for x in (1.0, 2.0, 2.0):
        optimizer.zero_grad()
        recipe.loss(model, torch.tensor([x])).backward()
        optimizer.step()
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


CHOOSES = """
import torch
from tests.toys import Toy
backends = torch.backends
{at_import}
class R(Toy):
    def __init__(self):
        super().__init__()
        {in_init}
    def build_model(self):
        {in_build}
        return super().build_model()
    def loss(self, model, batch):
        flags = dict(matmul=backends.cuda.matmul.fp32_precision == "tf32", conv=backends.cudnn.allow_tf32)
        return model(batch).mean(), flags
"""


@pytest.mark.parametrize(
    ("code", "given", "expected"),
    [
        ({}, "null", (0, 1)),
        ({}, "true", (1, 1)),
        ({}, "recipe", (0, 0)),
        ({"at_import": "backends.cudnn.allow_tf32 = False"}, "null", (0, 0)),
        ({"in_init": "torch.set_float32_matmul_precision('high')"}, "null", (1, 1)),
        ({"in_init": "torch.set_float32_matmul_precision('high')"}, "recipe", (1, 0)),
        ({"at_import": "backends.cudnn.allow_tf32 = True"}, "recipe", (0, 1)),
        ({"in_build": "backends.cudnn.conv.fp32_precision = 'tf32'"}, "recipe", (0, 1)),
        ({"at_import": "backends.fp32_precision = 'tf32'"}, "recipe", (1, 1)),
        ({"in_build": "backends.fp32_precision = 'tf32'"}, "false", (0, 0)),
    ],
)
def test_the_recipes_choice_of_tf32_stands_unless_the_key_is_given(toy, code, given, expected):
    Path("chooses.py").write_text(CHOOSES.format(**dict.fromkeys(["at_import", "in_init", "in_build"], "") | code))
    run = toy("chooses.py:R", f"tf32={given}", device="cuda", slots=1)
    assert (*column(run, "matmul"), *column(run, "conv")) == expected
    if torch.cuda.get_device_capability() >= (8, 0):
        ops = itertools.compress(["matrix products", "convolutions"], expected)
        assert records(run.run_dir, "events.jsonl")[0]["tf32"] == list(ops)


class ExpectsFullFp32(Toy):
    def loss(self, model, batch):
        assert not torch.backends.cudnn.allow_tf32
        return super().loss(model, batch)


@pytest.mark.long
def test_compare_measures_against_full_fp32():
    job = {"recipe": ExpectsFullFp32(), "device": "cuda", "slots": 1}
    ModelComparer({"one": job, "two": job | {"micro_batch_size": 4}}).compare()
