"""Validation without a loss and before the first step, and `evaluate` with a recipe that has `on_start`."""

import copy
import shutil

import pytest
import torch

import launcher
from launcher import Recipe, Refusal, TrainingError
from tests.toys import Net, Toy, column, printed, same_weights, weight

STEPS = {"global_batch_size": 4, "max_length": {"steps": 3}, "validate": {"every": 1}}


class NoLoss(Toy):
    """The weight is minus the step, so `y` is -3 times the step."""

    def __init__(self, with_metrics=True):
        super().__init__(validation=[1.0, [2.0, 3.0, 4.0], 5.0])
        self.with_metrics = with_metrics

    def loss(self, model, batch):
        if model.training:
            return super().loss(model, batch)
        return (None, {"y": model(batch).mean()}) if self.with_metrics else None

    def predict(self, model, batch):
        return {"x": batch}

    def summarize(self, means, predictions):
        return {"largest": predictions["x"].max()}


class NoBatchLoss(NoLoss):
    loss = Recipe.loss

    def encode(self, model, batch):
        return {"y": model(batch)}

    def batch_loss(self, model, rows):
        return rows["y"].mean() if model.training else (None, {"y": rows["y"].mean()})


@pytest.mark.parametrize("kind", [NoLoss, pytest.param(NoBatchLoss, marks=pytest.mark.long)])
def test_another_metric_is_the_objective(toy, kind):
    run = toy(kind(), "objective.metric=y", "objective.mode=max", "early_stop.patience=1", **STEPS)
    expected = {"loss": None, "count": 5, "y": -3, "largest": 5}
    assert run.metrics("validation")[0] == {"kind": "validation", "step": 1, **expected}
    assert (run.best_step, run.objective, weight(run)) == (1, -3, -2)
    assert launcher.evaluate(run, recipe=kind(), slots=1) == expected


def test_without_another_metric_there_is_no_objective(toy):
    run = toy(NoLoss(with_metrics=False), report=True, slots=1, **STEPS)
    assert (run.best_step, run.objective, column(run, "largest", "validation")) == (None, None, [5, 5, 5])
    assert printed(run).count("no best weights. For them, set objective.metric=largest.") == 1
    assert "validation largest" in (run.run_dir / "report.html").read_text()
    with pytest.raises(Refusal, match="--weights last"):
        launcher.evaluate(run, recipe=NoLoss())


@pytest.mark.parametrize("key", ["early_stop.patience=2", pytest.param("scheduler=plateau", marks=pytest.mark.long)])
def test_what_needs_an_objective_ends_the_run(run, key):
    error = run(NoLoss(), key, slots=1, **STEPS).error
    assert "needs an objective" in error and "Step 1 is saved. Resume with objective.metric=y." in error


class NeverALoss(Toy):
    def loss(self, model, batch):
        return None


@pytest.mark.long
def test_training_needs_a_loss(run):
    assert "returned None as the loss of a training pass" in run(NeverALoss(), slots=1).error


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["amp=fp16", "amp.level=O2", "aggregation_frequency=2", "ema.decay=0.9"], marks=pytest.mark.long),
        pytest.param(["shard_optimizer=true", "reproducible=true", "amp=bf16"], marks=pytest.mark.long),
        pytest.param(["shard_model=true", "ema.decay=0.9"], marks=pytest.mark.long),
        pytest.param(["device=simulated", "cuda_graphs=true"], marks=pytest.mark.long),
    ],
)
def test_a_validation_at_the_start_changes_no_result(train, more):
    # The highest loss is the best, so the first weights would win if they took part.
    keys = [*more, "objective.mode=max", "scheduler=plateau", "scheduler.patience=0", "early_stop.patience=2"]
    keys += ["global_batch_size=16", "validate.every=2", "max_length.steps=8", "optimizer.lr=0.02"]
    recipe = Net(dropout=0.2, noise=0.1, norm=not more)
    plain, early = train(recipe, *keys), train(recipe, *keys, "validate.at_start=true")
    assert same_weights(plain, early) and plain.metrics("train") == early.metrics("train")
    first, *later = early.metrics("validation")
    assert first["step"] == 0 and later == plain.metrics("validation") and early.best_step == plain.best_step


