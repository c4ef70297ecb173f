import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from launcher.config.amp import OpMoves
from launcher.errors import Refusal

half, single = torch.float16, torch.float32


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))


def output_dtypes(model):
    """A list that fills with the dtype that each child returns."""
    seen = []
    for child in model.children():
        child.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    return seen


def gradients(model, precision, loss):
    model.zero_grad()
    with precision.forward():
        value = loss(model)
    value.backward()
    return torch.cat([p.grad.float().flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    ("level", "weights", "outputs"),
    [
        ("O0", [single] * 3, [single] * 5),
        ("O1", [single] * 3, [half, half, single, single, half]),
        ("O2", [half, single, single], [half] * 5),
        ("O3", [half] * 3, [half] * 5),
    ],
)
def test_each_level_sets_weights_and_activations(precise, device, level, weights, outputs):
    model = mlp()
    seen = output_dtypes(model)
    with precise(model, device, level=level).forward():
        assert model(torch.randn(6, 4, device=device)).dtype == single
    assert [layer.weight.dtype for layer in model[:3]] == weights
    assert seen == outputs
    assert model[1].running_mean.any()


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_kind_of_norm_trains(precise, device, level, dtype):
    norms = [nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True, track_running_stats=True), nn.RMSNorm(5)]
    model = nn.Sequential(nn.Conv1d(4, 4, 1), *norms)
    precision = precise(model, device, level=level, dtype=dtype)
    assert gradients(model, precision, lambda m: m(torch.randn(3, 4, 5, device=device)).sum()).isfinite().all()
    assert {norm.weight.dtype for norm in norms} == {single if level == "O2" else precision.dtype}
    assert norms[1].running_mean.any()


def test_O2_keeps_parameters_and_their_ties(precise):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    weight = model[1].weight = model[0].weight
    precise(model, level="O2")
    assert model[0].weight is model[1].weight is weight
    assert weight.dtype == half


@pytest.mark.parametrize("gradient", [40000.0, 2.0**-24])
@pytest.mark.parametrize("loss", [lambda w, x: (w * x).mean(), lambda w, x: x @ w], ids=["mul", "matmul"])
def test_a_loss_may_use_a_low_parameter_directly(precise, gradient, loss):
    model = nn.ParameterDict({"w": torch.zeros(1)})
    precision = precise(model, level="O2")
    assert gradients(model, precision, lambda m: loss(m.w, torch.tensor([gradient]))).item() == gradient


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_the_outermost_call_is_the_boundary(precise, level):
    model = nn.ModuleDict({"g": nn.Sequential(nn.Linear(2, 2), nn.Tanh()), "d": nn.LSTM(2, 2)})
    seen = output_dtypes(model["g"])
    with precise(model, level=level).forward():
        fake = model["g"](torch.randn(3, 2))
        output, (hidden, _) = model["d"](input=fake)
    assert seen == [half, half]
    assert fake.dtype == output.dtype == hidden.dtype == single


def test_an_error_in_the_model_does_not_move_the_boundary(precise):
    model = mlp()
    with precise(model, level="O1").forward():
        with pytest.raises(RuntimeError):
            model(torch.randn(6, 3))
        assert model(torch.randn(6, 4)).dtype == single


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_kept_modules_run_in_fp32(precise, device, level):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2))
    seen = output_dtypes(model)
    with precise(model, device, level=level, keep_fp32=["1*"]).forward():
        model(torch.randn(3, 2, device=device))
    assert seen == [half, single, half]
    assert model[1][0].weight.dtype == single


def test_a_pattern_that_matches_nothing_is_refused(precise):
    with pytest.raises(Refusal, match="Did you mean head"):
        precise(nn.ModuleDict({"body": mlp(), "head": mlp()}), level="O1", keep_fp32=["haed"])


def test_two_precisions_take_turns(precise):
    x = torch.ones(2, 2)
    plain, moved = precise(level="O1"), precise(dtype="bf16", ops=OpMoves(fp32=["mm"], low=["exp"]))
    for _ in range(2):
        with plain.forward():
            assert (x.mm(x).dtype, x.exp().dtype) == (half, single)
            tag = torch.compiler.config.cache_key_tag
        with moved.forward():
            assert (x.mm(x).dtype, x.exp().dtype) == (single, torch.bfloat16)
            assert torch.compiler.config.cache_key_tag != tag


def test_outside_forward_and_after_close_torch_is_as_it_was(precise):
    model, x = mlp(), torch.randn(6, 4)
    expected, signature, tag = model(x), inspect.signature(model.forward), torch.compiler.config.cache_key_tag
    precision = precise(model, level="O1")
    with precision.forward():
        assert not torch.equal(model(x), expected)
    assert torch.equal(model(x), expected)
    assert inspect.signature(model.forward) == signature
    precision.close()
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.compiler.config.cache_key_tag == tag
    with torch.autocast("cpu", half):
        assert x.half().exp().dtype == half  # our lists would give fp32


