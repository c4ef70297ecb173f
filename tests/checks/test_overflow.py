"""Skipped steps in whole runs: when they are explained, when they fail the run, and that the printed fixes work."""

import math
import random
import re
import shlex
import shutil
from collections import OrderedDict
from contextlib import closing

import pytest
import torch
from torch import nn

import launcher
from launcher import AMPConfig, Phase, Recipe
from launcher.checks.overflow import watch
from launcher.config.compose.composer import Request, compose
from launcher.precision.scale import LossScale
from launcher.runs.resume import carry_over, saved_form
from tests.families import T5, Family, translation
from tests.toys import INF, Net, Toy, column, records, same_weights, weight


class Outliers(Recipe):
    """After `wo`, every `every`-th example has a value of 100,000, which fp16 cannot hold."""

    def __init__(self, every=16):
        self.every = every

    def build_model(self):
        model = nn.Sequential()
        for name, module in {"wo": nn.Linear(4, 4, False), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 1)}.items():
            model.add_module(name, module)
        model.wo.weight.data = 100 * torch.eye(4)
        return model

    def dataset(self, split):
        x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
        x[self.every - 1 :: self.every, 0] = 1000
        return torch.utils.data.TensorDataset(x, x[:, 1:2].sign()) if split == "train" else None

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def fixes_in(text):
    return [shlex.split(fix) for fix in re.findall(r"^ *(?:Try|or) (.*)", text, re.M)]


def notes_of(result):
    return [event["reason"] for event in records(result.run_dir, "events.jsonl") if event["kind"] == "overflow"]


def test_the_first_loss_that_is_not_finite_is_explained_and_the_end_counts_the_skips(train, capsys):
    result = train(Outliers(), "amp.level=O1", "amp.init_scale=1024", global_batch_size=8, shuffle=False)
    assert column(result, "skipped") == [False, True] * 6 and set(column(result, "loss_scale")) == {1024}
    first, last = notes_of(result)
    assert first.startswith("Step 2 was skipped.") and "on rank 1" in first and "linear in module wo" in first
    assert fixes_in(first) == [["amp.keep_fp32=[wo]"], ["amp.ops.fp32=[linear]"], ["amp.dtype=bf16"]]
    assert last.startswith("6 of 12 steps were skipped")
    output = capsys.readouterr().out
    assert first in output and "module wo" in output.partition(last)[2]


@pytest.mark.long
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_a_run_without_an_update_fails_and_resumes_with_each_printed_fix(run, train, tmp_path, level):
    job = {"global_batch_size": 8, "slots": 1, "checkpoint.every": 5, "optimizer.eps": 1e-4}
    failed = run(Outliers(every=1), f"amp.level={level}", **job)
    assert failed.exit_code == 1 and "All 12 steps were skipped" in failed.error and "module wo" in failed.error
    assert len(fixes_in(failed.error)) == (2 if level == "O2" else 3)
    for number, fix in enumerate(fixes_in(failed.error)):
        folder = shutil.copytree(failed.run_dir, tmp_path / f"copy-{number}")
        resumed = train(Outliers(every=1), *fix, "max_length.steps=20", resume=folder, slots=1)
        assert column(resumed, "loss_scale")[10] == (1 if "amp.dtype=bf16" in fix else 65536)
        assert None not in column(resumed, "loss")[10:] and not any(column(resumed, "skipped")[15:])


