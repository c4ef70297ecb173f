"""Streams from Hugging Face's `datasets` and from WebDataset."""

import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset

from launcher import Refusal
from launcher.data.loader import internal_of
from tests.data_loading.test_loader import Witness
from tests.toys import column, rank

pytestmark = pytest.mark.long  # The libraries take seconds to import.


def numbers(size=64, shards=4):
    import datasets

    return datasets.Dataset.from_dict({"i": list(range(size))}).to_iterable_dataset(num_shards=shards)


def tar_files(shards):
    import webdataset

    with webdataset.ShardWriter("s-%d.tar", maxcount=16, verbose=0) as out:
        for number in range(16 * shards):
            out.write({"__key__": f"{number:03d}", "cls": number})


def web(shards, **shuffle):
    import webdataset

    urls = [f"s-{number}.tar" for number in range(shards)]
    data = webdataset.WebDataset(urls, shardshuffle=4, nodesplitter=webdataset.split_by_node, seed=0)
    return data.shuffle(16, **shuffle).decode().map(lambda example: {"i": example["cls"]})


class Wrapped(IterableDataset):
    """Passes on the state, but not `set_epoch`."""

    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


class Made(Witness):
    """Makes its streams in the workers."""

    def __init__(self, make):
        super().__init__(None, "seen")
        self.make = make

    def dataset(self, split):
        return self.make(split)

    def collate(self, examples):
        return super().collate([example["i"] for example in examples])

    def loss(self, model, batch):
        return super().loss(model, batch) if model.training else model(batch).mean()


def log(run):
    return (run.run_dir / "logs/rank-0.log").read_text()


STREAMS = {
    "plain": numbers,
    "shuffled": lambda: numbers().shuffle(seed=0, buffer_size=16),
    "mapped": lambda: numbers().map(lambda batch: batch, batched=True, batch_size=5).filter(lambda row: row["i"] % 7),
    "shuffled and mapped": lambda: numbers().shuffle(seed=0, buffer_size=16).map(lambda row: row).skip(3),
    "wrapped": lambda: Wrapped(numbers()),
    "wrapped and shuffled": lambda: Wrapped(numbers().shuffle(seed=0, buffer_size=16)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_hugging_face_stream_resumes_from_every_step_as_a_plain_loop_reads_it(loader, read, capsys, name):
    make = STREAMS[name]
    plain, whole = make(), []
    for epoch in range(3):
        getattr(plain, "set_epoch", lambda _: None)(epoch)
        whole += plain
    first, seen = loader(make(), global_batch_size=24, epochs=2), []
    for step in first:
        seen += read([step])
        internal_of(first).find_epoch_end()
        resumed = loader(make(), global_batch_size=24, epochs=3)
        resumed.load_state_dict(first.state_dict())
        assert seen + read(resumed) == whole
    notes = capsys.readouterr().err
    assert ("shuffle buffer" in notes) == ("shuffled" in name) and "another order" not in notes


@pytest.mark.parametrize("name", ["plain", "wrapped"])
def test_each_pass_over_a_hugging_face_stream_is_whole(loader, name):
    stream = STREAMS[name]()
    next(iter(stream))
    sizes = [sum(micro.count for micro in internal_of(loader(stream, steps=n)).one_epoch()) for n in (99, 2, 99, 99)]
    assert sizes == [64, 8, 64, 64]


def test_the_order_does_not_depend_on_loader_workers_except_in_an_epoch_from_an_older_checkpoint(loader, read):
    make = STREAMS["shuffled"]
    first = loader(make(), steps=3, workers=1)
    assert read(first) == list(make())[:12]
    older = {key: value for key, value in first.state_dict().items() if key != "stream_checksum"}
    resumed = loader(make(), workers=1)
    resumed.load_state_dict(older)
    assert read(resumed) == list(torch.utils.data.DataLoader(make(), batch_size=None, num_workers=1))[12:]


def test_validation_does_not_disturb_a_training_stream_from_the_same_source(loader, read):
    def split():
        source = numbers(shards=1).map(lambda row: row)
        return source.skip(8), source.take(8)

    training, validation = split()
    first, seen = loader(training), []
    for step in itertools.islice(first, 5):
        seen += read([step])
        assert len(list(internal_of(loader(validation)).one_epoch())) == 2
    resumed = loader(split()[0])
    resumed.load_state_dict(first.state_dict())
    assert [row["i"] for row in seen + read(resumed)] == list(range(8, 64))


def test_a_shuffled_stream_is_trained_once_across_a_resume_and_validated_whole(toy):
    recipe = Made(lambda split: STREAMS["shuffled"]() if split == "train" else numbers(32, 1))
    settings = {"global_batch_size": 8, "micro_batch_size": 4, "run_dir": "run", "resume": "auto"}
    toy(recipe, "max_length.steps=3", "validate.every=1", **settings)
    run = toy(recipe, "max_length.epochs=1", "validate.every=1", "loader.workers=1", **settings)
    assert sorted(recipe.seen()) == list(range(64)) and column(run, "count", "validation") == [32] * 8
    assert 'dataset("train") is a shared stream' in log(run) and "different examples" not in log(run)


@pytest.mark.parametrize("size", [64, 5000])
def test_a_shuffle_without_a_seed_is_refused(toy, size):
    with pytest.raises(Refusal, match="shuffled differently on each slot"):
        toy(Made(lambda split: numbers(size).shuffle(buffer_size=16)), global_batch_size=8)


def test_a_stream_that_is_split_by_rank_needs_no_seed(toy):
    def make(split):
        from datasets.distributed import split_dataset_by_node

        if split == "train":
            return numbers(600).shard(2, rank()).shuffle(buffer_size=16)
        return split_dataset_by_node(numbers(600).shuffle(seed=0, buffer_size=16), rank(), 2)

    recipe = Made(make)
    run = toy(recipe, global_batch_size=100)
    assert sorted(recipe.seen()) == list(range(600)) and run.validation["count"] == 600
    assert log(run).count("gives each slot its own stream") == 2


def test_the_advice_for_webdataset_makes_its_resume_exact(loader, read, capsys):
    tar_files(4)
    first, resumed = loader(web(4, rng=random), steps=20), loader(web(4, rng=random), epochs=2)
    seen = read(first)
    resumed.load_state_dict(first.state_dict())
    order = [row["i"] for row in seen + read(resumed)]
    assert sorted(order[:64]) == sorted(order[64:]) == list(range(64)) and order[:64] != order[64:]
    assert capsys.readouterr().err == ""


def test_webdataset_gives_the_schedule_its_length_and_is_refused_when_a_resume_reorders_it(toy):
    tar_files(4)
    recipe = Made(lambda split: web(4).with_length(64, silent=True) if split == "train" else None)
    job = (recipe, "scheduler=linear", "checkpoint.every=4", "checkpoint.keep=9")
    whole = toy(*job, global_batch_size=8)
    assert sorted(recipe.seen()) == list(range(64)) and "does not fit" not in log(whole)
    assert torch.tensor(column(whole, "lr")).mul(8).tolist() == [8, 7, 6, 5, 4, 3, 2, 1]
    with pytest.raises(Refusal, match="came in another order"):
        toy(*job, resume=min((whole.run_dir / "checkpoints").glob("step-*")), run_dir="again")
