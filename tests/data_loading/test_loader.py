"""Sharding, seeding, streams, validation and early stopping."""

import gc
import json
import multiprocessing
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from launcher import Refusal
from tests.toys import Net, Toy, column, distance, printed, rank, same_weights, weight


class Witness(Toy):
    """Writes down the training items that reach `loss`."""

    def __init__(self, train, log):
        super().__init__(train)
        self.log = str(Path(log).absolute())

    def loss(self, model, batch):
        with open(self.log, "a") as file:
            file.write(json.dumps([rank(), batch.tolist()]) + "\n")
        return super().loss(model, batch)

    def seen(self, of_rank=None):
        lines = map(json.loads, Path(self.log).read_text().splitlines())
        return [item for who, batch in lines if of_rank in (None, who) for item in batch]


class Stream(IterableDataset):
    """Each rank's own list, or with one list the same on all."""

    def __init__(self, *lists):
        self.lists = lists

    def __iter__(self):
        return iter(self.lists[rank() % len(self.lists)])


@pytest.mark.parametrize(("values", "mean"), [([0, 1, 2, 3, 4], 2), ([7], 7)])
def test_validation_counts_every_example_once(toy, values, mean):
    record = toy(Toy([1, 1], values), global_batch_size=4).validation
    assert (record["x"], record["count"], record["loss"]) == (mean, len(values), -mean)


def test_each_epoch_has_every_example_once_in_its_own_order(train):
    recipe = Witness(list(range(32)), "seen")
    train(recipe, "max_length.epochs=2", global_batch_size=8, slots=1)
    first, second = recipe.seen()[:32], recipe.seen()[32:]
    assert sorted(first) == sorted(second) == list(range(32)) and first != second


def test_a_batch_is_cut_first_and_then_dealt(toy):
    recipe = Witness(list(range(64)), "seen")
    toy(recipe, slots=3)
    assert [recipe.seen(slot) for slot in range(3)] == [list(range(22)), list(range(22, 44)), list(range(44, 64))]


@pytest.mark.parametrize(
    ("length", "counts"), [("records=7", [4, 1, 2]), ("batches=3", [4, 1, 4]), ("epochs=2", [4, 1] * 2)]
)
def test_batches_never_span_epochs(toy, length, counts):
    assert column(toy(Toy([1] * 5), f"max_length.{length}", global_batch_size=4), "count") == counts


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), lambda: np.random.rand(), lambda: random.random()])
def test_augmentation_follows_the_position_and_not_the_loader_processes(train, draw):
    class Draws:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return draw()

    recipes = [Witness(Draws(), f"seen-{number}") for number in range(3)]
    for recipe, workers in zip(recipes, (0, 0, 2), strict=True):
        train(recipe, "max_length.epochs=2", f"loader.workers={workers}", global_batch_size=4)
    assert len(set(recipes[0].seen())) == 16
    assert all(recipe.seen(slot) == recipes[0].seen(slot) for recipe in recipes for slot in (0, 1))


def test_dropout_does_not_depend_on_the_slots(train):
    settings = {"global_batch_size": 16, "micro_batch_size": 4}
    one, *others = (
        train(Net(dropout=0.5, noise=0.1), "optimizer=sgd", slots=n, **settings).state_dict() for n in (1, 2, 4)
    )
    assert all(distance(one, other) < 1e-6 for other in others)


