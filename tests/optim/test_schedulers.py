"""Any scheduler gives the rates of a plain loop: through skipped steps, resumes, other slots and longer runs."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import launcher
from launcher import Refusal
from launcher.build.schedule import build_schedule, check_scheduler
from launcher.config.compose.composer import Request, compose
from launcher.config.schema import Config, Objective, Scheduler, Validate
from launcher.optim.built_in_schedules import ScheduleLength
from tests.toys import HUGE, Toy, column, printed, same_weights, weight

TORCH = "torch.optim.lr_scheduler"
ONE_CYCLE = (f"scheduler={TORCH}.OneCycleLR", "scheduler.max_lr=0.1")


def config(*overrides):
    return compose(Request(overrides)).config


def sgd(**arguments):
    return torch.optim.SGD([nn.Parameter(torch.zeros(()))], **{"lr": 1.0} | arguments)


def scheduled(job, steps, every=1, steps_per_epoch=None, say=print):
    optimizer = sgd()
    return optimizer, build_schedule(optimizer, job, ScheduleLength(steps, every, steps_per_epoch), True, say)


def rates(job, steps, updates=None, steps_per_epoch=None):
    """The rate of each update. The schedule is built anew and loaded before each, as by a resume."""
    found, saved = [], None
    for update in range(updates or steps):
        optimizer, schedule = scheduled(job, steps, steps_per_epoch=steps_per_epoch)
        if saved:
            optimizer.load_state_dict(saved[0])
            schedule.load_state_dict(saved[1])
        schedule.begin_step(update // (steps_per_epoch or math.inf))
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.after_update()
        saved = optimizer.state_dict(), schedule.state_dict()
    return found


def plain_rates(make, updates):
    optimizer = sgd()
    scheduler, found = make(optimizer), []
    for _ in range(updates):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def named(target, **arguments):
    target = target if "." in target else f"{TORCH}.{target}"
    return Config(scheduler={"_target_": target, **arguments}, validate=Validate(every=1))


class Counted:
    """A scheduler with the interface of timm's: a cosine that applies `lr_scale`, and that has no count of its own."""

    def __init__(self, optimizer, t_initial, t_in_epochs=True):
        self.optimizer, self.t_initial, self.t_in_epochs = optimizer, t_initial, t_in_epochs
        self.base = [group["lr"] for group in optimizer.param_groups]
        self._set(0)

    def _set(self, t):
        for group, base in zip(self.optimizer.param_groups, self.base, strict=True):
            group["lr"] = base * group.get("lr_scale", 1) * (1 + math.cos(math.pi * t / self.t_initial)) / 2

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self._set(epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self._set(num_updates)

    def state_dict(self):
        return {"base": self.base}

    def load_state_dict(self, state):
        self.base = state["base"]


class HoldsFunction(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, extra=None):
        self.shape, self.extra = lambda t: 1 / (1 + t), extra and object()
        super().__init__(optimizer)

    def get_lr(self):
        return [base * self.shape(self.last_epoch) for base in self.base_lrs]


def halving(update):
    return 0.5**update


def own(name):
    return f"{__name__}.{name}"


COSINE = [1, 0.853553, 0.5, 0.146447]
SEQUENCE = [
    {"_target_": f"{TORCH}.LinearLR", "_partial_": True, "start_factor": 0.5, "total_iters": "25%"},
    {"_target_": f"{TORCH}.ExponentialLR", "gamma": 0.1},
]


@pytest.mark.parametrize(
    "job, expected",
    [
        (named("CosineAnnealingLR"), [*COSINE, COSINE[-1], COSINE[-1]]),
        (named("CosineAnnealingLR", T_max=2), [1, 0.5, 0, 0.5, 1]),
        (named("CosineAnnealingLR", warmup_steps="50%"), [0.5, 1, 1, 0.5, 0.5]),
        (named("PolynomialLR"), [1, 0.75, 0.5, 0.25]),
        (named("MultiStepLR", milestones=["50%", 3], gamma=0.5), [1, 1, 0.5, 0.25]),
        (named("SequentialLR", schedulers=SEQUENCE, milestones=["50%"]), [0.5, 1, 1, 0.1]),
        (named("LambdaLR", lr_lambda={"_target_": own("halving"), "_partial_": True}), [1, 0.5, 0.25]),
        (named(own("Counted")), [*COSINE, COSINE[-1]]),
        (named(own("HoldsFunction")), [1, 1 / 2, 1 / 3]),
        (Config(scheduler=Scheduler("linear", warmup_steps="30%")), [0.5, 1, 1, 0.5, 0, 0]),
    ],
)
def test_the_rates_of_a_schedule_of_four_steps(job, expected):
    assert rates(job, 4, len(expected)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "job, by_epoch",
    [
        (named("ExponentialLR", gamma=0.5, interval="epoch"), [1, 0.5, 0.25, 0.125]),
        (named("CosineAnnealingLR", interval="epoch"), COSINE),
        (named(own("Counted"), t_in_epochs=True), COSINE),
        (Config(scheduler=Scheduler("cosine", interval="epoch")), COSINE),
    ],
)
def test_a_schedule_by_epochs(job, by_epoch):
    assert rates(job, 8, steps_per_epoch=2) == pytest.approx([rate for rate in by_epoch for _ in "12"], abs=1e-6)


def test_the_warm_up_counts_updates_under_a_schedule_by_epochs():
    job = named("ExponentialLR", gamma=0.5, interval="epoch", warmup_steps=4)
    assert rates(job, 6, steps_per_epoch=2) == [1 / 4, 2 / 4, 0.5 * 3 / 4, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("length", [{}, {"epochs": 2, "steps_per_epoch": 5}])
def test_one_cycle_keeps_its_last_rate_where_it_would_turn_negative_and_raise(length):
    arguments = {"max_lr": 1.0, "anneal_strategy": "linear"}
    plain = plain_rates(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, total_steps=10, **arguments), 10)
    assert rates(named("OneCycleLR", **arguments, **length), 10, 14) == plain + plain[-1:] * 4


def test_the_run_says_what_it_has_passed():
    said = []
    scheduled(named(own("Counted")), 20, every=5, say=said.append)
    assert said == ["Counted is stepped after each update. The launcher gives it t_in_epochs=False, t_initial=4."]


@pytest.mark.long
def test_the_schedules_of_transformers():
    transformers = pytest.importorskip("transformers")
    plain = plain_rates(lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8), 8)
    assert rates(named("transformers.get_cosine_schedule_with_warmup", warmup_steps="25%"), 8) == plain
    assert rates(named("transformers.get_cosine_schedule_with_warmup", num_warmup_steps=2), 8) == plain
    by_name = config("scheduler=transformers.get_scheduler", "scheduler.name=cosine", "scheduler.warmup_steps=2")
    assert rates(by_name, 8) == plain
    with pytest.raises(Refusal, match=r"Add scheduler\.num_warmup_steps="):
        check_scheduler(named("transformers.get_linear_schedule_with_warmup"))


