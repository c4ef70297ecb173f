"""All ranks, a resume and `evaluate` see the same data, and no split repeats the training examples."""

import json
import os
import random
import sys
import time
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, random_split

import launcher
from launcher import Refusal
from launcher.build.data import build_data, build_split
from launcher.build.settings import resolve_settings
from launcher.config.schema import Config, Length
from launcher.data.sample import Sampler
from launcher.distributed.context import Context
from tests.data_loading.test_datasets import Counting
from tests.data_loading.test_loader import Stream
from tests.toys import Points, Toy, column, rank


def difference(first, second):
    return Sampler(second).difference(Sampler(second).summary(), Sampler(first).summary())


@dataclass
class Pair:
    text: str
    ids: object


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.full((3,), x, dtype=torch.bfloat16),
        lambda x: {"image": np.full((2, 2), x, np.uint8), "label": 0},
        lambda x: UserDict(ids=[1, 2, 50_000 + x]),
        lambda x: Pair(f"text {x}", None),
        lambda x: torch.eye(6)[x],
        lambda x: (-1.0) ** x,
    ],
)
def test_a_changed_example_is_found_in_any_container(make):
    first, same, other = ([make(1)] * 499 + [make(last)] for last in (1, 1, 2))
    assert (difference(first, same), difference(first, other)) == (None, "Example 499")


def test_any_changed_label_of_a_tensor_dataset_is_found():
    labels = torch.zeros(5000, dtype=torch.int64)
    assert difference(TensorDataset(labels), TensorDataset(labels.index_fill(0, torch.tensor(7), 1))) == "An example"


def test_files_may_be_in_another_folder_but_not_have_other_names(tmp_path):
    def examples(folder, name):
        return [{"label": 1, "file": str(tmp_path / folder / name)}]

    first = examples("job1", "cat.png")
    assert difference(first, examples("job2", "cat.png")) is None
    assert difference(first, examples("job3", "dog.png")) == difference(["yes/no"], ["maybe/no"]) == "Example 0"


class Flipping(list):
    def __getitem__(self, index):
        return super().__getitem__(index) * random.SystemRandom().choice([-1, 1] if index % 2 else [1])


def test_rounding_and_random_transforms_are_no_difference():
    assert difference([1.0], [1.000001]) is difference([1.0], [1]) is None
    assert difference(Flipping([1] * 64), Flipping([1] * 64)) is None
    assert difference(Flipping([1] * 64), Flipping([2] * 64)) == "Example 0"
    assert Sampler(Points(9, 1.0)).summary() == Sampler(Points(9, 1.0), workers=1).summary()


def test_the_check_reads_little_of_a_slow_dataset_and_keeps_its_state(monkeypatch):
    dataset = Counting()
    dataset.set_epoch(1)
    monkeypatch.setattr(time, "monotonic", lambda: dataset.reads)  # Each read takes a second.
    assert (Sampler(dataset).summary().random, dataset.reads) == (2, 100)


def built(recipe, saved=None, split=None, /, **settings):
    config, context = Config(global_batch_size=2, max_length=Length(epochs=1), **settings), Context(torch.device("cpu"))
    if split:
        return build_split(recipe, config, resolve_settings(config, context), context, split, saved=saved)[""].dataset
    return build_data(recipe, config, resolve_settings(config, context), context, saved)


@pytest.mark.parametrize("changed", [([1, 9, 3], [4]), ([1, 2, 3], [9]), ([1, 2, 3], [4, 5])])
def test_changed_data_are_refused_on_a_resume_unless_that_is_allowed(changed):
    saved = built(Toy([1, 2, 3], [4])).train.state_dict()
    built(Toy([1, 2, 3], [4]), saved)
    with pytest.raises(Refusal, match=r"(?s)data differ from those.*allow_changed_data=true"):
        built(Toy(*changed), saved)
    built(Toy(*changed), built(Toy(*changed), saved, allow_changed_data=True).train.state_dict())
    built(Toy(*changed), {key: value for key, value in saved.items() if key != "data"})


def test_evaluate_refuses_changed_data_unless_its_settings_ask_for_others():
    saved = built(Toy([1, 2, 3], [4])).train.state_dict()
    with pytest.raises(Refusal, match=r'Example 0 of dataset\("validation"\) is not what it was'):
        built(Toy([1, 2, 3], [9]), saved, "validation")
    assert built(Toy([1, 2, 3], [9]), saved, "validation", recipe={"_target_": "toy", "validation": [9]}) == [9]


def test_a_changed_stream_is_refused_at_the_end_of_an_epoch_too():
    (first := built(Toy(Stream(range(2))))).next_step()
    first.next_step()
    state = first.train.state_dict()
    assert state["position"]["offset"] == 0
    built(Toy(Stream(range(2)))).train.load_state_dict(state)
    with pytest.raises(Refusal, match="other values"):
        built(Toy(Stream(range(1, 3)))).train.load_state_dict(state)


SPLITS = ("train", "validation", "test")
SIZES = dict(zip(SPLITS, (300, 50, 40), strict=True))


class Split(Toy):
    def __init__(self, way):
        self.way, self.generator = way, torch.Generator().manual_seed(1)
        self.rows = torch.randn(390, 4, generator=torch.Generator().manual_seed(0))

    def dataset(self, split):
        return self.way(self, split)


def sliced(rows, split):
    return rows.split(list(SIZES.values()))[SPLITS.index(split)]


def split_then_noise(recipe, split):
    rows = sliced(recipe.rows[np.random.permutation(390)], split)
    return TensorDataset(rows, torch.randn(len(rows)))


