"""`loader.streams=sharded`, with streams that need no library."""

import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

import launcher
from launcher import Recipe, Refusal
from launcher.config.schema import Length, Loading
from tests.data_loading.test_order import data_of, examples, rest_of
from tests.toys import HUGE, Toy, column, rank, records, weight

SHARDED = Loading(streams="sharded")


class Files(IterableDataset):
    """Lists of examples as its files. It writes down which rank has read which example."""

    def __init__(self, files, log=None):
        self.files, self.log = files, log

    def shard(self, num_shards, index):
        self.files = self.files[index::num_shards]
        return self

    def __iter__(self):
        for example in (example for file in self.files for example in file):
            yield self.logged(example)

    def logged(self, example):
        if self.log:
            with open(self.log, "a") as log:
                log.write(f"[{rank()}, {example}]\n")
        return example


class FilesWithState(Files):
    """Goes on where it stopped, even after its end."""

    place = 0

    def __iter__(self):
        for example in [example for file in self.files for example in file][self.place :]:
            self.place += 1
            yield self.logged(example)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


UNEQUAL = [[1, 2, 3, 4, 5], [11, 12], [21, 22, 23], [6]]
# With micro-batches of 2, 2 and 1, from the files 0 and 3, 1, and 2.
BATCHES = [[1, 2, 11, 12, 21], [3, 4, 22], [5, 6, 23]]


def sharded(recipe, **settings):
    return data_of(recipe, **{"global_batch_size": 5, "micro_batch_size": 2, "loader": SHARDED} | settings)


def validation_of(data, name=""):
    return [micro.batch.tolist() for micro in data.validation[name].one_epoch()]


@pytest.mark.parametrize(("kind", "workers"), [(Files, 0), (FilesWithState, 0), (FilesWithState, 2)])
def test_batches_get_shorter_as_shards_end_and_each_epoch_has_every_example(kind, workers):
    data = sharded(Toy(kind(UNEQUAL), kind(UNEQUAL)), epochs=2, loader=Loading(workers, "sharded"))
    assert rest_of(data) == BATCHES * 2
    assert validation_of(data) == validation_of(data) == [[1, 2], [11, 12], [21], [3, 4], [22], [5, 6], [23]]


def test_a_resume_reads_only_the_rest_and_from_the_start_only_after_a_note(capsys):
    for kind, read in ((FilesWithState, [5, 6, 23]), (Files, [1, 2, 3, 4, 5, 6, 21, 22, 23])):
        first, resumed = sharded(Toy(kind(UNEQUAL))), sharded(Toy(kind(UNEQUAL, log=kind.__name__)))
        assert [examples(first.next_step()) for _ in range(2)] == BATCHES[:2]
        resumed.train.load_state_dict(first.train.state_dict())
        assert rest_of(resumed) == BATCHES[2:]
        assert [example for _, example in records(".", kind.__name__)] == read
        assert ("read again from the start" in capsys.readouterr().err) == (kind is Files)


class Noisy(Files):
    generator = random

    def __iter__(self):
        return (self.generator.randrange(1000) for _ in super().__iter__())


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_stream_that_draws_random_numbers_resumes_at_any_step(steps):
    whole, first, resumed = (sharded(Toy(Noisy(UNEQUAL)), epochs=2) for _ in range(3))
    before = [examples(first.next_step()) for _ in range(steps)]
    first.position(exact_epoch=True)
    resumed.train.load_state_dict(first.train.state_dict())
    batches = rest_of(whole)
    assert before + rest_of(resumed) == batches
    assert batches[:3] != batches[3:]


def test_a_resume_notices_other_examples_and_refuses_other_shards():
    (first := sharded(Toy(Files(UNEQUAL)))).next_step()
    state, resumed = first.train.state_dict(), sharded(Toy(Files(UNEQUAL[::-1])))
    resumed.train.load_state_dict(state)
    with pytest.raises(Refusal, match="came in another order"):
        resumed.next_step()
    with pytest.raises(Refusal, match="Use micro_batch_size=2"):
        sharded(Toy(Files(UNEQUAL)), micro_batch_size=3).train.load_state_dict(state)
    with pytest.raises(Refusal, match=r"Keep loader\.streams as the run had it"):
        sharded(Toy(Files(UNEQUAL)), loader=Loading()).train.load_state_dict(state)


def test_the_lengths_of_the_shards_give_the_steps(capsys):
    class Sized(Files):
        def __len__(self):
            return sum(map(len, self.files))

    data = sharded(Toy(Sized(UNEQUAL)), epochs=2)
    assert data.train.total_steps == len(rest_of(data)) == 6
    dropping = sharded(Toy(Sized(UNEQUAL)), epochs=2, drop_last=True)
    assert (dropping.train.total_steps, rest_of(dropping)) == (2, BATCHES[:1] * 2)
    notes = capsys.readouterr().err
    assert "ends when its shortest shard ends" in notes
    assert "len()" not in notes


class ByIndex(Toy):
    def dataset(self, split, num_shards, index):
        stream = Files(self.data["train"][index::num_shards], log=Path.cwd() / split)
        return stream if split == "train" else {"stream": stream, "table": [1, 2, 3][index::num_shards]}


def test_a_recipe_can_take_the_shard_in_any_mode():
    data = sharded(ByIndex(UNEQUAL))
    assert (rest_of(data), validation_of(data, "table")) == (BATCHES, [[1, 2], [3]])
    assert rest_of(sharded(ByIndex(UNEQUAL), loader=Loading())) == [[1, 2, 3, 4, 5], [11, 12, 21, 22, 23], [6]]


