"""`amp.fp8`: torchao's numbers, on the model's own modules."""

import copy
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher import AMPConfig, Recipe, Refusal, TrainingError
from launcher.cli.main import main
from launcher.compare import Mismatch, ModelComparer
from launcher.config.compose.composer import Request, compose
from launcher.distributed import accelerator
from launcher.precision import float8
from launcher.precision.diagnose.trace import trace
from launcher.precision.levels import Precision, resolve_amp
from tests.families import FAMILIES, collate_family
from tests.toys import column, distance, printed, same_weights

CPU = torch.device("cpu")
FP8 = AMPConfig(fp8=True)
pytestmark = pytest.mark.usefixtures("one_thread")


def amp_of(*overrides):
    return compose(Request(overrides)).config.amp


def mlp():
    return nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(inplace=True), nn.Linear(32, 16), nn.Linear(16, 1))


def test_the_key_alone_means_bf16_at_o1():
    assert amp_of("amp.fp8=true") == amp_of("amp=none", "amp.fp8=true") == AMPConfig(level="O1", dtype="bf16", fp8=True)
    assert amp_of("amp.fp8=true", "amp.level=O2").dtype == "bf16"
    stored = Path(__file__).parents[1] / "data/run-v1/config.yaml"
    assert amp_of(f"config={stored}", "amp.fp8=true").dtype == "bf16"


def test_a_precision_mode_is_refused():
    with pytest.raises(Refusal) as refused:
        amp_of("amp.fp8=true", "amp.precision_mode=allow_mix_precision")
    assert [problem.rule for problem in refused.value.problems] == ["fp8-ops"]