@pytest.mark.parametrize(
    "started, fix, scale",
    [
        ("amp=default", "amp.dtype=bf16", 1),
        ("amp=fp16_static", "amp.dtype=bf16", 1),
        ("amp=fp16_static", "amp.init_scale=16", 16),
        ("amp.level=O2", "amp.init_scale=0.0625 amp.min_scale=0.0625", 0.0625),
        ("amp.level=O2", "'amp.keep_fp32=[blocks.*.wo,\"1.10\"]'", 65536),
        ("amp.level=O2 amp.init_scale=8", "amp.level=O0", 1),
        ("amp.level=O3 exchange=ddp", "amp.level=O1 amp.ops.fp32=[mul]", 65536),
        ("amp.precision_mode=force_fp16", "amp.dtype=bf16 amp.precision_mode=allow_mix_precision_bf16", 1),
    ],
)
def test_a_resume_accepts_every_kind_of_fix(tmp_path, started, fix, scale):
    earlier = compose(Request(started.split())).config
    (tmp_path / "config.yaml").write_text(saved_form(earlier))
    resumed = compose(Request([f"resume={tmp_path}", *shlex.split(fix)])).config
    collapsed = LossScale(earlier.amp, 4.0, skips_in_a_row=49).state_dict()
    amp = carry_over(earlier, resumed, lambda message: None).amp
    assert LossScale.restored(amp, collapsed) == LossScale(amp, scale)


class Inverse(nn.Module):
    def forward(self, x):
        return x.reciprocal()


class Steep(Toy):
    """The loss is finite. In fp16, the slope of 1/x at 0.002 is not, however small the loss scale is."""

    def build_model(self):
        model = nn.Sequential(OrderedDict(linear=nn.Linear(1, 1, bias=False), inverse=Inverse()))
        nn.init.ones_(model.linear.weight)
        return model

    def loss(self, model, batch):
        return model(batch[:, None]).mean() * 1e-6


def test_a_scale_that_keeps_coming_down_is_explained_if_no_scale_would_help(toy):
    result = toy(Steep([1, 0.002] * 5), "amp.level=O2", global_batch_size=1, slots=1)
    assert column(result, "skipped") == [False, True] * 5
    first, last = notes_of(result)
    assert first.startswith("Step 8 was skipped.") and fixes_in(first)[0] == ["amp.keep_fp32=[inverse]"]
    assert last.startswith("5 of 10 steps")


def test_a_scale_that_has_collapsed_starts_afresh_with_the_fix(run, train):
    job = {"global_batch_size": 2, "slots": 1, "checkpoint.every": 5, "amp.max_skips": 7}
    failed = run(Steep([0.002] * 16), "amp.level=O2", **job)
    assert column(failed, "loss_scale")[-1] == 1024 and "in the backward pass at any loss scale" in failed.error
    assert fixes_in(failed.error)[0] == ["amp.keep_fp32=[inverse]"]
    resumed = train(Steep([0.002] * 16), *fixes_in(failed.error)[0], resume=failed.run_dir, slots=1)
    assert column(resumed, "loss_scale")[4:] == [4096] + [65536] * 3 and resumed.summary["skipped"] == 5


def test_a_scale_that_is_only_too_high_is_not_explained_unless_nothing_was_trained(run, toy, capsys):
    class Linear(Toy):
        def build_model(self):
            return nn.Linear(1, 1, bias=False)

        def loss(self, model, batch):
            return model(batch[:, None]).mean()

    # Each larger example overflows once, at the scale that the one before it has left.
    data = [1, 0, 2, 0, 4, 0, 8, 0, 16] + [0] * 5
    result = toy(Linear(data), "amp.level=O1", global_batch_size=1, slots=1)
    assert column(result, "skipped") == [x > 0 for x in data]
    assert notes_of(result) == ["5 of 14 steps were skipped, so their data were not trained on."]
    assert "To start where it ended, use amp.init_scale=2048\n" in capsys.readouterr().out
    failed = run(Linear([2.0] * 2), "amp.level=O1", global_batch_size=1, slots=1)
    assert "All 2 steps were skipped" in failed.error and fixes_in(failed.error)[0] == ["amp.init_scale=2048"]


