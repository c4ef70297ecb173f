import copy
import math
import shlex
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.cli.ops_table import print_lists, print_trace
from launcher.config.amp import AMPConfig, OpMoves
from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.precision.diagnose.recorder import OpRecord
from launcher.precision.diagnose.replay import Pass, StepReplay
from launcher.precision.diagnose.trace import diagnose, trace


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def settings_of(text):
    """The settings that each suggestion in a diagnosis stands for."""
    for line in text.splitlines():
        if line.startswith(("Try ", "or ")):
            pairs = (override.removeprefix("amp.").split("=") for override in shlex.split(line)[1:])
            values = {key: yaml.safe_load(value) for key, value in pairs}
            moves = {key[4:]: list(values.pop(key)) for key in list(values) if key.startswith("ops.")}
            if "min_scale" in values:
                values["min_scale"] = float(values["min_scale"])
            yield values | ({"ops": OpMoves(**moves)} if moves else {})


@pytest.fixture
def diagnosed(precise):
    """Diagnoses a model on one input, after checking that every suggestion in the text cures it."""

    def run(model, x, **settings):
        x, original = torch.tensor([[x]]), copy.deepcopy(model)
        precision = precise(model, **settings)
        before = copy.deepcopy(model.state_dict())
        text = diagnose(StepReplay(model, precision, [Pass(lambda: model(x).sum())]), 1.0)
        assert all(parameter.grad is None for parameter in model.parameters())
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
        for cure in settings_of(text):
            cured = copy.deepcopy(original)
            assert not check_rules(Config(amp=AMPConfig(**settings | cure)))
            with precise(cured, **settings | cure).forward():
                loss = cured(x).sum()
            (loss * cure.get("min_scale", 1.0)).backward()
            assert loss.isfinite() and all(p.grad.isfinite().all() for p in cured.parameters()), cure
        return text

    return run


def test_a_trace_has_the_ops_that_the_lists_act_on(precise):
    model = chain(fc=linear(2.0), act=nn.ReLU(), grow=Apply(torch.exp), head=linear(1.0))
    precision = precise(model, level="O1", keep_fp32=["head"])
    records = trace(model, precision, lambda: F.l1_loss(model(torch.tensor([[3.0]])), torch.zeros(1, 1)))
    assert records[0] == OpRecord("fc", "linear", "low", ("fp32", "fp32"), ("fp16",), 6.0, 65504.0)
    assert [(r.module, r.op, r.op_list, r.dtypes_out) for r in records[1:] if r.dtypes_in] == [
        ("act", "relu", "follow", ("fp16",)),
        ("grow", "exp", "fp32", ("fp32",)),
        ("head", "mm", "", ("fp32",)),
        (None, "l1_loss", "fp32", ("fp32",)),
    ]
    assert records[2].largest == pytest.approx(math.exp(6))


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_a_trace_changes_nothing(precise, level):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), torch.randn(4, 2)
    precision, random_state = precise(model, level=level), torch.get_rng_state()
    assert {"0", "1", "2"} <= {record.module for record in trace(model, precision, lambda: model(x).sum())}
    assert model[1].num_batches_tracked == 0 and not model[1].running_mean.any()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_finite_step_has_no_diagnosis(diagnosed):
    assert diagnosed(chain(fc=linear(2.0)), 3.0, level="O1") == ""


def test_the_op_that_overflows_is_named_and_moved(diagnosed):
    text = diagnosed(chain(fc=linear(300.0), square=Apply(lambda x: x * x)), 1.0, level="O1")
    assert "mul in module square" in text and "Inputs up to 300 gave inf in fp16" in text
    assert "Try amp.ops.fp32=[mul]\nor amp.keep_fp32=[square]\nor amp.dtype=bf16" in text


def test_the_cure_covers_the_op_that_would_overflow_next(diagnosed):
    model = chain(fc=linear(300.0), square=Apply(lambda x: x * x), head=linear(0.01))
    text = diagnosed(model, 1.0, level="O1")
    assert "amp.ops.fp32=[mul,linear]" in text and "amp.keep_fp32=[square,head]" in text


def test_the_cure_takes_an_op_out_of_the_list_it_was_moved_to(diagnosed):
    model = chain(fc=linear(1.0), grow=Apply(lambda x: x.exp().log()))
    text = diagnosed(model, 12.0, level="O1", ops=OpMoves(low=["exp"], fp32=["tanh"]))
    assert "Try amp.ops.low=[] amp.ops.fp32=[tanh,exp]" in text


@pytest.mark.parametrize("level, fix", [("O2", "amp.keep_fp32=[grow]"), ("O3", "amp.level=O1")])
def test_a_low_model_is_fixed_by_module_or_level(diagnosed, level, fix):
    text = diagnosed(chain(fc=linear(1.0), grow=Apply(lambda x: x.exp().log())), 12.0, level=level)
    assert "exp in module grow" in text and f"Try {fix}\n" in text


def test_an_in_place_op_is_fixed_by_module(diagnosed):
    text = diagnosed(chain(fc=linear(1.0), grow=Apply(lambda x: x.clone().exp_().log())), 12.0, level="O1")
    assert "exp_ in module grow" in text and "Try amp.keep_fp32=[grow]" in text


