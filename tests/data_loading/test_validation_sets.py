"""Several validation sets, and `validate.batches`."""

import itertools

import pytest
import torch

from launcher.build.data import build_split
from launcher.build.settings import resolve_settings
from launcher.config.schema import Config, Objective
from launcher.data.named_sets import datasets_by_name
from launcher.distributed.context import Context
from launcher.errors import Refusal
from launcher.reporting.figures import read_history, run_figures
from launcher.reporting.terminal import describe_metrics
from launcher.runs.loggers.forwarding import scalars
from launcher.sweep.results import JobRecord
from tests.toys import Toy, column, printed


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.count()


class ThreeSets(Toy):
    """The weight is -1 after step 1, -2 after step 2, and so on. So the loss rises on `worse`, and falls on `long`."""

    def dataset(self, split):
        sets = {"worse": [-1.0, -3.0, -5.0], "unused": None, "long": list(range(100)), "endless": Endless()}
        return [1.0] * 40 if split == "train" else sets

    def predict(self, model, batch):
        return {"x": batch}

    def summarize(self, means, predictions, name=None):
        return {"largest": predictions["x"].max(), "letters": len(name)}


SETTINGS = ("global_batch_size=4", "micro_batch_size=1", "validate.every=1", "validate.batches=2")


@pytest.mark.parametrize("slots", [pytest.param(1, marks=pytest.mark.long), 3])
def test_each_set_has_its_own_metrics_and_the_first_is_the_objective(toy, slots):
    run = toy(ThreeSets(), *SETTINGS, "early_stop.patience=2", slots=slots)
    first_eight = {"loss": -3.5, "count": 8, "x": 3.5, "largest": 7}
    expected = {
        "worse": {"loss": 3, "count": 3, "x": -3, "largest": -1, "letters": 5},
        "long": first_eight | {"letters": 4},
        "endless": first_eight | {"letters": 7},
    }
    flat = {f"{name}/{key}": value for name, metrics in expected.items() for key, value in metrics.items()}
    first = run.metrics("validation")[0]
    assert first == {"kind": "validation", "step": 1, **flat}
    assert column(run, "worse/loss", "validation") == [3, 6, 9]
    assert run.objective == 3
    assert "Stopping early: worse/loss was best at step 1." in printed(run)

    assert describe_metrics(first).startswith("worse/loss 3, worse/x -3, ")
    assert dict(scalars(first))["validation/long/loss"] == -3.5
    (job := JobRecord([])).read_summary(run.summary)
    assert list(job.metrics) == [name for name in flat if not name.endswith("/count")]
    loss_figure, *others = run_figures(read_history(run.run_dir), [])
    assert all(label in loss_figure for label in ("Loss", "train", "validation worse", "validation endless"))
    assert not any("count" in figure for figure in others)


@pytest.mark.long
def test_another_set_can_be_the_objective_and_a_wrong_name_loses_nothing(run):
    settings = (*SETTINGS, "optimizer=sgd", "optimizer.lr=1", "max_length.steps=3")
    failed = run(ThreeSets(), *settings, "objective.metric=lomg/loss")
    assert "Step 1 is saved. Resume with objective.metric=long/loss." in failed.error
    resumed = run(ThreeSets(), "objective.metric=long/loss", resume=failed.run_dir, slots=1)
    assert resumed.objective == -10.5


def test_the_objective_of_a_single_set_is_never_another_metric():
    assert Objective("loss").name_in({"kind": "validation", "a/loss": 1, "a/count": 1, "b/loss": 1}) == "a/loss"
    assert Objective("f1").name_in({"a/loss": 1, "a/f1": 1, "b/loss": 1, "b/f1": 1}) == "a/f1"
    assert Objective("f1").name_in({"loss": 1, "count": 1, "head/loss": 1, "head/f1": 1}) == "f1"
    assert describe_metrics({"loss": 1, "count": 1, "a/loss": 2, "a/count": 3}) == "loss 1, a/loss 2, a/count 3"


def test_a_dict_that_gives_examples_by_index_is_one_dataset():
    class Labels(dict):
        def __getitem__(self, index):
            return list(self.items())[index]

    for dataset in ({0: [1.0], 1: [2.0]}, {1: [2.0], 0: [1.0]}, Labels({"cat.png": 0}), [1.0]):
        assert datasets_by_name(dataset, "validation") == datasets_by_name(dataset, "train") == {"": dataset}


def test_a_dataset_dict_of_hugging_face_has_named_sets():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": [1.0]})
    both = datasets.DatasetDict({"matched": table, datasets.Split.TEST: table})
    assert datasets_by_name(both, "validation") == {"matched": table, "test": table}
    with pytest.raises(Refusal, match="Training uses one dataset, and this dict has matched, test"):
        datasets_by_name(both, "train")


def loaders_of(recipe, split):
    config, context = Config(global_batch_size=2), Context(torch.device("cpu"))
    return build_split(recipe, config, resolve_settings(config, context), context, split)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"a/b": [1.0]}, "has a set named 'a/b'"),
        ({"": [1.0]}, "has a set named ''"),
        ({"a": [1.0], "b": []}, r'dataset\("validation"\)\["b"\] is empty'),
        ({"a": 3}, r'\["a"\] is not a dataset'),
        ({}, "is empty"),
    ],
)
def test_a_wrong_set_is_refused_by_its_name(sets, message):
    with pytest.raises(Refusal, match=message):
        loaders_of(Toy(validation=sets), "validation")


def test_any_split_is_built_without_the_others():
    recipe = Toy()
    recipe.data = {"test": [1.0, 2.0, 3.0], "none": None}
    assert [micro.batch.tolist() for micro in loaders_of(recipe, "test")[""].one_epoch()] == [[1, 2], [3]]
    assert loaders_of(recipe, "none") == {}
