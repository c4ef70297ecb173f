"""`activation_checkpointing` gives the same bits, and keeps fewer tensors."""

import copy
import gc
import inspect
import random
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from launcher import AMPConfig, Recipe, Refusal, TrainingError
from launcher.config.amp import OpMoves
from launcher.data.seeding import seed_generators
from launcher.model.activation_checkpointing import checkpoint_blocks, stop_checkpointing
from launcher.model.blocks import repeated_modules
from launcher.precision.levels import Precision
from launcher.torch_private import TorchDispatchMode, tree_leaves
from tests.families import FAMILIES, collate_family
from tests.toys import column, printed, same_weights

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("one_thread")


class Stateful(nn.Module):
    """Its output depends on all that a forward pass can change."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        self.norm, self.layer_norm, self.dropout = nn.BatchNorm1d(16), nn.LayerNorm(16), nn.Dropout(0.3)
        self.calls, self.seen, self.generator = 0, [], torch.Generator().manual_seed(1)

    def forward(self, x, earlier):
        self.calls += 1
        self.seen.append(self.calls)
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator).item()
        x = self.layer_norm(self.norm(self.linear(x + sum(earlier)))) * (noise + self.calls + len(self.seen))
        self.penalty = x.square().mean()
        return self.dropout(x.tanh().softmax(-1))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 16))

    def forward(self, x, earlier):
        return x + self.layers(x)


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.layers.append(nn.BatchNorm1d(16))


class Stack(nn.Module):
    """As in a DenseNet, the list that a block got grows afterwards."""

    def __init__(self, block=Stateful):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        earlier = []
        for block in self.blocks:
            x = block(x=x, earlier=earlier)
            earlier.append(x)
        return x.square().mean() + sum(getattr(block, "penalty", 0) for block in self.blocks)


def passes(build, loss, checkpointed, amp=None):
    """The model, and its losses, gradients and state after two forward and backward passes."""
    seed_generators(0)
    model, found = build(), {}
    if checkpointed:
        checkpoint_blocks(model, repeated_modules(model), CPU)
    with closing(Precision(amp or AMPConfig(), CPU)) as precision:
        precision.apply(model)
        for number in range(2):
            with precision.forward():
                found[f"loss {number}"] = loss(model)
            found[f"loss {number}"].backward()
    found |= {f"gradient of {name}": p.grad for name, p in model.named_parameters()} | model.state_dict()
    return model, found | {"next draws": torch.tensor([random.random(), np.random.rand(), torch.rand(())])}


@pytest.mark.parametrize(
    "amp",
    [
        AMPConfig(),
        AMPConfig(level="O1", ops=OpMoves(low=["softmax"], fp32=["tanh"]), keep_fp32=["blocks.1"]),
        AMPConfig(level="O2", keep_fp32=["blocks.1.linear"]),
    ],
    ids=lambda amp: amp.level,
)
def test_the_second_pass_repeats_the_first_and_leaves_no_trace(amp):
    (_, plain), (model, found) = (passes(Stack, lambda m: m(torch.randn(8, 16)), each, amp) for each in (False, True))
    torch.testing.assert_close(found, plain, rtol=0, atol=0)
    assert (model.blocks[0].norm.num_batches_tracked, model.blocks[0].calls, model.blocks[0].seen) == (2, 2, [1, 2])


class LiveTensors(TorchDispatchMode):
    """The bytes of the tensors that were made inside, and that something still holds."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.storages.update(t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
        return result

    @property
    def nbytes(self):
        return sum(storage.nbytes() for storage in self.storages)


def test_only_the_inputs_of_the_blocks_are_kept():
    x, held = torch.randn(100, 16), []
    for checkpointed in (False, True):
        model = Stack(Plain)
        if checkpointed:
            checkpoint_blocks(model, list(model.blocks), CPU)
        with LiveTensors() as live:
            loss = model(x)
        held.append(live.nbytes // x.nbytes)
        loss.backward()
    # Per block: its output, and 4 times that for each of GELU's input, dropout's mask and the second layer's input.
    assert held == [3 * 13, 3]


def test_a_pass_without_a_backward_pass_is_freed():
    model = Stack(Plain)
    checkpoint_blocks(model, list(model.blocks), CPU)
    x = torch.randn(100, 16)
    with LiveTensors() as live:
        model(x)
    gc.collect()
    assert live.nbytes == 0


def test_a_gradient_penalty_runs_a_block_more_than_twice():
    def loss(model):
        x = torch.randn(8, 16, requires_grad=True)
        return torch.autograd.grad(model(x), x, create_graph=True)[0].square().sum()

    plain, found = (passes(Stack, loss, each)[1] for each in (False, True))
    torch.testing.assert_close(found, plain, rtol=0, atol=0)


def test_the_model_looks_as_before_and_can_be_copied():
    model = Stack(Plain)
    checkpoint_blocks(model, list(model.blocks), CPU)
    assert list(inspect.signature(model.blocks[0].forward).parameters) == ["x", "earlier"]
    twin = copy.deepcopy(model)
    twin(torch.randn(2, 16)).backward()
    assert all(p.grad is None for p in model.parameters()) and all(p.grad is not None for p in twin.parameters())
    stop_checkpointing(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_what_cannot_be_checkpointed_is_named():
    with pytest.raises(Refusal, match=r"Define blocks\(model\)"):
        checkpoint_blocks(nn.Linear(2, 2), [], CPU)
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(2, 2)))
    checkpoint_blocks(model, [model[1]], CPU)
    with pytest.raises(TrainingError, match="cannot run 1 again, because its input was changed in place"):
        model(torch.ones(1, 2)).sum().backward()


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_models_of_transformers_keep_their_bits(name):
    """The decoders have `use_cache` on, which is their default."""
    family = FAMILIES[name]

    def loss(model):
        options = {"return_loss": True} if name == "clip" else {}
        return model(**collate_family([family.example(), family.example()]), **options).loss

    plain, found = (passes(family.build, loss, each, AMPConfig.bf16())[1] for each in (False, True))
    torch.testing.assert_close(found, plain, rtol=0, atol=0)


