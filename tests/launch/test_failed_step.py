"""An error in a step names the examples of its micro-batch, also when a GPU reports it late."""

import os
import re
import signal
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher import Recipe
from launcher.distributed.accelerator import is_simulated
from tests.launch.test_nodes import on_nodes
from tests.toys import Toy, summary, until

BAD = 13
SIZES = {"global_batch_size": 8, "micro_batch_size": 2, "shuffle": False, "max_length.epochs": 1}


def number_at(index, where):
    if where == "read" and index == BAD:
        raise KeyError("planted")
    return float(index)


class Numbers:
    def __init__(self, where):
        self.where = where

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return number_at(index, self.where)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, where):
        self.where = where

    def __iter__(self):
        return (number_at(index, self.where) for index in range(32))


class Raises(Toy):
    def __init__(self, where, kind=Numbers, split="train"):
        super().__init__(**{split: kind(where)})
        self.where = where

    def fail(self, where, batch):
        if where == self.where and BAD in batch:
            raise KeyError("planted")

    def collate(self, examples):
        self.fail("collate", examples)
        return super().collate(examples)

    def loss(self, model, batch):
        self.fail("forward", batch)
        loss = model(batch).mean()
        if loss.requires_grad:
            loss.register_hook(lambda _: self.fail("backward", batch))
        return loss


def notes(result):
    assert result.status == "failed"
    return re.findall(r"(?:micro-batch has|in reading) the (.*?)\.", result.error)


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        (Raises("forward"), {}, ['indices 12, 13 of dataset("train")']),
        (Raises("backward"), {}, ['indices 12, 13 of dataset("train")']),
        (Raises("forward", split="validation"), {}, ['indices 12, 13 of dataset("validation")']),
        (Raises("read"), {"loader.workers": 1}, ['index 13 of dataset("train")', 'indices 12, 13 of dataset("train")']),
        (Raises("collate", Stream), {}, ['positions 12, 13 of dataset("train") in epoch 0']),
        (Raises("read", Stream), {"slots": 1}, ['position 13 of dataset("train") in epoch 0']),
        (
            Raises("forward", Stream),
            {"loader.streams": "per_slot", "slots": 2},
            ['positions 12, 13 of rank N\'s dataset("train") in epoch 0'],
        ),
    ],
)
def test_an_error_names_the_examples(run, recipe, settings, expected):
    result = run(recipe, **SIZES | settings)
    assert [re.sub(r"rank \d", "rank N", each) for each in notes(result)] == expected
    assert "KeyError" in result.error


class Classifier(Recipe):
    """The example at `at` of `split` has a bad `label` or `token`. The repeat `hangs`, `heals` or is `too large`."""

    def __init__(self, bad="label", at=45, split="train", in_repeat=None):
        self.bad, self.at, self.split = bad, at, split
        self.in_repeat = in_repeat

    def does(self, what):
        return self.in_repeat == what and "CUDA_LAUNCH_BLOCKING" in os.environ

    def build_model(self):
        return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 9 if self.does("heals") else 3))

    def dataset(self, split):
        columns = {"token": torch.arange(64) % 5, "label": torch.arange(64) % 3}
        if split == self.split:
            columns[self.bad][self.at] = 7
        return torch.utils.data.TensorDataset(*columns.values())

    def on_start(self, model):
        if self.does("too large") and model[1].weight.is_cuda:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        with (self.progress.run_dir / "starts").open("a") as file:
            file.write("start\n")

    def loss(self, model, batch):
        if self.does("hangs"):
            Path("hanging").touch()
            time.sleep(1000)
        logits = model(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        return loss * 2


class Gathers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.labels = labels
        return logits.sum()

    @staticmethod
    def backward(ctx, gradient):
        return torch.eye(3, device=gradient.device).index_select(0, ctx.labels), None


class FailsInBackward(Classifier):
    def loss(self, model, batch):
        return Gathers.apply(model(batch[0]), batch[1])


@pytest.fixture
def on_gpus(run):
    device = "simulated" if is_simulated() else "cuda"
    return lambda recipe, **settings: run(recipe, **SIZES | {"device": device} | settings)


LABEL, TOKEN = "loss = nn.functional.cross_entropy(logits, batch[1])", "logits = model(batch[0])"
IN_TRAIN, FIRST_FOUR = '44, 45 of dataset("train")', '0, 1, 2, 3 of dataset("train")'
REPEATS = {
    "second rank": (Classifier(at=42), {"checkpoint.every": 2}, LABEL, '42, 43 of dataset("train")', "step 6"),
    "replay": (Classifier("token"), {"cuda_graphs": True, "amp.level": "O1"}, TOKEN, IN_TRAIN, "step 6"),
    "validation": (Classifier(split="validation"), {}, LABEL, '44, 45 of dataset("validation")', "the validation"),
    "capture": (Classifier(at=9), {"cuda_graphs": True, "slots": 1}, LABEL, '8, 9 of dataset("train")', "step 2"),
    "restarts": (Classifier(), {"max_restarts": 1, "aggregation_frequency": 2}, LABEL, IN_TRAIN, "step 3"),
    "sharded": (Classifier(), {"shard_model": True, "checkpoint.every": 2}, LABEL, IN_TRAIN, "step 6"),
    "first trial": (Classifier(at=1), {"micro_batch_size": None, "shuffle": True}, LABEL, FIRST_FOUR, "step 1"),
}


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    "case", [name if name == "replay" else pytest.param(name, marks=pytest.mark.long) for name in REPEATS]
)
def test_a_device_side_assert_is_shown_at_the_users_line(on_gpus, capfd, case):
    recipe, settings, line, examples, where = REPEATS[case]
    result = on_gpus(recipe, **settings)
    assert notes(result) == [f"indices {examples}"], result.error
    assert re.findall(rf'File "{__file__}", line \d+, in loss\n +(.*)', result.error) == [line]
    assert f"That was in {where}" in result.error and "The kernel says: Assertion" in result.error
    starts = settings.get("slots", 2) * (1 + settings.get("max_restarts", 0))
    assert (result.run_dir / "starts").read_text() == "start\n" * starts
    assert "without CUDA graphs" not in capfd.readouterr().out