@pytest.mark.parametrize("exchange", ["auto", "ddp"])
@pytest.mark.parametrize("lengths", [(3, 5), (0, 5)])
def test_streams_of_unequal_length_are_used_whole(train, lengths, exchange):
    lists = [[100 * slot + i for i in range(2 * batches)] for slot, batches in enumerate(lengths)]
    recipe = Witness(Stream(*lists), "seen")
    assert train(recipe, global_batch_size=4, exchange=exchange).summary["batches"] == 5
    assert sorted(recipe.seen()) == [*lists[0], *lists[1]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_all_ranks_share_is_split(toy, workers):
    recipe = Witness(Stream(list(range(10))), "seen")
    run = toy(recipe, "max_length.epochs=2", f"loader.workers={workers}", global_batch_size=4)
    assert Counter(recipe.seen()) == dict.fromkeys(range(10), 2) and column(run, "count") == [4, 4, 2] * 2


def test_a_stream_with_state_resumes_without_being_read_again(toy):
    class Tracked(IterableDataset):
        place = 0

        def __iter__(self):
            while self.place < 12:
                with open("reads", "a") as file:
                    file.write(f"{self.place}\n")
                self.place += 1
                yield self.place - 1
            self.place = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    settings = {"global_batch_size": 4, "slots": 1, "run_dir": "run", "resume": "auto"}
    toy(Toy(Tracked()), "max_length.steps=2", **settings)
    assert weight(toy(Toy(Tracked()), "max_length.steps=3", **settings)) == -(1.5 + 5.5 + 9.5)
    assert Path("reads").read_text().split() == [str(place) for place in range(12)]


def test_a_stream_without_state_resumes_at_its_place(toy):
    settings = {"global_batch_size": 4, "run_dir": "run", "resume": "auto"}
    toy(Toy(Stream(list(range(12)))), "max_length.steps=2", **settings)
    assert weight(toy(Toy(Stream(list(range(12)))), "max_length.steps=3", slots=3, **settings)) == -(1.5 + 5.5 + 9.5)


def test_a_schedule_over_a_stream_needs_its_length(toy):
    with pytest.raises(Refusal, match=r"scheduler\.total_steps"):
        toy(Toy(Stream([1, 2])), "scheduler=cosine")


def test_early_stopping_goes_by_the_global_value(toy):
    # As w falls, rank 0's validation loss falls and rank 1's rises three times as fast.
    run = toy(Toy([1] * 20, [1, -3]), "validate.every=1", "early_stop.patience=2", global_batch_size=2)
    assert column(run, "loss", "validation") == [1, 2, 3] and run.summary["steps"] == 3 and run.objective == 1


@pytest.mark.parametrize(("every", "steps"), [(2, [2, 4, 6]), ("1epochs", [3, 6]), ("4batches", [4, 6]), ("1h", [6])])
def test_validation_comes_at_its_period_and_at_the_end(toy, every, steps):
    run = toy(Toy([1] * 6, [1]), "max_length.epochs=2", f"validate.every={every}", global_batch_size=2)
    assert column(run, "step", "validation") == steps


def test_ranks_agree_on_a_period_of_time(train):
    run = train(
        Net(pause=0.05), "max_length.steps=12", "validate.every=0.1s", "checkpoint.every=0.1s", global_batch_size=4
    )
    assert len(run.metrics("validation")) > 2


def test_a_metric_can_see_the_whole_validation_set(toy):
    class Ranked(Toy):
        def predict(self, model, batch):
            return {"score": batch.abs(), "label": batch > 0}

        def summarize(self, means, predictions):
            score, label = predictions["score"], predictions["label"]
            return {"auc": (score[label, None] > score[~label]).float().mean(), "first": score[0]}

    record = toy(Ranked([1], [5, -1, 2, -3, 4]), slots=3, global_batch_size=3).validation
    assert (record["auc"], record["first"]) == (pytest.approx(5 / 6), 5)


def test_out_of_memory_on_one_rank_shrinks_all_and_keeps_the_gradient(train):
    class Tight(Net):
        def loss(self, model, batch):
            if rank() == 1 and len(batch[0]) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            assert len(batch[0]) <= 2 or self.calls < 3, "rank 0 did not follow"
            return super().loss(model, batch)

    job = ("optimizer=sgd", "optimizer.lr=0.1", "global_batch_size=16")
    shrunk = train(Tight(), *job, "max_length.steps=2", micro_batch_size="auto")
    assert same_weights(shrunk, train(Net(), *job, "max_length.steps=2", micro_batch_size=2))
    assert distance(shrunk.state_dict(), train(Net(), *job, "max_length.steps=2").state_dict()) < 1e-6
    assert "going on with 2" in (shrunk.run_dir / "logs/rank-0.log").read_text()
    assert train(Tight(), "max_length.steps=3", resume=shrunk.run_dir).summary["steps"] == 3
    assert (shrunk.run_dir / "logs/rank-0.log").read_text().count("going on with") == 2


class Ones(IterableDataset):
    def __iter__(self):
        return iter([1.0] * 100)


@pytest.mark.parametrize("data", [[1.0] * 100, Ones()], ids=["indexed", "stream"])
def test_loader_processes_end_with_the_run_and_not_with_the_garbage(train, data):
    class CountsProcesses(Toy):
        def on_start(self, model):
            gc.disable()
            gc.callbacks.append(lambda *_: print("loader processes:", len(multiprocessing.active_children())))

    run = train(CountsProcesses(data), "loader.workers=2", "global_batch_size=2", "max_length.steps=2", slots=1)
    assert printed(run).partition("loader processes: ")[2].startswith("0")
