"""Models and optimizers get the calls that a plain loop makes, and `Trainer` leaves the rest of the loop alone."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import launcher
from launcher import Loader, Phase, Refusal, Trainer
from launcher.model.modes import eval_mode, start_training
from tests.toys import Net, Toy, Weight, column, printed, same_weights, weight


class Shifting(torch.optim.SGD):
    """Like a schedule-free optimizer: after the first update, eval() moves the weights, and train() moves them back."""

    def __init__(self, groups):
        super().__init__(groups, lr=1.0)
        self.param_groups[0].update(training=False, shift=0.0)

    def _set(self, training):
        group = self.param_groups[0]
        if group["training"] != training:
            group["training"] = training
            group["params"][0].data.add_(-group["shift"] if training else group["shift"])

    def train(self):
        self._set(True)

    def eval(self):
        self._set(False)

    def step(self, closure=None):
        assert self.param_groups[0]["training"]
        self.param_groups[0]["shift"] = 1024.0
        super().step()


class Shifted(Toy):
    def phases(self, model):
        return [Phase("main", model, self.loss, optimizer=Shifting)]

    def export(self, model, folder):
        (folder / "exported").write_text(str(model.w.item()))


@pytest.mark.parametrize(
    "overrides", ["slots=2", pytest.param("device=cuda amp.level=O2 amp.init_scale=8", marks=pytest.mark.gpus(2))]
)
def test_an_optimizer_with_modes_is_in_eval_mode_for_validation_and_saved_weights(toy, overrides):
    job = (Shifted([1.0] * 6, [1.0]), *overrides.split(), "global_batch_size=2", "validate.every=1", "run_dir=run")
    toy(*job, "max_length.steps=1")
    assert load_file("run/checkpoints/step-1/model.safetensors")["w"] == 1023
    run = toy(*job, "max_length.steps=3", resume="auto")
    assert column(run, "loss") == [0, -1, -2] and column(run, "loss", "validation") == [1023, 1022, 1021]
    assert weight(run) == float(Path("run/exported").read_text()) == 1021


def test_eval_mode_does_not_round_the_weights_that_are_trained(toy):
    run = toy(Shifted([2.0**-20] * 3, [1.0]), "validate.every=1", "checkpoint.every=1", slots=1, global_batch_size=1)
    assert column(run, "loss") == [0, -(2.0**-40), -(2.0**-39)]  # 1024 - 2**-20 is 1024 in fp32.


def test_schedule_free_adamw_validates_the_weights_of_a_plain_loop(train):
    pytest.importorskip("schedulefree")

    class Linear(launcher.Recipe):
        def build_model(self):
            return nn.Linear(4, 1)

        def dataset(self, split):
            return torch.randn(64, 4, generator=torch.Generator().manual_seed(1))

        def loss(self, model, batch):
            return nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))

    job = (Linear(), "optimizer=schedulefree.AdamWScheduleFree", "optimizer.lr=0.3", "global_batch_size=8")
    train(*job, "max_length.steps=3", shuffle=False, run_dir="run", slots=1, micro_batch_size=4)
    run = train(*job, "max_length.steps=8", shuffle=False, run_dir="run", resume="auto")
    assert run.validation["loss"] == pytest.approx(0.5171, abs=1e-4)  # 0.3991 at the weights of its train mode


class Counting(torch.optim.Optimizer):
    """Like MADGRAD, it keeps its step count under a key that is no parameter. Update k moves the weight by -k."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1.0})

    def step(self, closure=None):
        self.state["k"] = self.state.get("k", 0) + 1
        self.param_groups[0]["params"][0].data.sub_(self.state["k"])