@pytest.mark.long
@pytest.mark.gpus(1)
def test_an_assert_in_the_backward_pass_names_the_line_of_its_forward_op(on_gpus):
    result = on_gpus(FailsInBackward(), slots=1)
    assert notes(result) == [f"indices {IN_TRAIN}"]
    assert re.search(r"Its forward op:\n  That was at .*: return Gathers.apply", result.error)


@pytest.mark.long
@pytest.mark.gpus(1)
def test_a_model_that_does_not_fit_one_gpu_is_repeated_on_the_cpu(on_gpus):
    result = on_gpus(Classifier(in_repeat="too large"), slots=1)
    assert notes(result) == [f"indices {IN_TRAIN}"]
    assert LABEL in result.error and "IndexError: Target 7 is out of bounds" in result.error


@pytest.mark.long
@pytest.mark.gpus(1)
@pytest.mark.parametrize(("in_repeat", "why"), [("heals", "did not fail"), ("hangs", "took more than timeout=6")])
def test_a_repeat_without_a_result_leaves_all_of_the_steps_micro_batches(on_gpus, in_repeat, why):
    timeout = {"timeout": 6} if in_repeat == "hangs" else {}
    result = on_gpus(Classifier(at=5, in_repeat=in_repeat), slots=1, **timeout)
    assert re.findall(r"- indices (\d, \d)", result.error) == ["0, 1", "2, 3", "4, 5", "6, 7"]
    assert why in result.error and "CUDA_LAUNCH_BLOCKING=1" in result.error


class FailsInHook(Classifier):
    def after_step(self, model, result):
        model[1].weight[torch.tensor([9], device="cuda")]


class FailsInBatchLoss(Classifier):
    loss = Recipe.loss

    def encode(self, model, batch):
        return {"logits": model(batch[0]), "labels": batch[1]}

    def batch_loss(self, model, rows):
        return nn.functional.cross_entropy(rows["logits"], rows["labels"])


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize(("recipe", "place"), [(FailsInHook(), "after_step"), (FailsInBatchLoss(), "batch_loss")])
def test_an_assert_outside_the_passes_is_found_too(on_gpus, recipe, place):
    result = on_gpus(recipe, slots=1)
    assert re.search(rf'File "{__file__}", line \d+, in {place}', result.error)
    assert len(re.findall("- indices", result.error)) == 4


@pytest.mark.long
@pytest.mark.simulated
def test_the_host_shows_what_another_nodes_repeat_has_found(on_gpus):
    for result in on_nodes(on_gpus, *[(Classifier(at=42),)] * 2):
        assert result.error.startswith("Rank 1 failed") and LABEL in result.error
        assert notes(result) == ['indices 42, 43 of dataset("train")']


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.usefixtures("toys_on_path")
def test_ctrl_c_skips_the_repeat(cli):
    job = cli.start(
        f"recipe={__file__}:Classifier", "recipe.in_repeat=hangs", "device=simulated", "slots=1", "run_dir=r"
    )
    until(Path("hanging").exists)
    job.send_signal(signal.SIGINT)
    assert cli.finish(job)[0] == 1 and "was stopped" in summary("r")["error"]
    assert cli.leftovers() == []


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.usefixtures("toys_on_path")
def test_under_torchrun_the_error_lists_the_steps_micro_batches(cli):
    sizes = (f"{key}={value}" for key, value in SIZES.items())
    job = f"recipe={__file__}:Classifier", *sizes, "device=simulated", "run_dir=r"
    code, output = cli.finish(cli.torchrun(2, "-m", "launcher.simulated", "-m", "launcher", *job))
    assert code == 1 and re.findall(r"- indices (\d+, \d+)", summary("r")["error"]) == ["40, 41", "44, 45"], output


MODULE = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self, split):
            super().__init__()
            self.split, self.layer = split, torch.nn.Linear(1, 3)

        def loader(self, split):
            labels = torch.arange(16) % 3 + 7 * (torch.arange(16) == 13) * (split == self.split)
            return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(16, 1), labels), 4)

        def train_dataloader(self):
            return self.loader("train")

        def val_dataloader(self):
            return self.loader("val")

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
"""


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize(("split", "examples"), [("train", ['indices 12, 13 of dataset("train")']), ("val", [])])
def test_a_lightning_module_is_repeated_too(run, split, examples):
    if not find_spec("lightning"):
        pytest.skip("lightning is not installed")
    Path("module.py").write_text(textwrap.dedent(MODULE))
    words = "recipe=lightning", "recipe.module._target_=module.py:Module", f"recipe.module.split={split}"
    result = run(None, *words, device="simulated", **{"max_length.epochs": 1})
    assert re.search(r'module.py", line \d+, in training_step', result.error), result.error
    assert notes(result) == examples