@pytest.mark.long
def test_lora_on_a_frozen_model_gets_its_gradients():
    peft = pytest.importorskip("peft")
    family = FAMILIES["gpt2"]

    def build():
        lora = peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
        return peft.get_peft_model(family.build(), lora).train()

    def loss(model):
        return model(**collate_family([family.example(), family.example()])).loss

    plain, found = (passes(build, loss, each)[1] for each in (False, True))
    torch.testing.assert_close(found, plain, rtol=0, atol=0)
    assert all(value.any() for key, value in found.items() if key.startswith("gradient") and "lora_B" in key)


class Deep(Recipe):
    """Reports how many tensors autograd has saved outside of checkpointed blocks. Example 9 overflows."""

    def __init__(self, block=Normed, counts=True):
        self.block, self.counts = block, counts

    def build_model(self):
        return Stack(self.block)

    def dataset(self, split):
        x = torch.randn(48, 16, generator=torch.Generator().manual_seed(1))
        return x.index_fill(0, torch.tensor([9]), torch.inf) if split == "train" else x[:4]

    def loss(self, model, batch):
        if not self.counts:
            return model(batch)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t.detach(), lambda t: t):
            return model(batch), {"saved": sum(map(bool, saved))}


SIZES = {"global_batch_size": 6, "aggregation_frequency": 2, "micro_batch_size": 2, "shuffle": False}


@pytest.mark.parametrize(
    "options",
    [
        ("amp.level=O1", "reproducible=true"),
        pytest.param(("amp.level=O2", "device=cuda"), marks=[pytest.mark.long, pytest.mark.gpus(3)]),
        pytest.param(("amp.level=O1", "exchange=ddp"), marks=pytest.mark.long),
    ],
    ids=" ".join,
)
@pytest.mark.long
def test_a_run_with_a_skipped_step_has_the_same_bits(train, options):
    job = (*options, "amp.init_scale=64")
    plain = train(Deep(), *job, slots=1 if "reproducible=true" in options else 3, **SIZES)
    run = train(Deep(), *job, activation_checkpointing=True, slots=3, **SIZES)
    assert same_weights(run, plain) and column(run, "skipped") == [True, False, False, False]
    assert column(run, "saved") == [1] * 4 and min(column(plain, "saved")) > 20
    assert "The input batch was not finite" in printed(run)


@pytest.mark.long
@pytest.mark.parametrize("block", [Normed, Stateful])
def test_a_compiled_block_moves_its_buffers_once(block):
    """The compiler takes `Normed` whole, and leaves `Stateful` to the eager code."""

    def loss(model):
        for dropout in (module for module in model.modules() if isinstance(module, nn.Dropout)):
            dropout.p = 0.0
        is_checkpointed = "forward" in vars(model.blocks[0])
        run = torch.compile(model, backend="aot_eager", fullgraph=block is Normed) if is_checkpointed else model
        return run(torch.randn(8, 16))

    plain, found = (passes(lambda: Stack(block), loss, each)[1] for each in (False, True))
    torch.testing.assert_close(found, plain, rtol=1e-3, atol=1e-4)


class Nested(Deep):
    """Each block has a second one inside."""

    def blocks(self, model):
        return [*model.blocks, *(block.layers for block in model.blocks)]


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe, options",
    [
        (Deep, ("amp.level=O1",)),
        (Nested, ("amp.level=O1",)),
        pytest.param(Deep, ("amp.level=O2", "device=cuda"), marks=pytest.mark.gpus(3)),
    ],
)
def test_a_sharded_model_has_the_same_bits_with_an_idle_rank(train, recipe, options):
    job, sizes = (*options, "amp.init_scale=64", "shard_model=true", "slots=3"), SIZES | {"global_batch_size": 10}
    plain, run = (train(recipe(), *job, activation_checkpointing=each, **sizes) for each in (False, True))
    assert same_weights(run, plain) and column(run, "skipped") == [True, False, False]
    assert column(run, "saved") == [1] * 3 and "The input batch was not finite" in printed(run)
