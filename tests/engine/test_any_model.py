"""What plain PyTorch trains in one process gives the same weights here, and a recipe's mistakes are told plainly."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher import Recipe, Refusal
from tests.toys import Net, Toy, Weight, column, distance, weight


class Wrap(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def tokens(x):
    return (x.abs() * 3).long().clamp(max=9)


def tied():
    model = Wrap(lambda m, x: m.head(m.embed(tokens(x))), embed=nn.Embedding(10, 4), head=nn.Linear(4, 10))
    model.head.weight = model.embed.weight
    return model


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return Wrap(lambda m, x: m.layer(x.view(-1, 2, 4))[..., 0], layer=layer)


def checkpointed(reentrant):
    def forward(m, x):
        for _ in range(2):
            x = checkpoint(m.block, m.first(x), use_reentrant=reentrant)
        return x

    return Wrap(forward, first=nn.Linear(8, 8), block=nn.Sequential(nn.Linear(8, 8), nn.Tanh()), unused=nn.Linear(2, 2))


def convolution():
    layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2, padding=1), nn.GroupNorm(2, 4)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def penalised(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
    return slope


MODELS = {
    "tied": tied,
    "lstm": lambda: Wrap(lambda m, x: m.lstm(x.view(-1, 4, 2))[0], lstm=nn.LSTM(2, 3, batch_first=True)),
    "encoder": encoder,
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "channels_last": convolution,
    "frozen": lambda: nn.Sequential(nn.Linear(8, 4).requires_grad_(False), nn.Linear(4, 1)),
    "sparse": lambda: Wrap(lambda m, x: m.embed(tokens(x)), embed=nn.Embedding(10, 3, sparse=True)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 2)).eval().train(),
    "double": lambda: Wrap(lambda m, x: m.net(x.double()), net=nn.Linear(8, 2).double()),
    "complex": lambda: Wrap(lambda m, x: m.net(x.cfloat()).abs(), net=nn.Linear(8, 2, dtype=torch.cfloat)),
    "strided": lambda: Wrap(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(8, 6)[:, ::2])),
    "empty": lambda: Wrap(lambda m, x: m.net(x) + m.none.sum(), net=nn.Linear(8, 1), none=nn.Parameter(torch.zeros(0))),
    "penalty": lambda: Wrap(penalised, net=nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1))),
    "large": lambda: nn.Sequential(nn.Linear(8, 301), nn.Tanh(), nn.Linear(301, 150)),
    "large_double": lambda: Wrap(lambda m, x: m.net(x.double()), net=MODELS["large"]().double()),
}
X = torch.randn(24, 8, generator=torch.Generator().manual_seed(1))


class Any(Recipe):
    def __init__(self, name):
        self.name = name

    def build_model(self):
        return MODELS[self.name]()

    def dataset(self, split):
        return X

    def loss(self, model, batch):
        return (model(batch) - 0.5).square().mean()


def plain(recipe, make_optimizer):
    torch.manual_seed(0)
    model = recipe.build_model()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    for batch in X.split(8):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = recipe.loss(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure)
    return start, model.state_dict()


def real(state):
    return {name: torch.view_as_real(t) if t.is_complex() else t for name, t in state.items()}


def assert_like_plain(run, recipe, make_optimizer, tolerance):
    start, expected = map(real, plain(recipe, make_optimizer))
    assert distance(real(run.state_dict()), expected) <= tolerance * distance(start, expected)


@pytest.mark.parametrize("exchange", ["auto", "ddp"])
@pytest.mark.parametrize("name", MODELS)
def test_models(toy, name, exchange):
    if (name, exchange) == ("sparse", "ddp"):
        with pytest.raises(Refusal, match="sparse"):
            toy(Any(name), exchange=exchange)
        return
    run = toy(Any(name), "optimizer.lr=0.1", global_batch_size=8, exchange=exchange)
    assert_like_plain(run, Any(name), lambda p: torch.optim.SGD(p, lr=0.1), 2e-5)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["lstm", "encoder", "checkpointed", "reentrant", "tied", "penalty"])
def test_models_in_fp16(toy, name, level):
    run = toy(Any(name), "optimizer.lr=0.1", f"amp.level={level}", "amp.init_scale=256", global_batch_size=8)
    assert run.validation["loss"] > 0 and {t.dtype for t in run.state_dict().values()} == {torch.float32}
    assert_like_plain(run, Any(name), lambda p: torch.optim.SGD(p, lr=0.1), 1e-2)


@pytest.mark.parametrize(
    "kind",
    ["Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "ASGD", "Adafactor", "LBFGS"],
)
def test_optimizers_match_plain_pytorch_through_a_resume_on_other_slots(toy, kind):
    # In fp64, because L-BFGS magnifies rounding ten thousand times.
    job = (Any("large_double"), f"optimizer=torch.optim.{kind}", "optimizer.lr=0.01", "global_batch_size=8")
    toy(*job, "max_length.steps=1", slots=3, run_dir="run")
    run = toy(*job, "max_length.steps=3", run_dir="run", resume="auto")
    assert_like_plain(run, job[0], lambda p: getattr(torch.optim, kind)(p, lr=0.01), 1e-8)


def test_sparse_adam(toy):
    run = toy(Any("sparse"), "optimizer=torch.optim.SparseAdam", "optimizer.lr=0.1", global_batch_size=8)
    assert_like_plain(run, Any("sparse"), lambda p: torch.optim.SparseAdam(p, lr=0.1), 1e-5)


def test_lazy_layers(train):
    class Lazy(Any):
        def build_model(self):
            return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(1))

    state = train(Lazy(""), global_batch_size=8).state_dict()
    assert state["0.weight"].shape == (4, 8) and state["1.num_batches_tracked"] == 6


Pair = namedtuple("Pair", "x name")


@dataclass(frozen=True)
class Example:
    x: torch.Tensor
    note: None = None


class Encoded(UserDict):
    """Like a tokenizer's output."""


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda x: (x, "label"), lambda batch: batch[0]),
        (lambda x: {"outer": {"x": x}}, lambda batch: batch["outer"]["x"]),
        (lambda x: Pair(x, "label"), lambda batch: batch.x),
        (Example, lambda batch: batch.x),
        (lambda x: Encoded(input_ids=x), lambda batch: batch["input_ids"]),
        (lambda x: x.numpy(), lambda batch: batch),
    ],
    ids=["tuple", "dict", "namedtuple", "dataclass", "mapping", "numpy"],
)
def test_batch_types(toy, make, take):
    class Typed(Recipe):
        def build_model(self):
            return Weight()

        def dataset(self, split):
            return [make(torch.tensor([x])) for x in (1.0, 2.0, 6.0)]

        def loss(self, model, batch):
            return model(take(batch)).mean()

    assert weight(toy(Typed(), "amp.level=O2", "amp.init_scale=8", global_batch_size=3)) == pytest.approx(-3, abs=1e-2)