def test_a_mode_is_fixed_without_contradicting_it(diagnosed):
    text = diagnosed(chain(fc=linear(300.0)), 300.0, precision_mode="allow_fp32_to_fp16")
    assert "amp.dtype=bf16 amp.precision_mode=allow_fp32_to_bf16" in text


def test_a_mask_is_not_blamed(diagnosed):
    def attend(x):
        scores = x.expand(1, 2).masked_fill(torch.tensor([False, True]), -math.inf)
        return x * (scores + torch.tensor([0.0, -math.inf])).softmax(-1)[:, :1]

    assert diagnosed(chain(fc=linear(1.0), attend=Apply(attend)), 1.0, level="O1") == ""
    text = diagnosed(chain(fc=linear(1.0), attend=Apply(attend), head=linear(300.0)), 300.0, level="O1")
    assert "linear in module head" in text


def test_an_overflow_in_the_backward_pass_asks_for_a_lower_scale(diagnosed):
    text = diagnosed(chain(a=linear(0.001), b=linear(1000.0), c=linear(1000.0)), 1.0, level="O1")
    assert "MmBackward0 in module b, in the backward pass at loss scale 1" in text
    assert "Try amp.init_scale=0.0625 amp.min_scale=0.0625" in text


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_is_diagnosed(precise, reentrant):
    model, x = chain(a=linear(0.001), b=linear(1000.0), c=linear(1000.0)), torch.ones(1, 1, requires_grad=True)
    passes = [Pass(lambda: checkpoint(model, x, use_reentrant=reentrant).sum())]
    text = diagnose(StepReplay(model, precise(model, level="O1"), passes), 1)
    assert "in module b, in the backward pass" in text


def test_bad_inputs_and_weights_are_told_apart(diagnosed):
    assert diagnosed(chain(fc=linear(1.0)), math.nan, level="O1").startswith("The input batch was not finite")
    assert diagnosed(chain(fc=linear(math.inf)), 1.0, level="O2").startswith("The weight fc.weight was not finite")


@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_fault_that_fp32_has_too_gets_no_override(diagnosed, level):
    text = diagnosed(chain(fc=linear(1.0), root=Apply(torch.sqrt)), -1.0, level=level)
    assert "sqrt in module root" in text and "in fp32 too" in text and "amp." not in text


def test_the_table_shows_names_as_they_are_and_joins_like_calls(capsys):
    print_trace([OpRecord("[red]fc", "mm", "low", ("fp32", "fp32"), ("fp16",), size, 65504.0) for size in (1, 32752)])
    row = capsys.readouterr().out.splitlines()[1]
    assert row.split() == ["[red]fc", "mm", "low", "fp32", "fp16", "2", "3.28e+04", "50.00%"]


def test_the_printed_lists_show_moves(capsys):
    print_lists(AMPConfig(level="O1", ops=OpMoves(low=["softmax"])))
    low, fp32, follow, widest = (part.split() for part in capsys.readouterr().out.split("\n\n")[:4])
    assert {"mm", "softmax*"} <= set(low) and "exp" in fp32 and "relu" in follow and "add" in widest
    assert "softmax" not in fp32


def test_the_cause_that_no_scale_cures_is_blamed_in_whichever_micro_batch_it_is(precise):
    model = chain(a=linear(300.0), b=linear(0.001))
    passes = [Pass(lambda x=x: model(torch.tensor([[x]])).sum()) for x in (1.0, 1.0, 300.0)]
    precision = precise(model, level="O1")
    assert "backward pass at loss scale 65536" in diagnose(StepReplay(model, precision, passes[:2]), 65536)
    text = diagnose(StepReplay(model, precision, passes), 65536)
    assert "linear in module a.\n" in text and "init_scale" not in text


def block(gain):
    """Turns 1 into 1. On the way, `wo` gives 100 times `gain`."""
    return chain(wi=linear(100.0), wo=linear(gain), out=Apply(lambda x: x / 100 / gain))


@pytest.mark.parametrize(
    "gains, kept",
    [
        ((1000.0, 1.0, 1000.0), "[blocks.0.wo,blocks.2.wo]"),
        ((1000.0, 1.0, 300.0), "[blocks.0.wo,blocks.2.wo]"),  # 30,000 is close to the limit
        ((1000.0,) * 20, "[blocks.*.wo]"),
    ],
)
def test_the_fix_covers_every_block_that_overflows_or_nearly_does(precise, gains, kept):
    model = chain(blocks=nn.Sequential(*map(block, gains)))
    passes = [Pass(lambda: model(torch.ones(1, 1)).sum())]
    first = diagnose(StepReplay(model, precise(model, level="O2"), passes), 1.0).splitlines()[2]
    assert shlex.split(first) == ["Try", f"amp.keep_fp32={kept}"]


def test_a_replay_that_raises_is_reported_and_does_not_end_the_run(precise):
    def out_of_memory():
        raise torch.OutOfMemoryError("no room")

    model = chain(fc=linear(1.0))
    text = diagnose(StepReplay(model, precise(model, level="O1"), [Pass(out_of_memory)]), 1.0)
    assert text == "The step could not be run again to find out more: OutOfMemoryError: no room"
    assert model.fc.weight.requires_grad
