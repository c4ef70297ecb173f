"""The optimizers of one phase share a backward pass, a clip and an overflow decision, as in a plain loop."""

import math

import pytest
import torch
from torch import nn

import launcher
from launcher import Phase, Recipe, Refusal
from launcher.parallel.optimizer_list import join_optimizers
from tests.toys import column

KINDS = {
    "muon": lambda groups: torch.optim.Muon(groups, lr=0.1),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.1, initial_accumulator_value=1.0),
}


class Two(Recipe):
    """One optimizer for the matrices and AdamW for the rest. In step `overflow_at`, only a bias overflows."""

    def __init__(self, first="muon", norm=False, overflow_at=None, keep=2):
        self.first, self.norm, self.overflow_at, self.keep = first, norm, overflow_at, keep

    def build_model(self):
        middle = nn.BatchNorm1d(24, affine=False) if self.norm else nn.Identity()
        return nn.Sequential(nn.Linear(4, 24, bias=not self.norm), middle, nn.Tanh(), nn.Linear(24, 2))

    def dataset(self, split):
        x = torch.randn(36, 4, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.TensorDataset(x, x[:, :2], torch.arange(36) // 6 + 1) if split == "train" else None

    def loss(self, model, batch):
        loss = nn.functional.mse_loss(model(batch[0]).float(), batch[1])
        if batch[2][0] == self.overflow_at:
            bias = model[3].bias.float().sum()
            return loss + (bias - bias.detach()).sqrt()
        return loss

    def groups(self, model):
        return [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (2, 1)]

    def optimizers(self, groups):
        return [KINDS[self.first](groups[:1]), torch.optim.AdamW(groups[1:], lr=0.1)][: self.keep]

    def phases(self, model):
        return [Phase("main", self.groups(model), self.loss, optimizer=self.optimizers)]


def plain_loop(recipe, clip=math.inf, gamma=1.0, decay=0.0):
    """The final `state_dict`, with the EMA in the place of the parameters, and each step's gradient norm."""
    torch.manual_seed(0)
    model, data, norms = recipe.build_model(), recipe.dataset("train"), []
    optimizers = recipe.optimizers(recipe.groups(model))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma) for optimizer in optimizers]
    ema = {name: p.detach().clone() for name, p in model.named_parameters()}
    for at in range(0, len(data), 6):
        model.zero_grad()
        recipe.loss(model, data[at : at + 6]).backward()
        if (norm := nn.utils.clip_grad_norm_(model.parameters(), clip)).isfinite():
            norms.append(norm.item())
            for each in (*optimizers, *schedulers):
                each.step()
            ema = {
                name: ema[name].lerp(p.detach(), 1 - min(decay, (1 + len(norms)) / (10 + len(norms))))
                for name, p in model.named_parameters()
            }
    return model.state_dict() | ema, norms


def test_muon_and_adamw_take_one_pass_per_step(train):
    run = train(Two(norm=True), global_batch_size=6, shuffle=False, slots=1)
    assert run.state_dict()["1.num_batches_tracked"] == 6
    torch.testing.assert_close(run.state_dict(), dict(plain_loop(Two(norm=True))[0]))


O2 = ("amp.level=O2", "amp.init_scale=64")


@pytest.mark.parametrize(
    "first, options, tolerance",
    [
        ("adagrad", ("shard_optimizer=true",), 1e-5),
        pytest.param("sgd", (*O2, "shard_optimizer=true"), 5e-3, marks=pytest.mark.long),
        pytest.param("muon", ("exchange=ddp", "amp.level=O1", "amp.init_scale=64"), 1e-2, marks=pytest.mark.long),
        pytest.param("muon", (*O2, "device=cuda"), 1e-2, marks=[pytest.mark.long, pytest.mark.gpus(3)]),
    ],
)
def test_one_clip_and_one_skip_with_schedulers_an_ema_and_a_resume(train, first, options, tolerance):
    recipe = Two(first, overflow_at=2)
    job = ("scheduler=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.8", "ema.decay=0.5", "clip_norm=0.5")
    sizes = {"global_batch_size": 3, "aggregation_frequency": 2, "micro_batch_size": 1, "shuffle": False}
    started = train(recipe, *job, *options, "max_length.steps=3", slots=3, **sizes)
    run = train(recipe, *options, "max_length.steps=6", resume=started.run_dir, slots=2)
    weights, norms = plain_loop(recipe, clip=0.5, gamma=0.8, decay=0.5)
    assert column(run, "skipped") == [step == 2 for step in range(1, 7)] and max(norms) > 0.5
    assert [r["grad_norm"] for r in run.metrics("train") if not r["skipped"]] == pytest.approx(
        norms, rel=10 * tolerance
    )
    torch.testing.assert_close(run.state_dict(), dict(weights), atol=tolerance, rtol=0)


class CountingAdamW(torch.optim.AdamW):
    """An optimizer with state that belongs to no parameter."""

    calls = 0

    def step(self):
        self.calls += 1
        super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


@pytest.mark.parametrize("second", [torch.optim.AdamW, CountingAdamW])
def test_a_trainer_takes_lists_and_resumes_them(second):
    recipe = Two()
    with launcher.join("cpu") as team:
        for last_step in (3, 6):
            torch.manual_seed(0)
            model = recipe.build_model()
            groups = recipe.groups(model)
            optimizers = [KINDS["muon"](groups[:1]), second(groups[1:], lr=0.1)]
            schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]
            trainer = launcher.Trainer(model, optimizers, team, scheduler=schedulers)
            loader = launcher.Loader(recipe.dataset("train"), team, global_batch_size=6, shuffle=False, steps=last_step)
            trainer.load("saved", loader)
            for step in loader:
                trainer.step(step, recipe.loss)
            trainer.save("saved", loader)
    torch.testing.assert_close(model.state_dict(), plain_loop(recipe, gamma=0.8)[0])
    assert getattr(optimizers[1], "calls", 6) == 6


def test_a_sparse_optimizer_beside_a_dense_one():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
        return model, [torch.optim.SparseAdam(model[0].parameters()), torch.optim.Adam(model[1].parameters())]

    (model, optimizers), (plain, plain_optimizers) = build(), build()
    with launcher.join("cpu") as team:
        trainer = launcher.Trainer(model, optimizers, team)
        for step in launcher.Loader(torch.arange(2), team, global_batch_size=2):
            trainer.step(step, lambda model, batch: model(batch).mean())
    plain(torch.arange(2)).mean().backward()
    for optimizer in plain_optimizers:
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_lists_that_cannot_work_are_refused():
    a, b = (nn.Parameter(torch.zeros(3)) for _ in "ab")
    for given, message in [
        ([torch.optim.SGD([a, b]), torch.optim.Adam([b])], "would update it twice"),
        ([torch.optim.SGD([a]), torch.optim.LBFGS([b])], "LBFGS in a list"),
        ([torch.optim.SGD([a]), None], "It holds SGD, NoneType"),
        ([], "It holds nothing"),
    ]:
        with pytest.raises(Refusal, match=message):
            join_optimizers(given)


@pytest.mark.long
def test_a_forgotten_parameter_and_a_sharded_muon_are_refused(run):
    with pytest.raises(Refusal, match="None of them has 2 of the phase's parameters"):
        run(Two(keep=1), slots=1)
    with pytest.raises(Refusal, match="Muon is not known to update each element"):
        run(Two(), shard_optimizer=True)