class Wrapping(torch.optim.Optimizer):
    """Like Lookahead, it leaves its state to the optimizer that it wraps. With gradient 1, update k is -k too."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1.0})
        self.inner = torch.optim.SGD(self.param_groups, momentum=1.0)

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Unsavable(Counting):
    def state_dict(self):
        return super().state_dict() | {"function": print}


@pytest.mark.parametrize("kind", [Counting, Wrapping, Unsavable])
def test_all_of_an_optimizers_state_is_saved_or_the_first_step_fails(run, toy, kind):
    class Optimized(Toy):
        def phases(self, model):
            return [Phase("main", model, self.loss, optimizer=kind)]

    job = (Optimized(), "global_batch_size=2", "amp.level=O2", "amp.init_scale=8", "run_dir=run")
    if kind is Unsavable:
        failed = run(*job)
        assert "cannot hold optimizer.function" in failed.error and not failed.metrics("train")
        return
    toy(*job, "max_length.steps=2")
    assert weight(toy(*job, "max_length.steps=3", resume="auto", slots=1)) == -6


def mean(model, batch):
    return model(batch).mean()


def steps(team, number):
    return Loader(torch.ones(number), team, global_batch_size=1)


def test_trainer_sets_the_optimizers_mode_and_lets_the_caller_set_it():
    with launcher.join("cpu") as team:
        model = Weight()
        optimizer = Shifting(model.parameters())
        trainer, losses = Trainer(model, optimizer, team), []
        for step in steps(team, 3):
            losses.append(trainer.step(step, mean).loss)
            if step.number == 2:
                optimizer.eval()
            assert trainer.validate(steps(team, 1), mean)["loss"] == trainer.state_dict()["w"] == 1024 - step.number
            assert model.w == (1022 if step.number == 2 else -step.number)
    assert losses == [0, -1, -2]


class Parts(Net):
    def build_model(self):
        frozen, pretrained = nn.BatchNorm1d(6).requires_grad_(False), nn.Sequential(nn.Linear(6, 2), nn.Dropout())
        return nn.Sequential(frozen.eval(), pretrained.eval(), nn.LazyLinear(1))

    def loss(self, model, batch):
        return super().loss(model, batch), {"parts_training": sum(part.training for part in model)}


def test_parts_in_eval_mode_stay_there_and_a_note_names_the_trained_ones(train):
    run = train(Parts(size=16), "validate.every=1", global_batch_size=8)
    assert column(run, "parts_training") == [1, 1]
    assert printed(run).count("trained in eval mode") == 1 and "statistics stay: 1.\n" in printed(run)


def test_a_models_own_train_method_is_called_and_stands():
    class FixedNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    model = FixedNorm(nn.BatchNorm1d(1), nn.Dropout(), nn.Dropout().eval())
    start_training(model)
    assert [part.training for part in model] == [False, True, False]
    with eval_mode(model):
        assert not any(part.training for part in model)
    assert [part.training for part in model] == [False, True, False]


class WithExtraState(Weight):
    def __init__(self):
        super().__init__()
        self.labels = {}
        self.register_buffer("graph", torch.eye(2).to_sparse())

    def get_extra_state(self):
        return self.labels

    def set_extra_state(self, state):
        self.labels = state


def test_init_from_takes_the_state_that_safetensors_cannot_hold(toy):
    class Labelling(Toy):
        def build_model(self):
            return WithExtraState()

        def loss(self, model, batch):
            model.labels[len(model.labels)] = "label"
            return model(batch).mean(), {"labels": len(model.labels)}

    first = toy(Labelling()).run_dir
    for source in (first, first / "checkpoints/step-1"):
        run = toy(Labelling(), init_from=source, slots=1)
        assert column(run, "labels") == [2] and weight(run) == -2


class Compiled(Net):
    def build_model(self):
        model = super().build_model()
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(model, backend="eager")

    def loss(self, model, batch):
        with torch.compiler.set_stance("force_eager"):
            return super().loss(model, batch)


@pytest.mark.long
def test_a_model_that_the_recipe_compiles_is_saved_under_its_plain_names(train):
    job = ("global_batch_size=8", "slots=1", "amp.level=O2", "amp.init_scale=8")
    train(Compiled(), *job, "max_length.steps=1", run_dir="run")
    resumed = train(Compiled(), *job, "max_length.steps=2", run_dir="run", resume="auto")
    assert same_weights(resumed, train(Net(), *job, "max_length.steps=2"))
    torch.save({f"_orig_mod.{name}": value for name, value in resumed.state_dict().items()}, "prefixed.pt")
    for recipe, source in [(Compiled(), "run/checkpoints/step-2"), (Net(), "prefixed.pt")]:
        assert same_weights(resumed, train(recipe, *job, "optimizer.lr=0", "max_length.steps=1", init_from=source))


def test_a_schedule_for_an_optimizer_without_a_rate_is_refused(run):
    class OwnRate(Toy):
        def phases(self, model):
            return [Phase("main", model, self.loss, optimizer=lambda g: torch.optim.Optimizer(g, {"lr": None}))]

    with pytest.raises(Refusal, match="has none: it chooses its own"):
        run(OwnRate(), "scheduler=cosine", slots=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def test_sampling_between_steps_is_as_in_a_plain_loop(device):
    def seed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    def draw():
        return torch.rand(()).item(), torch.rand((), device=device).item(), np.random.rand(), random.random()

    seed()
    expected, drawn = [draw() for _ in range(3)], []
    with launcher.join(device) as team:
        model = Weight().to(team.device)
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=1.0), team)
        seed()
        for _ in range(3):
            drawn.append(draw())
            for step in steps(team, 2):
                trainer.step(step, mean)
            trainer.validate(steps(team, 1), mean)
    assert drawn == expected


ADDS_A_GROUP = """
import os, torch, launcher
from tests.toys import Weight

