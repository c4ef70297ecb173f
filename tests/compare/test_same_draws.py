"""Jobs under comparison draw the same random numbers, whatever their dtype and device."""

import copy
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher import Recipe, Refusal
from launcher.cli.main import main
from launcher.compare import Mismatch, ModelComparer
from launcher.compare.same_draws import SameDraws
from launcher.data.seeding import seed_generators

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
OTHERS = [
    (CPU, torch.bfloat16),
    pytest.param(GPU, torch.float32, marks=pytest.mark.gpus(1)),
    pytest.param(GPU, torch.float16, marks=pytest.mark.gpus(1)),
]
DRAWS = {
    "dropout": nn.Dropout(0.4),
    "in place": lambda x: F.dropout(x * 1, 0.4, inplace=True),
    "channels last": lambda x: F.dropout(x.contiguous(memory_format=torch.channels_last) if x.is_cuda else x),
    "feature dropout": nn.Dropout2d(),
    "alpha dropout": nn.AlphaDropout(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "checkpointed": lambda x: checkpoint(F.dropout, x, use_reentrant=False).square(),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape, dtype=x.dtype, device=x.device),
    "normal": lambda x: x * torch.normal(x.detach(), 0.5),
    "drop-path": lambda x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.5),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
    "randperm": lambda x: x[torch.randperm(len(x), device=x.device)],
    "randint": lambda x: x * torch.randint(3, x.shape, device=x.device),
    "multinomial": lambda x: x[torch.multinomial(x.new_ones(len(x)), len(x))],
}


def result_and_gradient(function, x, device, dtype):
    x = x.to(device, dtype, copy=True).requires_grad_()
    with closing(SameDraws(device)) as draws:
        seed_generators(3, device)
        result = draws.watch(function)(x)
        result.sum().backward()
    assert (result.device, result.dtype) == (device, dtype) and not draws.unequal
    return result.detach().cpu().float(), x.grad.cpu().float()


@pytest.mark.parametrize("device, dtype", OTHERS, ids=str)
def test_each_kind_of_draw_is_that_of_plain_fp32_on_the_cpu(device, dtype):
    x = torch.rand(8, 4, 4, 8, generator=torch.Generator().manual_seed(0)) + 0.5
    for name, function in DRAWS.items():
        torch.default_generator.manual_seed(3)
        plain = function(leaf := x.clone().requires_grad_())
        expected = plain.detach(), torch.autograd.grad(plain.sum(), leaf)[0]
        found = result_and_gradient(function, x, device, dtype)
        torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03, msg=name)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers_is_the_same(kind):
    layers, x = kind(8, 8, 3, dropout=0.5, batch_first=True), torch.randn(4, 5, 8)
    on_gpu = copy.deepcopy(layers).to(GPU, torch.float16)
    expected = result_and_gradient(lambda x: layers(x)[0], x, CPU, torch.float32)
    found = result_and_gradient(lambda x: on_gpu(x)[0], x, GPU, torch.float16)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@pytest.mark.gpus(1)
def test_fused_kernels_are_turned_off_only_where_they_would_draw():
    seen, cuda, x = set(), torch.backends.cuda, torch.ones(1, 1, 2, 8, device=GPU, requires_grad=True)

    def note_backends(saved):
        seen.add((cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), torch.backends.cudnn.enabled))
        return saved.detach()

    def backends_during(function, *arguments, **options):
        seen.clear()
        with torch.autograd.graph.saved_tensors_hooks(note_backends, lambda saved: saved):
            function(*arguments, **options)
        return seen

    with closing(SameDraws(GPU)):
        assert backends_during(F.scaled_dot_product_attention, x, x, x, dropout_p=0.1) == {(False, False, True)}
        assert backends_during(F.scaled_dot_product_attention, x, x, x) == {(True, True, True)}
        assert backends_during(nn.GRU(8, 8, 2, dropout=0.1).to(GPU), x[0]) == {(True, True, False)}
        assert backends_during(nn.GRU(8, 8, 2).to(GPU), x[0]) == {(True, True, True)}


def test_a_rounded_uniform_draw_stays_below_its_upper_end():
    with closing(SameDraws(CPU)):
        assert torch.rand(10_000, dtype=torch.bfloat16).max() == 1 - 2**-8


class Noisy(Recipe):
    """`source` says where its second mask comes from. "kernel" draws as a fused kernel of another library does."""

    def __init__(self, source="torch"):
        self.source = source

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 8))

    def dataset(self, split):
        return torch.randn(12, 8, generator=torch.Generator().manual_seed(0))

    def loss(self, model, batch):
        output, generator = model(batch), None
        if self.source == "generator":
            generator = torch.Generator(batch.device).manual_seed(0)
        if self.source == "kernel" and batch.is_cuda:
            state = torch.cuda.default_generators[batch.device.index]
            state.set_offset(state.get_offset() + 4)
            output = output.flip(0)
        return (output * torch.rand(output.shape, generator=generator, device=batch.device) - batch).square().mean()


JOB = {"global_batch_size": 4, "optimizer": "sgd", "optimizer.lr": 0.1}


@pytest.mark.gpus(2)
@pytest.mark.long
def test_a_cpu_baseline_agrees_with_fp16_on_gpus_and_a_bug_is_still_found():
    job = JOB | {"recipe": Noisy()}
    half = job | {"device": "cuda", "slots": 2, "amp.level": "O2"}
    jobs = {"cpu": job | {"device": "cpu"}, "sound": half, "wrong": half | {"slots": 1, "optimizer.lr": 0.2}}
    with pytest.raises(Mismatch, match="wrong differs from cpu at step 1"):
        (comparer := ModelComparer(jobs)).compare()
    assert max(comparer.largest_errors["sound"].values()) < 0.01


@pytest.mark.gpus(1)
@pytest.mark.parametrize("source, named", [("kernel", "kernel that is not torch's"), ("generator", "torch.Generator")])
def test_draws_that_cannot_be_made_equal_are_named_instead_of_a_mismatch(source, named):
    job = JOB | {"recipe": Noisy(source)}
    with pytest.raises(Refusal, match=named):
        ModelComparer({"cpu": job | {"device": "cpu"}, "gpu": job | {"device": "cuda"}}).compare()


@pytest.mark.long
def test_compiled_dropout_draws_the_same():
    job = JOB | {"recipe": Noisy(), "device": "cpu"}
    (comparer := ModelComparer({"eager": job, "compiled": job | {"compile": True}})).compare()
    assert max(comparer.largest_errors["compiled"].values()) < 1e-4


@pytest.mark.simulated
@pytest.mark.parametrize("slots, steps", [(2, 2), pytest.param(8, 20, marks=pytest.mark.long)])
@pytest.mark.long
def test_the_command_of_the_readme_agrees_on_gpus_and_shows_its_progress(capsys, slots, steps):
    variants = ["--variant", "slots=1", "--variant", f"slots={slots} amp.level=O1"]
    assert main(["compare", *variants, "--steps", str(steps), "device=simulated"]) == 0
    output = capsys.readouterr().out
    assert f"agrees with [slots=1] over {steps} steps" in output
    assert f"compare chose micro_batch_size={64 // slots}," in output
    assert f"The models are built.\nCompared step 1 of {steps}.\n" in output