def test_a_copy_of_the_model_uses_its_own_weights_under_the_same_precision(precise):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    precision = precise(model, level="O2")
    twin = copy.deepcopy(model)
    nn.init.constant_(twin[0].weight, 3.0)
    with precision.forward():
        output = twin(torch.ones(1))
    assert (output.item(), output.dtype) == (3.0, single)
    torch.save(twin, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=False).float()(torch.ones(1)).item() == 3.0


def test_a_weight_first_used_without_grad_still_gets_its_gradient(precise):
    def loss(model):
        with torch.no_grad():
            model(torch.ones(1))
        return model(torch.ones(1)).sum()

    model = nn.Linear(1, 1, bias=False)
    assert gradients(model, precise(model, level="O1"), loss).item() == 1


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(-1), nn.Linear(4, 4))

    def forward(self, x, call):
        return call(lambda h: self.block(h).tanh() * 1.7, self.first(x))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("in_loss", [False, True])
def test_checkpointing_changes_no_gradient(precise, device, level, reentrant, in_loss):
    model, x = Checkpointed(), torch.randn(3, 4, device=device)
    precision = precise(model, device, level=level, keep_fp32=["block.2"])

    def loss(call):
        # Called unbound, the model's forward is code of the loss, and its children are the boundary.
        return lambda m: (Checkpointed.forward(m, x, call) if in_loss else m(x, call)).square().sum()

    plain = gradients(model, precision, loss(lambda f, h: f(h)))
    saved = gradients(model, precision, loss(lambda f, h: checkpoint(f, h, use_reentrant=reentrant)))
    assert torch.equal(plain, saved)


def recurrent(kind):
    def loss(model, x):
        return model(pack_padded_sequence(x, [5, 4, 2], batch_first=True))[0].data.sum() + model(x)[0].sum()

    return lambda: kind(8, 8, num_layers=2, bidirectional=True, batch_first=True), loss


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), 2)


def encode(model, x):
    return model(x, mask=nn.Transformer.generate_square_subsequent_mask(5, x.device))[..., 0].sum()


MODELS = {"lstm": recurrent(nn.LSTM), "gru": recurrent(nn.GRU), "transformer": (encoder, encode)}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.005), ("bf16", 0.04)])
@pytest.mark.parametrize("name", MODELS)
def test_sequence_models_get_the_gradients_of_fp32(precise, device, name, level, dtype, tolerance):
    build, loss = MODELS[name]
    model, x = build(), torch.randn(3, 5, 8, device=device)
    exact = gradients(model, precise(model, device), lambda m: loss(m, x))
    rounded = gradients(model, precise(model, device, level=level, dtype=dtype), lambda m: loss(m, x))
    assert 0 < (rounded - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_transformer_in_eval_mode_goes_by_the_lists_too(precise, device, level):
    model, x = encoder(), torch.randn(3, 5, 8, device=device)
    padding = torch.arange(5, device=device).expand(3, 5) > 3
    with precise(model, device, level=level).forward(), torch.no_grad():
        assert torch.equal(
            model.train()(x, src_key_padding_mask=padding), model.eval()(x, src_key_padding_mask=padding)
        )


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_compiled_model_is_one_graph_with_the_same_gradients(precise, level):
    model, x = mlp(), torch.randn(6, 4)
    precision = precise(model, level=level, keep_fp32=["4"], ops=OpMoves(fp32=["relu"]))
    eager = gradients(model, precision, lambda m: F.mse_loss(m(x), x[:, :2]))
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    gradients(model, precision, lambda m: F.mse_loss(m(x), x[:, :2]))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = gradients(model, precision, lambda m: F.mse_loss(m(x), x[:, :2]))
    assert (compiled - eager).norm() < 1e-3 * eager.norm()


def test_compiled_code_never_serves_another_policy(precise):
    results = []
    for moves in (OpMoves(), OpMoves(fp32=["linear"])):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 1000.0)
        with precise(model, level="O1", ops=moves).forward():
            results.append(torch.compile(model, backend="aot_eager")(torch.tensor([1000.0])).item())
    assert results == [torch.inf, 1e6]


def test_the_compiler_leaves_our_kernels_alone_after_a_graph_break(precise):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model, x = nn.LSTM(4, 4), torch.randn(3, 4)  # the compiler does not trace an LSTM
    torch.compiler.reset()
    with precise(model, level="O1").forward():
        assert torch.equal(torch.compile(model, backend=backend)(x)[0], model(x)[0])
    assert not any("aten" in code or "half" in code for code in graphs)