def loss(model, batch):
    return sum(part(batch).mean() for part in model)

with launcher.join("cpu") as team:
    for level in ("O1", "O2"):
        def build():
            model = torch.nn.ModuleList([Weight(), Weight(1 + 2**-12).requires_grad_(False)])
            optimizer = torch.optim.SGD(model[0].parameters(), lr=1.0, momentum=0.5)
            amp = launcher.AMPConfig(level=level, dtype="fp16", init_scale=1024)
            loader = launcher.Loader(torch.tensor([0.0, 2.0] * 3), team, global_batch_size=2, shuffle=False)
            return model, optimizer, launcher.Trainer(model, optimizer, team, amp=amp), loader

        def thaw():
            optimizer.add_param_group({"params": model[1].requires_grad_().parameters(), "lr": 2**-10})

        model, optimizer, trainer, loader = build()
        for step in loader:
            if step.number == 2:
                thaw()
            trainer.step(step, loss)
            if step.number == 2:
                trainer.save(level, loader)
        unbroken = [w.item() for w in trainer.state_dict().values()]
        trainer.close()
        model, optimizer, trainer, loader = build()
        thaw()
        trainer.load(level, loader)
        for step in loader:
            trainer.step(step, loss)
        resumed = [w.item() for w in trainer.state_dict().values()]
        assert unbroken == resumed == [-1 - 1.5 - 1.75, 1 + 2**-12 - (1 + 1.5) * 2**-10], (unbroken, resumed)
        trainer.close()
threads = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
assert not any("gloo_runloop" in name for name in threads), threads  # One that outlives Python aborts the process.
"""


@pytest.mark.parametrize("exchange", ["shared memory", "ddp"])
def test_trainer_takes_a_parameter_group_that_is_added_later(train, exchange):
    apart = "import os; os.environ['LOCAL_WORLD_SIZE'] = '1'" if exchange == "ddp" else ""
    Path("loop.py").write_text(apart + ADDS_A_GROUP)
    train(None, script="loop.py")
    assert Path("O2/step-2").is_dir()


def test_a_module_that_is_added_later_is_restored_on_a_skip():
    with launcher.join("cpu") as team:
        model = nn.Sequential(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        trainer = Trainer(model, optimizer, team)
        optimizer.add_param_group({"params": model.append(nn.BatchNorm1d(1))[1].parameters()})
        (step,) = Loader(torch.full((2, 1), torch.inf), team, global_batch_size=2)
        assert trainer.step(step, mean).skipped and model[1].num_batches_tracked == 0


def test_a_recipe_that_adds_a_parameter_group_is_told_the_way(run):
    class Adding(Toy):
        def phases(self, model):
            def make(groups):
                self.optimizer = torch.optim.SGD(groups, lr=1.0)
                return self.optimizer

            return [Phase("main", model, self.loss, optimizer=make)]

        def loss(self, model, batch):
            self.optimizer.add_param_group({"params": nn.Parameter(torch.zeros(1))})
            return super().loss(model, batch)

    assert "List them in its parameter groups from the start" in run(Adding(), slots=1, global_batch_size=4).error