WAYS = {
    "random_split": lambda r, split: random_split(TensorDataset(r.rows), list(SIZES.values()))[SPLITS.index(split)],
    "split drawn rows": lambda r, split: TensorDataset(sliced(torch.randn(390, 4), split)),
    "shuffle": lambda r, split: TensorDataset(sliced(r.rows[random.sample(range(390), 390)], split)),
    "own generator": lambda r, split: TensorDataset(sliced(r.rows[torch.randperm(390, generator=r.generator)], split)),
    "with index": lambda r, split: TensorDataset(
        sliced(r.rows[torch.randperm(390)], split), torch.arange(SIZES[split]) / 1
    ),
    "randn": lambda r, split: TensorDataset(torch.randn(SIZES[split], 4), torch.randn(SIZES[split])),
    "randn, equal sizes": lambda r, split: TensorDataset(torch.randn(50, 4)),
    "randn, shuffled": lambda r, split: TensorDataset(torch.randn(n := 10 * SIZES[split], 4)[torch.randperm(n)]),
    "split, then noise": split_then_noise,
}


def rows_of(dataset):
    return [tuple(dataset[index][0].tolist()) for index in range(len(dataset))]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_no_split_repeats_another_and_evaluate_gets_the_runs_data(way):
    data = built(Split(way))
    saved = data.train.state_dict()
    train, validation = rows_of(data.train.dataset), rows_of(data.validation[""].dataset)
    rows = train + validation + rows_of(built(Split(way), saved, "test"))
    assert len(set(rows)) == len(rows)
    assert (
        rows_of(built(Split(way), saved, "validation")) == rows_of(built(Split(way), None, "validation")) == validation
    )
    assert rows_of(built(Split(way), saved).validation[""].dataset) == validation


def test_a_stored_run_keeps_the_validation_data_that_it_began_with():
    recipe = Split(WAYS["random_split"])
    torch.manual_seed(0)
    _, old = (recipe.dataset(split).indices for split in SPLITS[:2])
    saved = built(recipe).train.state_dict()
    del saved["data"]
    for _ in range(2):
        data = built(recipe, saved)
        saved = data.train.state_dict()
        assert data.validation[""].dataset.indices == old != built(recipe).validation[""].dataset.indices


def test_a_split_that_each_call_makes_anew_is_refused():
    with pytest.raises(Refusal, match="gives other examples in each call"):
        built(Split(lambda r, split: TensorDataset(sliced(r.rows[np.random.default_rng().permutation(390)], split))))


def test_ranks_with_other_data_are_refused_on_one_node(run):
    class Unseeded(Toy):
        def dataset(self, split):
            return Subset(range(400), np.random.default_rng(rank()).permutation(400)[:200].tolist())

    with pytest.raises(Refusal, match=r'(?s)Example 0 of dataset\("train"\) differs between rank 0 and rank 1.*a seed'):
        run(Unseeded())


IDS_FROM_A_SET = """
from pathlib import Path
from tests.toys import Toy

class Ids(Toy):
    def __init__(self):
        super().__init__(range(26), range(26))
        self.ids = list(set("abcdefghijklmnopqrstuvwxyz"))
        with open("orders", "a") as file:
            print("".join(self.ids), file=file)

    def collate(self, examples):
        return super().collate([ord(self.ids[each]) for each in examples])
"""


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_every_command_has_the_same_hash_seed_unless_the_user_sets_one(cli, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    Path("ids.py").write_text(IDS_FROM_A_SET)
    job = ("recipe=ids.py:Ids", "slots=1", "device=cpu")
    for command in ((*job, "run_dir=run"), ("evaluate", "run"), ("ops", *job)):
        code, output = cli(*command)
        assert code == 0, output
    assert len(set(Path("orders").read_text().split())) == 1
    assert cli(*job, "run_dir=other", env={"PYTHONHASHSEED": "7"})[0] == 0
    assert len(set(Path("orders").read_text().split())) == 2


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_ids_from_a_set_are_refused_under_torchrun(cli, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    Path("ids.py").write_text(IDS_FROM_A_SET)
    code, output = cli.finish(cli.torchrun(2, "-m", "launcher", "recipe=ids.py:Ids", "device=cpu", "run_dir=run"))
    assert code != 0 and "the ranks have different data" in output and "PYTHONHASHSEED=0" in output, output


def test_workers_have_a_constant_hash_seed(toy):
    class Hashing(Toy):
        def loss(self, model, batch):
            return model(batch).mean(), {"random": sys.flags.hash_randomization}

    assert set(column(toy(Hashing(), slots=1), "random")) == {int(os.environ.get("PYTHONHASHSEED", "0") != "0")}


class FromFile(Toy):
    def dataset(self, split):
        return json.loads(Path("data.json").read_text())


@pytest.mark.long
def test_a_changed_file_stops_a_resume_and_evaluate(toy):
    Path("data.json").write_text("[1, 2, 3, 4]")
    run = toy(FromFile, "max_length.steps=1", global_batch_size=2)
    Path("data.json").write_text("[1, 2, 5, 7]")
    with pytest.raises(Refusal, match="Example 2 of"):
        launcher.evaluate(run)
    assert launcher.evaluate(run, allow_changed_data=True)["x"] == 3.75
    with pytest.raises(Refusal, match="Example 2 of"):
        toy(FromFile, "max_length.steps=2", resume=run.run_dir)
    assert column(toy(FromFile, "max_length.steps=2", resume=run.run_dir, allow_changed_data=True), "x") == [1.5, 6]
    Path("data.json").write_text("[1, 2, 5, 8]")
    with pytest.raises(Refusal, match="Example 3 of"):
        toy(FromFile, "max_length.steps=3", resume=run.run_dir)
