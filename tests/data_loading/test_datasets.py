"""Indexed datasets get the calls of a plain loop, and their mistakes get clear messages."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from launcher import Refusal
from tests.data_loading.test_loader import Stream, Witness


class ByEpoch:
    epoch = None

    def __len__(self):
        return 8

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: ConcatDataset([Subset(data, range(8))])])
def test_set_epoch_is_called_before_each_epoch_also_after_a_resume(loader, read, workers, wrap):
    dataset = ByEpoch()
    first, resumed = loader(wrap(ByEpoch()), steps=3, workers=workers), loader(wrap(dataset), epochs=3, workers=workers)
    seen = read(first)
    resumed.load_state_dict(first.state_dict())
    assert seen + read(resumed) == [0] * 8 + [1] * 8 + [2] * 8 and dataset.epoch == 2


def test_a_loop_with_one_loader_per_epoch_keeps_its_own_set_epoch(loader, read):
    dataset = ByEpoch()
    dataset.set_epoch(5)
    assert read(loader(dataset)) == [5] * 8


@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_may_change_the_length(loader, read, workers, capsys):
    class Changing(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * (5, 5, 2, 9)[epoch]

    def make():
        return loader(Changing([0] * 5), epochs=4, workers=workers)

    whole = [0] * 5 + [1] * 5 + [2] * 2 + [3] * 9
    assert read(make()) == whole
    assert 'Epoch 2 of dataset("train") has 2 examples, and the number of steps' in capsys.readouterr().err
    first, resumed = make(), make()
    seen = read(itertools.islice(first, 7))
    resumed.load_state_dict(first.state_dict())
    assert seen + read(resumed) == whole and resumed.total_steps is None


class Counting(ByEpoch):
    """Counts its reads within the epoch."""

    def set_epoch(self, epoch):
        self.reads = 100 * epoch

    def __getitem__(self, index):
        self.reads += 1
        return self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_state_of_a_dataset_is_saved(loader, read, steps):
    first, resumed = loader(Counting(), steps=steps), loader(Counting(), epochs=2)
    seen = read(first)
    resumed.load_state_dict(first.state_dict())
    assert seen + read(resumed) == [*range(1, 9), *range(101, 109)]


def test_state_that_a_checkpoint_cannot_hold_is_refused_at_the_first_batch(loader):
    dataset = Counting()
    dataset.state_dict = lambda: {"reads": object()}
    with pytest.raises(Refusal, match="cannot be saved"):
        next(iter(loader(dataset, epochs=1)))


def test_state_that_a_loader_worker_would_change_is_refused(loader, read):
    with pytest.raises(Refusal, match=r"(?s)changes its state_dict.*loader.workers=0"):
        next(iter(loader(Counting(), workers=1, epochs=1)))

    class Steady(Counting):
        def __getitem__(self, index):
            return self.reads

    assert read(loader(Steady(), workers=1, epochs=2)) == [0] * 8 + [100] * 8


def test_a_data_loader_is_refused_if_it_batches(loader, read):
    with pytest.raises(Refusal, match=r"(?s)is a DataLoader.*Return its dataset"):
        loader(DataLoader(range(8), batch_size=2))
    assert read(loader(DataLoader(range(8), batch_size=None))) == list(range(8))


@pytest.mark.parametrize("data", [list(range(16)), Stream(range(16))])
def test_a_loader_that_has_ended_says_how_to_ask_for_more_epochs(loader, capsys, data):
    steps = loader(data)
    assert len(list(itertools.islice(steps, 1))) + len(list(steps)) == 4 and capsys.readouterr().err == ""
    assert [len(list(steps)) for _ in range(2)] == [0, 0] and capsys.readouterr().err.count("epochs=3") == 1


def test_a_generator_that_is_seeded_from_torchs_gives_the_same_draws_on_any_slots(train):
    class Noisy:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return np.random.default_rng(torch.randint(2**31, ()).item()).random()

    one, two = Witness(Noisy(), "one"), Witness(Noisy(), "two")
    train(one, slots=1, global_batch_size=4, micro_batch_size=2)
    train(two, "loader.workers=2", global_batch_size=4, micro_batch_size=2)
    assert len(set(one.seen())) == 16 and sorted(one.seen()) == sorted(two.seen())


def test_a_batch_that_cannot_leave_its_loader_worker_is_an_error_and_no_hang(loader):
    with pytest.raises(Exception, match=r"Can't (pickle|get) local object"):  # Python 3.12 says "get".
        list(loader(range(4), workers=1, collate=lambda examples: lambda: examples))