def test_an_older_gpu_and_a_missing_torchao_are_refused(monkeypatch):
    monkeypatch.setattr(accelerator, "start_driver", lambda: None)
    monkeypatch.setattr(accelerator, "gpu_name", lambda device: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(Refusal, match=r"(?s)on A100.*no float8 instructions"):
        resolve_amp(FP8, torch.device("cuda", 0))
    monkeypatch.setattr(float8, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match="pip install torchao"):
        resolve_amp(FP8, CPU)


class WithAdapter(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.extra = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return super().forward(x) * self.extra


def test_the_note_names_the_layers_that_are_left_out():
    layers = {"a": nn.Linear(16, 16), "odd": nn.Linear(16, 10), "own": WithAdapter(), "head": nn.Linear(16, 16)}
    model = nn.ModuleDict(layers | {"attention": nn.MultiheadAttention(16, 2)})
    with closing(Precision(AMPConfig(fp8=True, keep_bf16=["head"]), CPU)) as precision:
        precision.apply(model)
    assert precision.note.split("\n  ") == [
        "1 of 5 linear layers run in float8.",
        "Not in float8: odd (a size is not a multiple of 16).",
        "Not in float8: own (it has a forward() of its own).",
        "Not in float8: head (kept by the config).",
        "Not in float8: attention.out_proj (MultiheadAttention does not call it).",
    ]
    with pytest.raises(Refusal, match="no linear layer that can run in float8"):
        Precision(FP8, CPU).apply(nn.Linear(16, 10))
    with pytest.raises(Refusal, match=r"amp\.keep_bf16 names hed"):
        Precision(AMPConfig(fp8=True, keep_bf16=["hed"]), CPU).apply(model)


@pytest.mark.long  # torchao takes seconds to import.
def test_a_product_worked_out_by_hand():
    layer, calls = nn.Linear(16, 16, bias=False).eval(), []
    layer.weight.data = torch.eye(16)
    layer.register_forward_hook(lambda *_: calls.append(1))
    x = torch.zeros(1, 16)
    x[0, :3] = torch.tensor([448.0, 21.5, 1.03])
    with closing(Precision(FP8, CPU)) as precision:
        precision.apply(layer)
        with precision.forward():
            # With 448 the scale is 1, and e4m3 has 3 bits after the leading one.
            assert layer(x)[0, :3].tolist() == [448, 22, 1]
            assert layer(x[:0]).shape == (0, 16)
        record, *_ = trace(layer, precision, lambda: layer(x).sum())
    assert (record.op, record.op_list, record.dtypes_out, record.largest) == ("float8_linear", "fp8", ("bf16",), 448)
    assert len(calls) == 3 and not layer.training and torch.equal(layer(x), x)


class Regression(Recipe):
    """Example 13 makes the gradient infinite, and leaves the loss finite."""

    def __init__(self, overflow=True):
        self.overflow = overflow

    def build_model(self):
        return mlp()

    def dataset(self, split):
        x = torch.randn(48, 16, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.TensorDataset(x, (torch.arange(48) == 13) & self.overflow & (split == "train"))

    def blocks(self, model):
        return [model[2]]

    def loss(self, model, batch):
        y = model(batch[0]).float()[:, 0]
        loss = nn.functional.mse_loss(y, batch[0][:, 0])
        return loss + (y - y.detach()).sum().sqrt() if batch[1].any() else loss


def loop_with_torchao(recipe):
    """Plain SGD on a model that torchao has converted, with steps of 12 examples in micro-batches of 2."""
    from torchao.float8 import convert_to_float8_training

    torch.manual_seed(0)
    model, data = recipe.build_model(), recipe.dataset("train")
    start, model[1].inplace = copy.deepcopy(model.state_dict()), False
    convert_to_float8_training(model, module_filter_fn=lambda layer, _: layer.out_features > 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(0, 48, 12):
        model.zero_grad()
        for at in range(step, step + 12, 2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = recipe.loss(lambda x: model(x.bfloat16()), data[at : at + 2])
            (loss / 2).backward()
        for parameter in model.parameters():
            parameter.grad /= 3
        if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            optimizer.step()
    return start, model.state_dict()


JOB = ("amp.fp8=true", "optimizer=sgd", "optimizer.lr=0.1", "shuffle=false")
SIZES = {"global_batch_size": 6, "aggregation_frequency": 2, "micro_batch_size": 2}


@pytest.mark.long
def test_a_run_is_torchaos_loop_on_any_slots_through_a_skipped_step_and_a_resume(train):
    whole = train(Regression(), *JOB, reproducible=True, slots=1, **SIZES)
    start, plain = loop_with_torchao(Regression())
    assert distance(whole.state_dict(), plain) < 1e-4 * distance(start, plain)
    assert column(whole, "skipped") == [False, True, False, False] and whole.summary["dtype"] == "fp8"
    assert "2 of 3 linear layers run in float8" in printed(whole) and "Failed to load" not in printed(whole)
    assert "came from SqrtBackward0 in the recipe's loss" in printed(whole)
    first = train(Regression(), *JOB, "max_length.steps=3", reproducible=True, slots=3, **SIZES)
    resumed = train(Regression(), "max_length.steps=4", resume=first.run_dir, activation_checkpointing=True)
    assert same_weights(resumed, whole)


@pytest.mark.long
@pytest.mark.gpus(3)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_on_gpus_the_rows_need_not_be_a_multiple_of_16(train, level):
    run = train(Regression(), *JOB, f"amp.level={level}", device="cuda", slots=3, **SIZES)
    start, plain = loop_with_torchao(Regression())
    assert distance(run.state_dict(), plain) < 0.1 * distance(start, plain) and run.summary["skipped"] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "options, tolerance", [((), 1e-4), pytest.param(("amp.level=O2", "device=cuda"), 0.1, marks=pytest.mark.gpus(2))]
)
def test_a_sharded_and_checkpointed_model_is_torchaos_loop_too(train, options, tolerance):
    run = train(Regression(), *JOB, *options, shard_model=True, activation_checkpointing=True, slots=2, **SIZES)
    start, plain = loop_with_torchao(Regression())
    assert distance(run.state_dict(), plain) < tolerance * distance(start, plain)
    assert column(run, "skipped") == [False, True, False, False]
    assert "came from SqrtBackward0 in the recipe's loss" in printed(run)


@pytest.mark.long
def test_ops_and_compare_show_it(capsys):
    assert main(["ops", "recipe=gpt", "device=cpu", "amp.fp8=true", "global_batch_size=2"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "float8_linear" in line]
    assert len(rows) >= 8 and all("fp8" in row for row in rows)
    job = "recipe=gpt device=cpu global_batch_size=4 max_length.steps=2 recipe.validation_tokens=256"
    comparer = ModelComparer({"fp32": job, "fp8": f"{job} amp.fp8=true activation_checkpointing=true"})
    comparer.compare()
    assert 0.02 < comparer.largest_errors["fp8"]["grad:(all)"] < 0.2
    with pytest.raises(Mismatch):
        ModelComparer({"fp32": job, "fp8": f"{job} amp.fp8=true optimizer.lr=0.01"}).compare()


def converted_by_torchao(model):
    """GPT-2's Conv1D layers become `nn.Linear` first. Their weights are transposed views of the old ones."""
    from torchao.float8 import convert_to_float8_training

    for name, old in list(model.named_modules()):
        if type(old).__name__ == "Conv1D":
            new = nn.Linear(*old.weight.shape)
            new.weight, new.bias = nn.Parameter(old.weight.detach().t()), old.bias
            model.set_submodule(name, new)
    convert_to_float8_training(model, module_filter_fn=lambda m, _: m.in_features % 16 == m.out_features % 16 == 0)
    for layer in model.modules():
        if type(layer).__name__ == "Float8Linear":  # It casts its input only under CUDA's autocast.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt2", "llama", "switch"])
def test_models_of_transformers_get_the_gradients_of_torchaos_conversion(name):
    def gradient(amp, convert=lambda model: model):
        torch.manual_seed(0)
        model, batch = family.build(), collate_family([family.example() for _ in range(3)])
        with closing(Precision(amp, CPU)) as precision:
            precision.apply(convert(model).eval())
            with precision.forward():
                loss = model(**batch).loss
            loss.backward()
        # The input embedding is before all layers, so its gradient depends on each of them.
        return model.get_input_embeddings().weight.grad

    family = FAMILIES[name]
    found, expected = gradient(FP8), gradient(AMPConfig.bf16(), converted_by_torchao)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(found, gradient(AMPConfig.bf16()))


@pytest.mark.long
@pytest.mark.parametrize("frozen", ["rows", "weight"])
def test_only_the_gradient_that_is_needed_is_computed(frozen):
    def run(without):
        torch.manual_seed(0)
        operands = {"rows": torch.randn(64, 32).bfloat16(), "weight": torch.randn(32, 16).bfloat16()}
        for name, each in operands.items():
            each.requires_grad_(name != without)
        kept = []
        with torch.profiler.profile() as profile:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
                output = float8.float8_product()(*operands.values(), None)
            output.backward(torch.randn_like(output))
        products = sum(event.name == "aten::_scaled_mm" for event in profile.events())
        return products, kept, next(each.grad for name, each in operands.items() if name != frozen)

    (all_products, _, expected), (products, kept, gradient) = run(None), run(frozen)
    assert (all_products, products) == (3, 2)
    assert kept == [(64, 32) if frozen == "rows" else (32, 16)]
    assert torch.equal(gradient, expected)


@pytest.mark.long
def test_a_gradient_penalty_is_refused(precise):
    model, x = nn.Linear(16, 16), torch.randn(2, 16, requires_grad=True)
    with precise(model, fp8=True).forward(), pytest.raises(TrainingError, match=r"amp\.keep_bf16"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