def test_parameter_groups_keep_their_own_rates(toy):
    class Grouped(Toy):
        def build_model(self):
            return nn.ModuleList([Weight(), Weight()])

        def param_groups(self, model):
            return [{"params": model[0].parameters()}, {"params": model[1].w, "lr": 0.25}]

        def loss(self, model, batch):
            return (model[0](batch) + model[1](batch)).mean()

    run = toy(Grouped([1] * 4), "scheduler=linear", global_batch_size=2)
    assert [w.item() for w in run.state_dict().values()] == [-1.5, -0.375] and column(run, "lr") == [1, 0.5]


def test_prepare_runs_once_and_export_sees_the_final_weights(toy):
    class Staged(Toy):
        def prepare(self):
            with open("prepared", "a") as file:
                file.write("x")

        def dataset(self, split):
            return [len(Path("prepared").read_text())] * 3

        def export(self, model, folder):
            (folder / "exported").write_text(f"{model.w.item()} {model.w.dtype}")

    run = toy(Staged(), "amp.level=O2", "amp.init_scale=1", slots=3, global_batch_size=3)
    assert (run.run_dir / "exported").read_text() == "-1.0 torch.float32"


def test_init_from_takes_weights_only(toy):
    first = toy(Toy(), "optimizer.momentum=0.9")
    torch.save({"w": torch.tensor(5.0)}, "saved.pt")
    assert [weight(toy(Toy(), init_from=source)) for source in (first.run_dir, "saved.pt")] == [-2, 4]
    with pytest.raises(Refusal, match="do not fit the model"):
        toy(Net(), init_from=first.run_dir)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda model, batch: model(batch), "not a scalar"),
        (lambda model, batch: 1.0, "loss() returned float"),
        (lambda model, batch: None, "loss() returned None as the loss"),
        (lambda model, batch: model(batch).mean().detach(), "does not depend on any trained parameter"),
        (lambda model, batch: (model(batch).mean(), {"x": batch}), "The metric 'x'"),
        (lambda model, batch: (model(batch).mean(), {"step": 1}), "Rename it"),
    ],
)
def test_a_wrong_loss_is_told_once_in_the_recipes_terms(run, loss, words):
    class Wrong(Toy):
        def loss(self, model, batch):
            return loss(model, batch)

    result = run(Wrong(), global_batch_size=4, max_restarts=2)
    assert result.error.count(words) == 1 and "Traceback" not in result.error and result.summary["restarts"] == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", r"net\.py, line 1.*No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("class Nett: pass", "Did you mean Nett"),
        ("class Net: pass", r"Derive it from launcher\.Recipe"),
        ("import launcher\nclass Net(launcher.Recipe): pass", "does not define build_model or dataset or loss"),
        ("from tests.toys import Toy\nclass Net(Toy):\n def __init__(self, depth): pass", r"Add recipe\.depth=VALUE"),
        ("from tests.toys import Toy\nclass Net(Toy):\n def dataset(self, split): return []", "is empty"),
        ("from tests.toys import Toy\nclass Net(Toy):\n def build_model(self): pass", "gave no model"),
    ],
)
def test_a_wrong_recipe_is_refused_and_leaves_no_folder(run, source, words):
    Path("net.py").write_text(source)
    with pytest.raises(Refusal, match=words):
        run("net.py:Net", run_dir="run")
    assert not Path("run").exists()


def test_a_misspelt_objective_keeps_the_training(run, train):
    failed = run(Toy(validation=[1]), "objective.metric=xx")
    assert "Resume with objective.metric=x." in failed.error
    assert train(Toy(validation=[1]), "objective.metric=x", resume=failed.run_dir).objective == 1


def test_unfreezing_a_parameter_that_no_optimizer_has_is_an_error(run):
    class Thawing(Any):
        def loss(self, model, batch):
            return functional.softplus(model.requires_grad_()(batch)).mean()

    assert "0.weight was frozen at the start" in run(Thawing("frozen")).error
