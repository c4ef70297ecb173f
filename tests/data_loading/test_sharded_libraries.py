"""`loader.streams=sharded` with Hugging Face's `datasets` and with WebDataset, on local files."""

import itertools
import json
import random
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.config.schema import Loading
from tests.data_loading.test_order import examples, rest_of
from tests.data_loading.test_sharded import sharded, validation_of
from tests.toys import Toy, column, rank, records, same_weights

pytestmark = pytest.mark.long  # The libraries take seconds to import.


class Numbers(Toy):
    """File f has the numbers from 10 f on: 3, 4 or 5 of them. Each number that is read is written down."""

    def __init__(self, files=5, change=lambda stream: stream):
        super().__init__()
        self.folder, self.change = Path.cwd(), change
        self.files = [list(range(10 * file, 10 * file + 3 + file % 3)) for file in range(files)]
        self.all = list(itertools.chain(*self.files))
        self.paths = [str(self.folder / f"{file:02d}{self.suffix}") for file in range(files)]
        for path, numbers in zip(self.paths, self.files, strict=True):
            self.write(path, numbers)

    def logged(self, number):
        with open(self.folder / "read", "a") as log:
            log.write(f"[{rank()}, {number}]\n")
        return number

    def files_read(self):
        """The pairs of a rank and a file, since the last call."""
        pairs = {(reader, number // 10) for reader, number in records(self.folder, "read")}
        (self.folder / "read").unlink(missing_ok=True)
        return pairs


class JsonLines(Numbers):
    suffix = ".jsonl"

    def write(self, path, numbers):
        Path(path).write_text("".join(json.dumps({"i": number}) + "\n" for number in numbers))

    def dataset(self, split):
        import datasets

        stream = datasets.load_dataset("json", data_files=self.paths, split="train", streaming=True)
        if split != "train":
            return stream
        return self.change(stream.map(lambda row: {"i": self.logged(row["i"])}))

    def collate(self, rows):
        return super().collate([row["i"] for row in rows])


class TarFiles(Numbers):
    suffix = ".tar"

    def write(self, path, numbers):
        import webdataset

        with webdataset.TarWriter(path) as out:
            for number in numbers:
                out.write({"__key__": str(number), "cls": number})

    def dataset(self, split, num_shards, index):
        import webdataset

        stream = webdataset.WebDataset(self.paths[index::num_shards], shardshuffle=10, detshuffle=True)
        numbers = stream.decode().map(lambda sample: sample["cls"])
        return self.change(numbers.map(self.logged)) if split == "train" else numbers


def shuffled(kind):
    if kind is JsonLines:
        return lambda stream: stream.shuffle(seed=0, buffer_size=6)
    return lambda stream: stream.shuffle(6, rng=random)


def flat(batches):
    return list(itertools.chain(*batches))


def test_micro_batch_j_is_from_hugging_faces_shard_j():
    recipe = JsonLines(change=shuffled(JsonLines))
    steps = list(iter(sharded(recipe, epochs=2).next_step, None))
    for epoch, index in itertools.product(range(2), range(3)):
        (shard := recipe.dataset("train").shard(3, index)).set_epoch(epoch)
        micro_batches = [step.batches[0].micro_batches[index] for step in steps if step.epoch == epoch]
        assert flat(micro.batch.tolist() for micro in micro_batches if micro) == [row["i"] for row in shard]


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("kind", [JsonLines, TarFiles])
def test_every_example_comes_once_with_any_workers_and_through_a_resume_at_any_step(kind, shuffles, capsys):
    recipe = kind(change=shuffled(kind)) if shuffles else kind()
    whole = sharded(recipe, epochs=2)
    batches, states = [], []
    while step := whole.next_step():
        batches.append(examples(step))
        states.append(whole.train.state_dict())
    first, second = flat(batches)[: len(recipe.all)], flat(batches)[len(recipe.all) :]
    assert sorted(first) == sorted(second) == sorted(flat(validation_of(whole))) == recipe.all
    assert first != second or not shuffles
    assert rest_of(sharded(recipe, epochs=2, loader=Loading(2, "sharded"))) == batches
    for done, state in enumerate(states, 1):
        (resumed := sharded(recipe, epochs=2)).train.load_state_dict(state)
        assert rest_of(resumed) == batches[done:]
    assert "again" not in capsys.readouterr().err


@pytest.mark.parametrize(("shuffles", "files_again"), [(False, 1), (True, 10)])
@pytest.mark.parametrize("kind", [JsonLines, TarFiles])
def test_a_resume_does_not_read_finished_files(kind, shuffles, files_again):
    recipe = kind(30, shuffled(kind)) if shuffles else kind(30)
    first, resumed = (sharded(recipe, global_batch_size=2) for _ in range(2))
    before = flat(examples(first.next_step()) for _ in range(59))
    recipe.files_read()
    resumed.train.load_state_dict(first.train.state_dict())
    assert sorted(before + flat(rest_of(resumed))) == recipe.all
    assert len(recipe.files_read()) == files_again


@pytest.mark.parametrize("kind", [JsonLines, TarFiles])
def test_the_run_has_the_same_bits_on_other_slots_and_each_rank_reads_its_own_files(toy, train, kind):
    recipe = kind(change=shuffled(kind))
    settings = ("loader.streams=sharded", "global_batch_size=6", "micro_batch_size=2", "reproducible=true")
    one = toy(recipe, *settings, "max_length.epochs=2", slots=1)
    recipe.files_read()
    first = toy(recipe, *settings, "max_length.steps=2", "loader.workers=1", slots=3)
    readers, files = zip(*recipe.files_read(), strict=True)
    assert (set(readers), len(set(files))) == ({0, 1, 2}, len(files))
    resumed = train(recipe, "max_length.epochs=2", "loader.workers=0", resume=first.run_dir, slots=2)
    assert same_weights(one, resumed)
    assert sum(column(resumed, "count")) == 2 * resumed.validation["count"] == 2 * len(recipe.all)


def by_node(stream):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, 0, 2)


@pytest.mark.parametrize(
    ("kind", "files", "change", "message"),
    [
        (JsonLines, 2, lambda stream: stream, r"too few files for 3 shards.\s+It has 2"),
        (JsonLines, 5, lambda stream: stream.shuffle().map(dict), "shuffled without a seed"),
        (JsonLines, 5, lambda stream: stream.take(4).map(dict), r"uses take\(\)"),
        (JsonLines, 5, lambda stream: stream.skip(4).shuffle(seed=0), r"uses skip\(\)"),
        (JsonLines, 5, lambda stream: stream.filter(lambda _, i: i % 2, with_indices=True), "uses with_indices"),
        (JsonLines, 5, by_node, "already split by rank"),
        (TarFiles, 2, lambda stream: stream, r"too few files for 3 shards.\s+For index=2 it raised IndexError"),
        (TarFiles, 5, lambda stream: stream.shuffle(6), "shuffled without a seed"),
    ],
)
def test_a_stream_that_sharding_would_change_is_refused(kind, files, change, message):
    with pytest.raises(Refusal, match=message):
        sharded(kind(files, change))


def test_a_seed_that_depends_on_the_rank_is_refused(run):
    recipe = JsonLines(change=lambda stream: stream.shuffle(seed=rank()))
    with pytest.raises(Refusal, match="shuffled differently on each slot"):
        run(recipe, "loader.streams=sharded")


def test_a_validation_stream_from_take_keeps_its_examples(capsys):
    class Taking(JsonLines):
        def dataset(self, split):
            return super().dataset(split) if split == "train" else super().dataset(split).take(4)

    assert validation_of(sharded(Taking())) == [[0, 1], [2, 10]]
    assert "So it is read without shards." in capsys.readouterr().err


@pytest.mark.parametrize("kind", [JsonLines, TarFiles])
def test_a_stream_that_repeats_is_not_read_file_by_file(kind):
    recipe = kind(12, lambda stream: shuffled(kind)(stream).repeat(2))
    batches = flat(rest_of(sharded(recipe, global_batch_size=2)))
    assert sorted(batches[: len(recipe.all)]) == sorted(batches[len(recipe.all) :]) == recipe.all


class Mixed(TarFiles):
    def dataset(self, split, num_shards, index):
        import webdataset

        def source(paths):
            files = webdataset.WebDataset(
                paths[index::num_shards], shardshuffle=False, nodesplitter=webdataset.split_by_node
            )
            return self.change(files.decode().map(lambda sample: self.logged(sample["cls"])))

        return (
            webdataset.RandomMix([source(self.paths[:4]), source(self.paths[4:])], longest=True)
            if split == "train"
            else None
        )


def test_pipelines_inside_a_mix_are_not_split_again(toy):
    recipe = Mixed(8)
    toy(recipe, "loader.streams=sharded", "global_batch_size=4", "micro_batch_size=2")
    assert sorted(number for _, number in records(recipe.folder, "read")) == recipe.all
    with pytest.raises(Refusal, match="shuffled without a seed"):
        sharded(Mixed(8, lambda stream: stream.shuffle(6)), global_batch_size=4)


def test_a_changed_file_of_a_hugging_face_stream_is_refused_on_a_resume():
    recipe = JsonLines()
    (first := sharded(recipe, loader=Loading())).next_step()
    recipe.write(recipe.paths[0], [7, 8, 9])
    with pytest.raises(Refusal, match="other values"):
        sharded(recipe, loader=Loading()).train.load_state_dict(first.train.state_dict())
