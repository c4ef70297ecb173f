"""Running statistics are those of one process, on any slots."""

import pytest
import torch
from torch import nn

from launcher import Recipe
from launcher.distributed.context import Context
from launcher.model.places import Place
from launcher.model.state.running_stats import RunningStats
from tests.toys import printed, same_weights

long = pytest.mark.long
JOB = ("optimizer=sgd", "optimizer.lr=0.05", "shuffle=false", "global_batch_size=10", "micro_batch_size=2")
JOB += ("max_length.steps=4",)


class Norms(nn.Module):
    def __init__(self, cumulative):
        super().__init__()
        self.linear, self.plain, self.twice = nn.Linear(5, 5), nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=0.4)
        self.cumulative = nn.BatchNorm1d(3, momentum=None) if cumulative else nn.Identity()
        self.instance = nn.InstanceNorm1d(3, momentum=0.3, track_running_stats=True)
        self.frozen, self.rare = nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3)

    def forward(self, x, has_rare):
        x = self.linear(x)
        outputs = [norm(x) for norm in (self.plain, self.twice, self.cumulative, self.instance, self.frozen)]
        outputs += [self.twice(x.square()), self.instance(x.cos()), *([self.rare(x)] if has_rare else [])]
        return sum(outputs).tanh()


class Normed(Recipe):
    """`static` leaves out what a CUDA graph cannot replay."""

    def __init__(self, static=False):
        self.static = static

    def build_model(self):
        return Norms(cumulative=not self.static)

    def dataset(self, split):
        return 3 * torch.randn(40, 3, 5, generator=torch.Generator().manual_seed(1)) + 5 if split == "train" else None

    def loss(self, model, batch):
        return (model(batch, self.static or bool(batch[0, 0, 0] > 5)) - batch.sin()).square().mean()


def plain_loop(recipe, micro_batch_size=2):
    torch.manual_seed(0)
    model = recipe.build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in recipe.dataset("train").split(10):
        optimizer.zero_grad()
        for micro in batch.split(micro_batch_size):
            (recipe.loss(model, micro) * len(micro) / 10).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        "slots=3",
        pytest.param("slots=1", marks=long),
        pytest.param("slots=2 exchange=ddp", marks=long),
        pytest.param("slots=2 shard_model=true", marks=long),
        pytest.param("slots=2 reproducible=true", marks=long),
    ],
)
def test_they_are_those_of_a_plain_loop_with_accumulation(train, options):
    run = train(Normed(), *JOB, *options.split())
    torch.testing.assert_close(run.state_dict(), dict(plain_loop(Normed())), rtol=1e-4, atol=1e-5)
    assert run.state_dict()["twice.num_batches_tracked"] == 40 and "take turns" not in printed(run)


@long
def test_reproducible_gives_the_same_bits_on_any_slots(train):
    assert same_weights(*(train(Normed(), *JOB, reproducible=True, slots=slots) for slots in (1, 3)))


@long
@pytest.mark.gpus(2)
def test_they_need_no_sync_and_work_with_cuda_graphs(train):
    run = train(Normed(static=True), *JOB, device="cuda", cuda_graphs=True, tf32=False)
    torch.testing.assert_close(run.state_dict(), dict(plain_loop(Normed(static=True))), rtol=1e-3, atol=1e-4)
    assert run.summary["cuda_graphs"]["replayed"] >= 6 and run.summary["device_calls"]["syncs"] == 1


class Spectral(Normed):
    def build_model(self):
        return nn.utils.spectral_norm(nn.Linear(5, 5))

    def loss(self, model, batch):
        return (model(batch) - batch.sin()).square().mean()


@long
@pytest.mark.parametrize("slots", [1, 3])
def test_spectral_norm_moves_as_in_a_batch_that_is_not_cut(train, slots):
    run = train(Spectral(), *JOB, slots=slots)
    torch.testing.assert_close(run.state_dict(), dict(plain_loop(Spectral(), 10)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("takes_mean", "expected"), [(False, [2.5, 7.0]), (True, [1.5, 2.625])])
def test_a_new_momentum_counts_and_a_stored_run_keeps_the_mean(takes_mean, expected):
    norm, found = nn.BatchNorm1d(1), []
    places = [Place(norm, name) for name, _ in norm.named_buffers()]
    stats = RunningStats(places, Context(torch.device("cpu")), True, takes_mean)
    for norm.momentum, means in ((0.5, (2.0, 4.0)), (0.25 if takes_mean else 1.0, (5.0, 7.0))):
        stats.begin()
        for mean in means:
            norm(torch.full((2, 1), mean))
            stats.after_micro_step(ran=True)
        stats.commit()
        found.append(norm.running_mean.item())
    assert found == expected
