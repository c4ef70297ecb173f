"""What the user's code sees while it reads: its own random generators, and the progress."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from launcher.api.progress import start_run
from launcher.config.schema import Loading
from tests.data_loading.test_loader import Stream, Witness
from tests.data_loading.test_order import data_of, examples, rest_of
from tests.toys import Toy, column

SHARED = np.random.default_rng()


class Drawing(Dataset):
    def __init__(self, draw=None, size=8):
        self.draw, self.size = draw, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return float(self.draw())


class Lazy(Drawing):
    def __getitem__(self, index):
        self.draw = self.draw or np.random.default_rng(0).random
        return self.draw()


class PerEpoch(Drawing):
    def set_epoch(self, epoch):
        self.draw = random.Random(epoch).random


class OfClass(Drawing):
    generator = random.Random()

    def __getitem__(self, index):
        return self.generator.random()


def closing_over(generator):
    return lambda: generator.random()


KEEPING_A_GENERATOR = {
    "numpy": lambda: Drawing(np.random.default_rng().random),
    "old numpy": lambda: Drawing(np.random.RandomState().rand),
    "torch": lambda: Drawing(functools.partial(torch.rand, (), generator=torch.Generator())),
    "closure": lambda: Drawing(closing_over(random.Random())),
    "global": lambda: Drawing(lambda: SHARED.random()),
    "class": OfClass,
    "lazy": Lazy,
    "per epoch": PerEpoch,
    "many parts": lambda: ConcatDataset([Drawing(random.Random(0).random, 1 + (part > 69)) for part in range(72)]),
}


@pytest.mark.parametrize("make", KEEPING_A_GENERATOR.values(), ids=KEEPING_A_GENERATOR)
def test_a_kept_generator_follows_the_position_through_workers_and_a_resume(loader, read, make):
    whole = read(loader(make(), epochs=2))
    first, resumed = loader(make(), steps=1), loader(make(), epochs=2, workers=2)
    seen = read(first)
    resumed.load_state_dict(first.state_dict())
    assert seen + read(resumed) == whole and len(set(whole)) == len(whole)


def test_each_generator_has_its_own_seed_and_is_left_as_it_was(loader, read):
    first, second = random.Random(1), random.Random(1)
    assert 0 not in read(loader(Drawing(lambda: first.random() - second.random())))
    assert first.random() == random.Random(1).random()


def test_the_generator_of_a_stream_is_left_alone(loader, read):
    class Drawn(IterableDataset):
        generator = random.Random(5)

        def __iter__(self):
            return (self.generator.random() for _ in range(8))

    plain = random.Random(5)
    assert read(loader(Drawn())) == [plain.random() for _ in range(8)]


@pytest.mark.parametrize("data", [range(8), Stream(range(8))])
def test_the_recipes_generator_is_seeded_for_collate(data):
    class Masking(Toy):
        def __init__(self):
            super().__init__(data)
            self.generator = np.random.default_rng()

        def collate(self, examples):
            return self.generator.integers(10**9, size=len(examples))

    drawn = rest_of(data_of(Masking()))
    assert drawn == rest_of(data_of(Masking(), loader=Loading(workers=1))) and len(np.unique(drawn)) == 8


@pytest.mark.long
def test_slots_draw_what_one_slot_draws_from_a_kept_generator(train):
    one, two = (Witness(Drawing(np.random.default_rng(0).random, 16), name) for name in ("one", "two"))
    train(one, slots=1, global_batch_size=4, micro_batch_size=2)
    train(two, global_batch_size=4, micro_batch_size=2)
    assert len(set(one.seen())) == 16 and sorted(one.seen()) == sorted(two.seen())


class Watching(Toy):
    """Each example and each micro-batch is 10 times the step plus the epoch, as `progress` gave them."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def now(self):
        return 10 * self.progress.step + self.progress.epoch

    def dataset(self, split):
        recipe = self

        class Live(IterableDataset):
            def __iter__(self):
                return (recipe.now() for _ in range(6))

            def shard(self, num_shards, index):
                return self

        return None if split != "train" else Drawing(self.now, 6) if self.kind == "indexed" else Live()

    def collate(self, examples):
        return torch.tensor([*examples, self.now()]).float()

    def count(self, batch):
        assert batch.tolist() == [self.now()] * 3
        return 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["indexed", "shared", "sharded"])
def test_reading_sees_the_step_and_the_epoch_of_its_batch(kind, workers):
    run = start_run()
    loading = Loading(workers, "auto" if kind == "indexed" else kind)
    first, resumed = (
        data_of(Watching(kind), 3, aggregation_frequency=2, micro_batch_size=2, loader=loading) for _ in "ab"
    )
    steps = [examples(first.next_step()), examples(first.next_step())]
    first.train.read_ahead()
    resumed.train.load_state_dict(first.train.state_dict())
    steps += rest_of(resumed)
    assert [step[::3] for step in steps] == [[10, 10], [20, 21], [31, 31], [42, 42], [52]]
    assert rest_of(first) == steps[2:] and (run.step, run.epoch) == (0, 0)


@pytest.mark.long
@pytest.mark.gpus(1)
def test_progress_is_right_while_a_gpu_job_reads_ahead(toy):
    run = toy(Watching("indexed"), "max_length.epochs=2", global_batch_size=2, slots=1, device="cuda")
    assert column(run, "x") == [10, 20, 30, 41, 51, 61]


@pytest.mark.parametrize("data", [list(range(8)), Stream(range(8))])
def test_the_first_examples_can_be_read_in_the_middle_of_an_epoch(data):
    steps = data_of(Toy(data))
    steps.next_step()
    assert steps.train.first_examples(5) == [0, 1, 2, 3, 4]
    assert rest_of(steps) == rest_of(data_of(Toy(data)))[1:]