@pytest.mark.parametrize(
    "job, steps, message",
    [
        (named("OneCycleLR", max_lr=1), None, "Add scheduler.total_steps=N"),
        (named("StepLR", step_size="10%"), None, "Add scheduler.total_steps=N"),
        (Config(scheduler=Scheduler(warmup_steps="10%")), None, "Add scheduler.total_steps=N"),
        (named("CosineAnnealingLR", interval="epoch"), 4, "Give the length as max_length.epochs"),
        (named("OneCycleLR"), 4, "Add scheduler.max_lr=VALUE"),
        (named("StepLR", step_size=1, gama=0.5), 4, "Did you mean scheduler.gamma?"),
        (named("OneCycle"), 4, "Did you mean OneCycleLR?"),
        (named("OneCycleLR", max_lr=1, pct_start=3), 4, "pct_start, but got 3"),
        (named("ReduceLROnPlateau", mode="max"), 4, "Use scheduler.mode=min"),
        (named(own("HoldsFunction"), extra=True), 4, "extra, which is a object, because checkpoints do not use pickle"),
        (named("builtins.id"), 4, "is not a scheduler"),
    ],
)
def test_what_would_fail_later_is_refused(job, steps, message):
    with pytest.raises(Refusal) as refused:
        scheduled(job, steps)
    assert message in str(refused.value)