def test_shards_that_ignore_their_index_are_refused():
    class Careless(Toy):
        def dataset(self, split, num_shards=1, index=0):
            return Files(UNEQUAL)

    with pytest.raises(Refusal, match=r"all shards of .* begin with the same examples"):
        sharded(Careless(), global_batch_size=4).next_step()
    same_header = Files([[0, 0, 1, 2], [0, 0, 3, 4]])
    assert rest_of(sharded(Toy(same_header), global_batch_size=4)) == [[0, 0, 0, 0], [1, 2, 3, 4]]


def test_what_cannot_be_sharded_is_refused_for_training_and_shared_for_validation(capsys):
    class Whole(IterableDataset):
        def __iter__(self):
            return iter([1, 2, 3])

    with pytest.raises(Refusal, match="A Whole has no shard method"):
        sharded(Toy(Whole()))
    with pytest.raises(Refusal, match=r"too few files for 3 shards.\s+Shard 2 has no examples"):
        sharded(Toy(Files(UNEQUAL[:2])), max_length=Length(steps=1)).next_step()
    assert validation_of(sharded(Toy(Files(UNEQUAL), Whole()))) == [[1, 2], [3]]
    assert "So it is read without shards." in capsys.readouterr().err


def test_a_loader_of_a_hand_written_loop_takes_shards(loader, read):
    settings = {"global_batch_size": 5, "streams": "sharded"}
    assert read(loader(Files(UNEQUAL), micro_batch_size=2, **settings)) == [x for batch in BATCHES for x in batch]
    with pytest.raises(Refusal, match="Give micro_batch_size"):
        loader(Files(UNEQUAL), **settings)


SETTINGS = ("loader.streams=sharded", "global_batch_size=5", "micro_batch_size=2")
MEANS = [sum(batch) / len(batch) for batch in BATCHES]


def test_no_rank_reads_the_shards_of_another_through_a_resume_on_other_slots(toy, train, tmp_path):
    recipe = Toy(FilesWithState(UNEQUAL, log=tmp_path / "read"), Files(UNEQUAL))
    first = toy(recipe, *SETTINGS, "max_length.steps=1", slots=3)
    assert sorted(records(tmp_path, "read")) == [[0, 1], [0, 2], [1, 11], [1, 12], [2, 21]]
    (tmp_path / "read").unlink()
    resumed = train(recipe, "max_length.epochs=1", resume=first.run_dir, slots=2)
    assert sorted(records(tmp_path, "read")) == [[0, example] for example in (3, 4, 5, 6, 22, 23)]
    assert (column(resumed, "count"), column(resumed, "x")) == ([5, 3, 3], pytest.approx(MEANS))
    assert weight(resumed) == pytest.approx(-sum(MEANS))
    assert (resumed.validation["count"], resumed.validation["x"]) == (11, 10)


@pytest.mark.long
def test_more_slots_than_shards_with_lazy_layers_and_a_part_of_the_validation(toy):
    class Lazy(ByIndex):
        def build_model(self):
            return torch.nn.LazyLinear(1)

        def loss(self, model, batch):
            return model(batch[:, None]).mean(), {"x": batch.mean()}

    run = toy(Lazy(UNEQUAL), *SETTINGS, "validate.batches=1", "loader.workers=1", "reproducible=true", slots=4)
    assert column(run, "x") == pytest.approx(MEANS)
    assert [run.validation[name] for name in ("stream/count", "stream/x", "table/count")] == [5, MEANS[0], 3]


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(2))])
def test_shards_with_fp16_aggregation_and_a_skipped_step(toy, device):
    stream = Files([[1, 1, HUGE, 1, 6], [3, 3, 1]])
    settings = ("loader.streams=sharded", "global_batch_size=2", "aggregation_frequency=2", "loader.workers=1")
    run = toy(Toy(stream), *settings, "amp=default", "amp.init_scale=8", device=device)
    assert (column(run, "count"), column(run, "skipped"), weight(run)) == ([4, 3, 1], [False, True, False], -8)


class Echo(Toy):
    def predict(self, model, batch):
        return {"x": batch}


@pytest.mark.long
def test_evaluate_reads_shards_and_predict_keeps_the_order_of_the_data(toy, tmp_path):
    recipe = Echo(Files(UNEQUAL), Files(UNEQUAL, log=tmp_path / "read"))
    run = toy(recipe, *SETTINGS, slots=1)
    (tmp_path / "read").unlink()
    metrics = launcher.evaluate(run, recipe=recipe, slots=2)
    assert (metrics["count"], metrics["x"]) == (11, 10)
    assert sorted(example for reader, example in records(tmp_path, "read") if reader == 1) == [11, 12]
    launcher.predict(run, recipe=recipe, out="lines", slots=2)
    assert [line["x"] for line in records(".", "lines")] == [x for file in UNEQUAL for x in file]


class Coupled(Recipe):
    """The loss weights each row by its place in the step."""

    def build_model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return Files(UNEQUAL)

    def encode(self, model, batch):
        return {"y": model(batch.float()[:, None])[:, 0]}

    def batch_loss(self, model, encoded):
        return encoded["y"] @ torch.arange(len(encoded["y"])).float()


@pytest.mark.long
def test_batch_loss_gets_the_rows_in_the_order_of_the_shards_with_a_sharded_model(toy):
    run = toy(Coupled(), *SETTINGS, shard_model=True, slots=2)
    gradients = [sum(place * x for place, x in enumerate(batch)) for batch in BATCHES]
    assert column(run, "grad_norm") == pytest.approx(gradients)
    assert (run.state_dict()["weight"].item(), run.validation["count"]) == (pytest.approx(-sum(gradients)), 11)
