"""A checkpointed block runs again under what the code around it had set for its forward pass."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize

from launcher.model.activation_checkpointing import checkpoint_blocks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
        self.linear = parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        backends = torch.backends
        tf32 = (backends.cuda.matmul.fp32_precision == "tf32") + (backends.cudnn.conv.fp32_precision == "tf32")
        factor = (torch.ones(()) / 3 - 0.3333333).float() * 1e7 + tf32 + backends.cudnn.enabled
        return (self.linear(self.linear(self.layer(x))) * factor).tanh()


@contextmanager
def setting(write, inside, outside):
    write(inside)
    yield
    write(outside)


def inside(context):
    def call(model, x):
        with context(model):
            return model(model(x))

    return call


def with_other_weights(model, x):
    return torch.func.functional_call(model, {name: p * 1.5 for name, p in model.named_parameters()}, x)


CALLS = {
    "sdpa_kernel": inside(lambda _: sdpa_kernel(SDPBackend.MATH)),
    "cudnn.flags": inside(lambda _: torch.backends.cudnn.flags(enabled=False, allow_tf32=False)),
    "tf32": inside(lambda _: setting(lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on), True, False)),
    "default dtype": inside(lambda _: setting(torch.set_default_dtype, torch.float64, torch.float32)),
    "parametrize.cached": inside(lambda _: parametrize.cached()),
    "hook": inside(lambda model: model[0].layer.register_forward_hook(lambda _, __, output: output + 1)),
    "functional_call": with_other_weights,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_gradients_are_those_without_checkpointing(name, one_thread):
    torch.manual_seed(0)
    plain, x = nn.Sequential(Block(), Block()), torch.randn(5, 3, 8)
    saving, before = copy.deepcopy(plain), plain(x)
    checkpoint_blocks(saving, list(saving), torch.device("cpu"))
    for model in (plain, saving):
        CALLS[name](model, x).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), saving.parameters(), strict=True))
    assert torch.equal(saving(x), before)
    assert torch.backends.cuda.flash_sdp_enabled()