def test_choosing_a_scheduler_drops_the_settings_of_the_earlier_one():
    assert config("recipe=gpt", *ONE_CYCLE).scheduler == {"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1}
    assert config("recipe=gpt", "scheduler=linear").scheduler == Scheduler("linear", warmup_steps=10)
    Path("mine.yaml").write_text(
        "optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}\n"
        f"scheduler: {{_target_: {TORCH}.ReduceLROnPlateau, _partial_: true, patience: 2}}\n"
    )
    job = config("config=mine.yaml", "scheduler.min_lr=[0.1,0.2]", "scheduler.warmup_steps=10%")
    assert job.optimizer == {"_target_": "torch.optim.Adam", "lr": 0.01} and job.validate.every == "1epochs"
    arguments = {"patience": 2, "min_lr": [0.1, 0.2], "warmup_steps": "10%"}
    assert job.scheduler == {"_target_": f"{TORCH}.ReduceLROnPlateau", **arguments}
    assert config("config=mine.yaml", "scheduler=cosine").scheduler == Scheduler("cosine")
    assert config("scheduler.name=plateau").scheduler == config("scheduler=plateau").scheduler


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["scheduler.warmup_steps=101%"], "from 0% to 100%"),
        (["scheduler=plateau", "scheduler.warmup_steps=0.1"], "a share of the run such as 10%"),
        (["scheduler=plateau", "scheduler.interval=epochs"], "Did you mean scheduler.interval=epoch?"),
        (["scheduler.max_lr=1"], "choose it with scheduler=MODULE.CLASS"),
        (["scheduler=missing.py:Mine"], "There is no file"),
        (["scheduler=onecycle"], "FILE.py:CLASS or MODULE:CLASS"),
    ],
)
def test_mistakes_that_show_without_an_import(overrides, message):
    with pytest.raises(Refusal) as refused:
        config(*overrides)
    assert message in str(refused.value)


def test_a_resume_with_another_objective_starts_the_patience_again():
    job = named("ReduceLROnPlateau", patience=0, factor=0.5)
    optimizer, schedule = scheduled(job, 4)
    schedule.after_validation({"loss": 5.0})
    optimizer, resumed = scheduled(Config(**vars(job) | {"objective": Objective("accuracy", "max")}), 4)
    resumed.load_state_dict(schedule.state_dict())
    for accuracy, rate in [(0.5, 1), (0.6, 1), (0.55, 0.5)]:
        resumed.after_validation({"loss": 9.0, "accuracy": accuracy})
        assert optimizer.param_groups[0]["lr"] == rate