class Labels(Recipe):
    """Its loss is a mean over the labels that are not -100, and it has no `count`."""

    labels = torch.tensor([[0, -100, -100], [1, 1, 1], [0, -100, -100], [1, 1, -100]])

    def build_model(self):
        return torch.nn.Embedding.from_pretrained(torch.tensor([[0.0, 2.0]]), freeze=False)

    def dataset(self, split):
        return list(self.labels)

    def loss(self, model, labels):
        return torch.nn.functional.cross_entropy(model(labels * 0).flatten(0, 1), labels.flatten())


def test_the_first_validation_counts_labels_and_is_not_repeated(train):
    run = train(Labels(), "validate.at_start=true", "global_batch_size=4", "micro_batch_size=1", "max_length.steps=1")
    expected = Labels().loss(Labels().build_model(), Labels.labels).item()
    assert run.metrics("validation")[0] == {
        "kind": "validation",
        "step": 0,
        "loss": pytest.approx(expected),
        "count": 7,
    }
    longer = train(Labels(), "max_length.steps=2", resume=run.run_dir, slots=1)
    assert column(longer, "step", "validation") == [0, 1, 2]


@pytest.mark.long
@pytest.mark.parametrize("every", [1, 100])
def test_a_restart_leaves_one_validation_of_the_start(train, every):
    keys = ["validate.at_start=true", "max_restarts=1", f"checkpoint.every={every}", "max_length.steps=4"]
    run = train(Net(fault="SIGKILL", once="died"), *keys, "global_batch_size=8")
    assert column(run, "step", "validation") == [0, 4]


class Started(Toy):
    def __init__(self):
        super().__init__(validation=[2.0])
        self.factor = 1.0

    def on_start(self, model):
        model.w.data += 10
        self.factor, self.noise, self.first = 3.0, torch.rand(()), copy.deepcopy(model)
        (self.progress.run_dir / "started.txt").write_text(str(self.progress.step))

    def loss(self, model, batch):
        return model(batch).mean(), {"factor": self.factor, "noise": self.noise, "first": self.first.w}


def test_evaluate_calls_the_on_start_that_the_loss_needs(toy):
    run = toy(Started(), slots=1, **STEPS)
    expected = {"loss": 2 * (10 - 3), "count": 1, "factor": 3, "noise": run.validation["noise"], "first": 10}
    assert launcher.evaluate(run, recipe=Started()) == expected
    assert (run.run_dir / "started.txt").read_text() == "0"
    shutil.rmtree(run.run_dir / "checkpoints")
    with pytest.raises((Refusal, TrainingError), match="is gone"):
        launcher.evaluate(run, recipe=Started())


class OnlyForTraining(Toy):
    def dataset(self, split):
        if split == "train":
            self.size = 8
        return [1.0] * 8

    def on_start(self, model):
        self.optimizer = self.progress.optimizers["main"]

    def predict(self, model, batch):
        return {"size": [self.size] * len(batch)}


@pytest.mark.long
def test_an_attribute_that_only_training_makes_is_explained(toy):
    run = toy(OnlyForTraining(), slots=1)
    with pytest.raises(TrainingError, match="makes size, then it is missing because nothing is trained here"):
        launcher.predict(run, recipe=OnlyForTraining(), out="out.jsonl")


class Centered(torch.nn.Linear):
    """It takes its bias from the first batch that it sees, as ActNorm does."""

    is_set = False

    def forward(self, x):
        if not self.is_set:
            self.bias.data.fill_(-x.mean())
            self.is_set = True
        return super().forward(x)


class StartsFromData(Net):
    def build_model(self):
        return Centered(6, 1)


def test_a_layer_takes_no_first_values_from_the_validation_at_the_start(train):
    keys = ("global_batch_size=8", "max_length.steps=2", "slots=1")
    assert same_weights(train(StartsFromData(), *keys), train(StartsFromData(), *keys, "validate.at_start=true"))
