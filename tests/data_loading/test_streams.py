"""Streams: their state, their length, the end of their epochs, and how the slots share them."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

from launcher import Refusal, Trainer, TrainingError
from launcher.data.inspection import fingerprint
from launcher.data.loader import internal_of
from tests.data_loading.test_loader import Stream, Witness
from tests.toys import Toy, Weight, column, weight


def log(run):
    return (run.run_dir / "logs/rank-0.log").read_text()


class Restarting(IterableDataset):
    """Starts from the beginning, unless a state was loaded."""

    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 10:
            self.place += 1
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class GoingOn(IterableDataset):
    """Goes on where it stopped. Each epoch adds 100 to the examples, so its state lasts across epochs."""

    place = epoch = 0

    def __iter__(self):
        while self.place < 8:
            self.place += 1
            yield 100 * self.epoch + self.place - 1
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class Shuffled(IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(self.generator.sample(range(64), 64))


@pytest.fixture
def validate(team):
    model = Weight(1.0)
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=1), team)
    yield lambda loader: trainer.validate(loader, lambda model, batch: model(torch.tensor(batch).float()).mean())
    trainer.close()


@pytest.mark.parametrize(("kind", "size"), [(Restarting, 10), (GoingOn, 8)])
def test_every_validation_reads_the_whole_stream(loader, validate, kind, size):
    stream, whole = kind(), {"loss": (size - 1) / 2, "count": size}
    kept = loader(stream)
    for _ in range(3):
        assert validate(kept) == validate(loader(stream)) == whole
        assert validate(loader(stream, steps=1)) == {"loss": 1.5, "count": 4}


def test_a_validation_stream_that_gives_nothing_is_an_error(loader, validate):
    once = loader(Stream(iter([1, 2])))
    assert validate(once)["count"] == 2
    with pytest.raises(TrainingError, match=r"validation stream .* gave no examples"):
        validate(once)


@pytest.mark.parametrize(
    ("length", "count"),
    [
        ({"steps": 3}, 12),
        ({"steps": 2, "aggregation_frequency": 2}, 16),
        ({"batches": 2}, 8),
        ({"records": 5}, 5),
        ({"steps": 100}, 30),
        ({"epochs": 2}, 30),
    ],
)
def test_validation_ends_at_the_length_of_its_loader(loader, validate, length, count):
    for data in (list(range(30)), Stream(range(30))):
        assert validate(loader(data, **length)) == {"loss": pytest.approx((count - 1) / 2), "count": count}


def test_validation_with_a_length_ends_on_an_endless_stream(loader, validate):
    assert validate(loader(Stream(itertools.count()), steps=3))["count"] == 12


@pytest.mark.parametrize("kind", [Restarting, GoingOn])
@pytest.mark.parametrize("finds_end", [False, True])
def test_a_stream_resumes_from_every_step_and_from_its_end(loader, read, kind, finds_end):
    whole = read(loader(kind(), epochs=3))
    first, seen = loader(kind(), epochs=2), []

    def check():
        resumed = loader(kind(), epochs=3)
        resumed.load_state_dict(first.state_dict())
        assert seen + read(resumed) == whole

    for step in first:
        seen += read([step])
        if finds_end:
            internal_of(first).find_epoch_end()
        check()
    check()


def test_a_stream_that_is_read_again_in_another_order_is_refused(loader, read):
    def both_parts(generator, **options):
        first, resumed = loader(Shuffled(generator()), steps=5), loader(Shuffled(generator()), **options)
        seen = read(first)
        resumed.load_state_dict(first.state_dict())
        return seen + read(resumed)

    assert sorted(both_parts(lambda: random)) == list(range(64))
    with pytest.raises(Refusal, match=r"(?s)came in another order.*allow_changed_data=true"):
        both_parts(random.Random)
    assert len(both_parts(random.Random, allow_changed_data=True)) == 64


def test_a_fingerprint_sees_values_and_not_their_place_in_memory():
    def example(value):
        return {"x": torch.full((3, 2), value).T, "a": torch.tensor([value]).numpy(), "o": Stream(["text", value])}

    assert fingerprint(example(1)) == fingerprint(dict(reversed(example(1).items())))
    assert all(fingerprint(example(1)[key]) != fingerprint(example(2)[key]) for key in "xao")


class WithLength(Stream):
    def __len__(self):
        return 10


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 6), (True, 4)])
def test_the_length_of_a_stream_gives_the_number_of_steps(loader, capsys, drop_last, steps):
    right = loader(WithLength(range(10)), epochs=2, drop_last=drop_last)
    assert right.total_steps == len(list(right)) == steps and capsys.readouterr().err == ""
    wrong = loader(WithLength(range(20)), epochs=2, drop_last=drop_last)
    assert len(list(wrong)) == 10 and capsys.readouterr().err.count("does not fit its len()") == 1


def test_periods_in_epochs_are_on_time_and_the_stream_sees_each_update(toy):
    class Own(Toy):
        """Each example is the weight at the time it is read, which falls by 1 per step."""

        def build_model(self):
            self.model = Weight()
            return self.model

        def dataset(self, split):
            return Made(self) if split == "train" else [1]

        def loss(self, model, batch):
            return model(1.0), {"made_with": batch.mean()}

    class Made(IterableDataset):
        def __init__(self, recipe):
            self.recipe = recipe

        def __iter__(self):
            return (self.recipe.model.w.item() for _ in range(6))

    periods = ("validate.every=1epochs", "checkpoint.every=1epochs", "checkpoint.keep=9", "loader.streams=shared")
    run = toy(Own(), "max_length.epochs=3", *periods, global_batch_size=2)
    assert column(run, "step", "validation") == [3, 6, 9] and column(run, "made_with") == list(range(0, -9, -1))
    assert [int(path.name[5:]) for path in sorted((run.run_dir / "checkpoints").glob("step-*"))] == [3, 6, 9]
    assert log(run).count("is a shared stream") == 1


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_that_is_extended_at_the_end_of_an_epoch_validates_on_time(toy, workers):
    job = (Toy(Restarting(), [1]), "validate.every=1epochs", f"loader.workers={workers}")
    settings = {"global_batch_size": 4, "run_dir": "run", "resume": "auto"}
    toy(*job, "max_length.steps=3", **settings)
    run = toy(*job, "max_length.steps=7", slots=3, **settings)
    assert column(run, "step", "validation") == [3, 6, 7] and weight(run) == -(2 * (1.5 + 5.5 + 8.5) + 1.5)


def test_the_same_examples_in_another_order_on_each_slot_are_refused(toy):
    with pytest.raises(Refusal, match=r"(?s)shuffled differently on each slot.*used 2 times.*seed"):
        toy(Toy(Stream(range(64), range(63, -1, -1))), global_batch_size=4)


@pytest.mark.long
def test_a_stream_that_is_wrongly_called_shared_is_refused(toy):
    with pytest.raises(Refusal, match="the slots read different examples"):
        toy(Toy(Stream(range(8), range(8, 16))), "loader.streams=shared", global_batch_size=4)


@pytest.mark.long
def test_a_long_stream_that_each_slot_shuffles_in_its_own_way_is_refused(toy):
    orders = [random.Random(seed).sample(range(50_000), 50_000) for seed in (0, 1)]
    with pytest.raises(Refusal, match="shuffled differently on each slot"):
        toy(Toy(Stream(*orders)), "max_length.steps=1", global_batch_size=4)


@pytest.mark.long
@pytest.mark.parametrize(("longer", "used", "notes"), [(32, 30, 1), (17, 30, 0)])
def test_drop_last_says_when_it_leaves_a_part_of_a_slots_stream(toy, longer, used, notes):
    recipe = Witness(Stream(range(longer), range(100, 116)), "seen")
    run = toy(recipe, "drop_last=true", "max_length.epochs=2", global_batch_size=10)
    assert len(Path("seen").read_text().splitlines()) == 12 and len(recipe.seen()) == 2 * used
    assert log(run).count("the shortest of the slots' streams") == notes
    assert log(run).count("gives each slot its own stream") == 1