class Wide(Toy):
    """200 weights that all get the gradient of `Toy`, so that several slots have a shard."""

    def build_model(self):
        model = nn.Linear(200, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def loss(self, model, batch):
        return (model(torch.ones(1, 200, device=batch.device)).float() * batch).mean()


@pytest.mark.parametrize(
    "optimizer, device",
    [
        ("SGD", "cpu"),
        pytest.param("Adam", "cpu", marks=pytest.mark.long),
        pytest.param("SGD", "cuda", marks=[pytest.mark.long, pytest.mark.gpus(3)]),
    ],
)
def test_one_cycle_through_a_skipped_step_and_a_longer_resume_on_other_slots(train, optimizer, device):
    steps = [1.0, 2.0, HUGE, 1.0, 0.5, 1.0, 2.0, 1.0, 1.0]
    recipe = Wide([x for x in steps for _ in range(6)])
    job = (*ONE_CYCLE, f"optimizer=torch.optim.{optimizer}", "amp.level=O2", "amp.init_scale=6", "shuffle=false")
    job += ("scheduler.final_div_factor=10",)  # With the default, the longer run would be refused for its rate.
    sizes = {"global_batch_size": 3, "aggregation_frequency": 2, "micro_batch_size": 1, "device": device}
    first = train(recipe, *job, "max_length.steps=6", slots=3, shard_optimizer=True, **sizes)
    run = train(recipe, "max_length.steps=9", resume=first.run_dir, slots=1, device=device)

    w = nn.Parameter(torch.zeros(()))
    plain, expected = getattr(torch.optim, optimizer)([w]), []
    scheduler = lr_scheduler.OneCycleLR(plain, 0.1, total_steps=6, final_div_factor=10)
    for x in steps:
        expected.append(plain.param_groups[0]["lr"])
        if x != HUGE:
            w.grad = torch.tensor(x)
            plain.step()
            if scheduler.last_epoch < 5:
                scheduler.step()
    assert column(run, "lr") == expected and column(run, "skipped") == [x == HUGE for x in steps]
    assert run.state_dict()["weight"].flatten().tolist() == pytest.approx([w.item()] * 200, rel=1e-5)
    assert "The schedule spans 6 steps, and the run has 9" in printed(run)
    assert config(f"config={run.run_dir}/config.yaml").scheduler["total_steps"] == 6
    for change, message in [("scheduler.max_lr=0.2", "max_lr=0.1"), ("scheduler=cosine", "OneCycleLR")]:
        with pytest.raises(Refusal, match=f"The run has .*{message}"):
            train(recipe, change, resume=run.run_dir)


def test_a_plateau_follows_the_scheduled_validations_through_a_resume(toy):
    # Training lowers w, which raises the validation loss -w. So every validation but the first is a bad one.
    recipe = Toy([1.0] * 16, validation=[-1.0])
    job = ("scheduler=plateau", "scheduler.patience=1", "scheduler.factor=0.5", "validate.every=2")
    first = toy(recipe, *job, "max_length.steps=5", global_batch_size=1, slots=1)
    run = toy(recipe, "max_length.steps=12", resume=first.run_dir, slots=3)
    assert column(run, "lr") == [1] * 6 + [0.5] * 4 + [0.25] * 2 and weight(run) == -8.5


@pytest.mark.long
def test_a_plateau_needs_validation_data(toy):
    with pytest.raises(Refusal, match=r'dataset\("validation"\) returned None'):
        toy(Toy(), "scheduler=plateau", slots=1)


@pytest.mark.long
def test_a_resume_may_add_only_a_default_argument(toy):
    first = toy(Toy(), *ONE_CYCLE, global_batch_size=1, slots=1)
    assert same_weights(first, toy(Toy(), "scheduler.pct_start=0.3", resume=first.run_dir, slots=1))
    with pytest.raises(Refusal, match=r"The run has scheduler\.div_factor=25"):
        toy(Toy(), "scheduler.div_factor=2", resume=first.run_dir, slots=1)


class LayerDecay(Toy):
    """Two weights whose gradient is 1, in groups as timm's layer decay makes them."""

    def build_model(self):
        return nn.ParameterList([torch.zeros(()), torch.zeros(())])

    def param_groups(self, model):
        return [{"params": [model[0]], "lr_scale": 0.1}, {"params": [model[1]], "lr_scale": 1.0}]

    def loss(self, model, batch):
        return ((model[0] + model[1]) * batch).mean()


@pytest.mark.long
def test_layer_decay_is_applied_or_refused(toy):
    applied = toy(LayerDecay([1.0] * 4), f"scheduler={own('Counted')}", global_batch_size=1, slots=1)
    assert [value.item() for value in applied.state_dict().values()] == pytest.approx([-0.25, -2.5])
    with pytest.raises(Refusal, match="Nothing applies it, so there would be no layer decay"):
        toy(LayerDecay([1.0] * 4), "scheduler=cosine", global_batch_size=1)


@pytest.mark.parametrize("kind, expected", [("counted", [-0.25, -2.5]), ("plateau", [-4, -4])])
def test_a_trainer_calls_step_update_and_leaves_a_plateau_to_the_loop(kind, expected):
    recipe = LayerDecay()
    with launcher.join("cpu") as team:
        for last_step in (2, 4):
            model = recipe.build_model()
            optimizer = torch.optim.SGD(recipe.param_groups(model) if kind == "counted" else model, lr=1.0)
            scheduler = Counted(optimizer, 4, False) if kind == "counted" else lr_scheduler.ReduceLROnPlateau(optimizer)
            trainer = launcher.Trainer(model, optimizer, team, scheduler=scheduler)
            loader = launcher.Loader(torch.ones(4), team, global_batch_size=1, steps=last_step)
            trainer.load("saved", loader)
            for step in loader:
                trainer.step(step, recipe.loss)
            trainer.save("saved", loader)
    assert [p.item() for p in model] == pytest.approx(expected)
