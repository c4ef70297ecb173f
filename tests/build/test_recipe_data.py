"""What a recipe's methods get: counts, batches as they were collated, and the predictions of the whole set."""

import collections
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from launcher import Phase, Recipe, TrainingError
from launcher.data.micro_batches import MicroBatcher
from launcher.distributed.context import Context
from launcher.evaluation.validate import _join
from launcher.structure import copy_batch
from tests.toys import Toy, column, distance, same_weights, weight

CLASS_WEIGHTS = torch.tensor([0.3, 2.6])


class Weighted(Recipe):
    def build_model(self):
        return nn.Linear(2, 2)

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.randn(8, 2), torch.tensor([0, 0, 0, 0, 0, 1, 1, 1]))

    def loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], weight=CLASS_WEIGHTS.to(batch[0].device))

    def count(self, batch):
        return CLASS_WEIGHTS[batch[1]].sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"global_batch_size": 8},
        pytest.param({"slots": 3, "global_batch_size": 4, "aggregation_frequency": 2}, marks=pytest.mark.long),
        pytest.param({"global_batch_size": 8, "device": "cuda"}, marks=[pytest.mark.long, pytest.mark.gpus(2)]),
    ],
)
def test_a_sum_of_class_weights_as_the_count_gives_the_plain_loops_step(toy, settings):
    recipe = Weighted()
    torch.manual_seed(0)
    training, validation = recipe.dataset("train").tensors, recipe.dataset("validation").tensors
    torch.manual_seed(0)
    model = recipe.build_model()
    recipe.loss(model, training).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    run = toy(recipe, **settings)
    assert column(run, "loss") == [pytest.approx(0.9626, abs=1e-4)] and column(run, "count") == [pytest.approx(9.3)]
    assert distance(run.state_dict(), model.state_dict()) < 1e-6
    assert run.validation["loss"] == pytest.approx(recipe.loss(model, validation).item())
    assert run.validation["count"] == pytest.approx(9.3)


@pytest.mark.long
def test_fractional_counts_give_the_same_bits_on_any_slots(toy):
    class Tenths(Toy):
        def count(self, batch):
            return 0.1 * batch.sum().item()

    settings = {"global_batch_size": 7, "micro_batch_size": 1, "reproducible": True}
    one, three = (toy(Tenths(list(range(1, 22))), slots=slots, **settings) for slots in (1, 3))
    assert same_weights(one, three) and column(one, "count") == column(three, "count")


@pytest.mark.parametrize("count", [-1, math.nan, math.inf, None, "3", torch.ones(2)])
def test_a_count_must_be_one_finite_number(count):
    with pytest.raises(TrainingError, match=r"count\(\) returned"):
        MicroBatcher(1, 1, 0, 1, 0, "train", list, lambda batch: count).make([0], 1, 0, 0)


@dataclass
class Fields:
    names: list
    array: np.ndarray


class Graph:
    x = 1

    def to(self, device):
        return self


def test_a_copy_of_a_batch_shares_nothing_that_can_be_changed():
    batch = collections.UserDict(x=(torch.ones(2),), fields=Fields(["a"], np.ones(1)), meta={"id": 1})
    batch["x"][0].mark = "kept"
    copy = copy_batch(batch, torch.device("cpu"))
    assert type(copy) is collections.UserDict and copy["x"][0].mark == "kept"
    copy.pop("x")[0].zero_(), copy["fields"].names.clear(), copy["fields"].array.fill(0), copy["meta"].clear()
    assert (batch["x"][0].sum(), batch["fields"], batch["meta"]) == (2, Fields(["a"], np.ones(1)), {"id": 1})
    graph = Graph()
    copy_batch(graph).x = 2
    assert graph.x == 1


def test_a_copy_of_a_batch_keeps_the_types_of_its_containers():
    class Images(list):
        def __init__(self, images, sizes):
            super().__init__(images)
            self.sizes = sizes

    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    images, sequences = copy_batch((Images([torch.ones(1)], [5]), packed))
    assert (type(images), images, images.sizes) == (Images, [1], [5])
    assert sequences.data is not packed.data and sequences.batch_sizes.tolist() == [2, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.long, pytest.mark.gpus(2)])])