def test_a_phase_without_an_update_does_not_cost_the_training_of_the_others(toy):
    class Two(Toy):
        def build_model(self):
            model = super().build_model()
            model.other = nn.Linear(1, 1)
            return model

        def phases(self, model):
            broken = Phase("broken", parameters=model.other, loss=lambda model, batch: model.other.bias * math.nan)
            return [Phase("sound", parameters=[model.w], loss=self.loss), broken]

    result = toy(Two(), global_batch_size=4, slots=1)
    assert weight(result) == -2 and notes_of(result)[0].startswith("Step 1 of broken was skipped.")


class Spiked(Net):
    """Has dropout, BatchNorm and state of its own. One example overflows in fp16."""

    def __init__(self, explained=True):
        super().__init__(dropout=0.3, norm=True)
        self.explained, self.seen = explained, []

    def dataset(self, split):
        data = super().dataset(split)
        if split == "train":
            data.x[11] = 1e6
        return data

    def build_model(self):
        if not self.explained:
            watch.find_cause = lambda *_: "Not looked for."
        return super().build_model()

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1]) * self.factor()

    @torch.compiler.disable
    def factor(self):
        self.calls += 1
        self.seen.append(random.random())
        return torch.tensor(1 + self.calls / 100 + sum(self.seen) / 100)


@pytest.mark.parametrize(
    "settings",
    [
        {"amp.level": "O1", "exchange": "ddp", "aggregation_frequency": 2},
        pytest.param({"amp.level": "O2", "slots": 3, "micro_batch_size": 3}, marks=pytest.mark.long),
        pytest.param({"amp.level": "O1", "compile": True, "slots": 1}, marks=pytest.mark.long),
        pytest.param(
            {"amp.level": "O2", "device": "cuda", "sync_batchnorm": True, "drop_last": True},
            marks=[pytest.mark.gpus(2), pytest.mark.long],
        ),
    ],
    ids=["ddp", "idle slot", "compiled", "gpus"],
)
def test_a_diagnosis_leaves_no_trace_in_the_run(train, settings):
    job = {"global_batch_size": 6, "shuffle": False, "amp.init_scale": 64, "max_length.steps": 4, **settings}
    explained, plain = train(Spiked(), **job), train(Spiked(explained=False), **job)
    assert fixes_in(notes_of(explained)[0]) and "Not looked for." in notes_of(plain)[0]
    assert explained.summary["skipped"] == 1
    assert same_weights(explained, plain) and explained.metrics() == plain.metrics()


def test_data_that_are_not_finite_get_no_precision_fix(toy):
    (note,) = notes_of(toy(Toy([1, INF, 1, 1]), "amp.level=O1", "amp.init_scale=8", global_batch_size=2))
    assert "The input batch was not finite" in note and not fixes_in(note)


@pytest.mark.long
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_t5_with_large_outputs_in_two_blocks_gets_the_smallest_fix_first(capsys, one_thread, level):
    """As in google/flan-t5-small, `wo` overflows in some of the encoder's blocks, and only in fp16."""
    family = Family(
        "T5ForConditionalGeneration", T5 | {"num_layers": 4, "feed_forward_proj": "gated-gelu"}, translation
    )
    names = [f"encoder.block.{number}.layer.1.DenseReluDense.wo" for number in (1, 3)]

    def skipped_steps(**settings):
        torch.manual_seed(0)
        model, data = family.build(), [family.example() for _ in range(56)]
        for name in names:
            model.get_submodule(name).weight.data *= 50_000
        with launcher.join("cpu") as team:
            amp = AMPConfig(level=level, init_scale=64, **settings)
            with closing(launcher.Trainer(model, torch.optim.SGD(model.parameters()), team, amp=amp)) as trainer:
                steps = launcher.Loader(data, team, global_batch_size=4)
                return sum(trainer.step(step, lambda model, batch: model(**batch).loss).skipped for step in steps)

    assert skipped_steps() > 7
    assert fixes_in(capsys.readouterr().out)[0] == [f"amp.keep_fp32=[{','.join(names)}]"]
    assert skipped_steps(keep_fp32=names) == 0
