"""At O2 and O3, an input is rounded only where a 16-bit op takes it."""

import pytest
import torch
from torch import nn

from tests.toys import Toy, column

TARGET = 1001.25  # bf16 has 1000 and 1004


class Block(nn.Linear):
    def forward(self, x, targets):
        return (super().forward(x) - targets[0]["boxes"]).mean()


class Detector(nn.Module):
    """It computes its loss itself. Its output is 0, so the loss is minus the target."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(2, 2) for _ in range(2))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x, targets):
        return sum(block(x, targets) for block in self.blocks) / 2


class Detection(Toy):
    def build_model(self):
        return Detector()

    def loss(self, model, batch):
        return model(batch.expand(2, -1).t(), [{"boxes": batch[:, None]}])


@pytest.mark.parametrize(
    ("level", "rounds", "seen"), [("O2", False, TARGET), ("O3", False, TARGET), ("O2", True, 1000)]
)
def test_a_target_reaches_the_model_as_it_is(precise, device, level, rounds, seen):
    model = Detector()
    with precise(model, device, level=level, dtype="bf16", round_inputs=rounds).forward():
        assert Detection().loss(model, torch.tensor([TARGET], device=device)) == -seen


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        "shard_model=true activation_checkpointing=true",
        pytest.param("device=cuda cuda_graphs=true", marks=pytest.mark.gpus(2)),
    ],
)
def test_also_in_a_run(train, overrides):
    settings = ["amp=bf16", "amp.level=O2", "optimizer.lr=0", *overrides.split()]
    assert column(train(Detection([TARGET] * 16), *settings, global_batch_size=2), "loss") == [-TARGET] * 8


def test_a_model_whose_first_layer_takes_the_input_has_the_bits_of_a_rounded_input(precise, device):
    results = []
    for rounds in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(12, 1))
        with precise(model, device, level="O2", round_inputs=rounds).forward():
            loss = model(torch.randn(5, 2, 3).to(device)).square().sum()
        results.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert all(map(torch.equal, *results))


class Graph(nn.Linear):
    """Each line joins an fp32 input and a 16-bit result, in an op that needs one dtype."""

    def forward(self, x, edges):
        h, index = super().forward(x), torch.arange(2, device=x.device)
        summed, written = torch.zeros_like(x).index_add_(0, index, h), h.clone()
        written[index] = x
        scattered = torch.zeros_like(h).scatter_add_(0, index[:, None].expand(2, 2), x)
        return summed + written + scattered + (h if edges is None else torch.sparse.mm(edges, h))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_ops_that_need_one_dtype_take_an_input_and_a_result(precise, compiled):
    model, x, edges = Graph(2, 2), torch.randn(2, 2), None if compiled else torch.eye(2).to_sparse()
    expected = model(x, edges)
    with precise(model, level="O2").forward():
        output = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(x, edges)
    output.sum().backward()
    assert torch.allclose(output, expected, atol=0.01)
    assert model.bias.grad.tolist() == [4, 4]