def test_each_method_gets_the_batch_as_it_was_collated(toy, device):
    class Destructive(Toy):
        def collate(self, examples):
            return {"x": super().collate(examples), "names": ["a"]}

        def take(self, batch):
            assert batch["names"].pop() == "a"
            return batch.pop("x").mul_(2)

        def count(self, batch):
            return len(self.take(batch))

        def loss(self, model, batch):
            return model(self.take(batch)).mean()

        def phases(self, model):
            return [Phase(name, model, self.loss) for name in "ab"]

        def predict(self, model, batch):
            return {"x": self.take(batch)}

        def summarize(self, means, predictions):
            return {"sum": predictions["x"].sum()}

    run = toy(Destructive([1, 1], [1, 2, 3]), global_batch_size=2, device=device)
    assert (weight(run), run.validation["sum"]) == (-4, 12)


def test_predictions_of_different_widths_are_padded_and_none_is_left_out(toy):
    class Ragged(Toy):
        def collate(self, examples):
            return nn.utils.rnn.pad_sequence([torch.tensor(each) for each in examples], batch_first=True)

        def count(self, batch):
            return int((batch > 0).sum())  # 0 for the last example

        def predict(self, model, batch):
            return {"x": batch.bfloat16()}

        def summarize(self, means, predictions):
            assert predictions["x"].numpy().tolist() == [[1, 0, 0], [2, 3, 0], [4, 5, 6], [7, 0, 0], [-1, 0, 0]]
            return {"rows": len(predictions["x"])}

    data = [[1.0], [2.0, 3.0], [4.0, 5.0, 6.0], [7.0], [-1.0]]
    run = toy(Ragged(data, data), "validate.every=1", global_batch_size=4)
    assert column(run, "rows", "validation") == [5, 5] and run.validation["count"] == 7
    assert (run.run_dir / "logs/rank-0.log").read_text().count("'x' in different sizes") == 1


def test_predictions_with_different_dimensions_are_named():
    with pytest.raises(TrainingError, match="'score' with 1 and with 2 dimensions"):
        _join("score", [torch.ones(2, 3), torch.ones(3)], Context(torch.device("cpu")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.long, pytest.mark.gpus(2)])])
def test_a_collective_in_summarize_or_export_works_as_on_one_slot(toy, device):
    class Collective(Toy):
        def predict(self, model, batch):
            return {"x": batch}

        def summarize(self, means, predictions):
            dist.all_reduce(total := predictions["x"].sum())
            return {"total": total, "draw": torch.rand(())}

        def export(self, model, folder):
            dist.barrier()
            (folder / "exported").touch()

    run = toy(Collective([1] * 4, [1, 2, 3]), "validate.every=1", global_batch_size=2, exchange="ddp", device=device)
    assert column(run, "total", "validation") == [6, 6] and weight(run) == -2 and (run.run_dir / "exported").exists()
    assert len(set(column(run, "draw", "validation"))) == 1
    assert (run.run_dir / "logs/rank-0.log").read_text().count("summarize() ran a collective") == 1


class Accuracy(Toy):
    """11 of the 20 guesses are right. `self.running` is updated on every rank."""

    def __init__(self, computes_running):
        super().__init__([1, 1], [1] * 11 + [-1] * 9)
        self.computes_running = computes_running

    def build_model(self):
        from torchmetrics.classification import BinaryAccuracy

        self.make, self.running = BinaryAccuracy, BinaryAccuracy()
        return super().build_model()

    def predict(self, model, batch):
        self.running.update(batch > 0, torch.ones_like(batch))
        return {"guess": batch > 0, "label": torch.ones_like(batch)}

    def summarize(self, means, predictions):
        metric = self.make()
        metric.update(predictions["guess"], predictions["label"])
        return {"accuracy": (self.running if self.computes_running else metric).compute()}


@pytest.mark.long
def test_a_torchmetrics_object_works_in_summarize(toy):
    assert toy(Accuracy(False), global_batch_size=8).validation["accuracy"] == pytest.approx(0.55)


@pytest.mark.long
def test_a_torchmetrics_object_that_holds_one_ranks_share_fails_with_the_fix(run):
    result = run(Accuracy(True), global_batch_size=8)
    assert result.status == "failed" and "Return the metric's inputs from predict()" in result.error
