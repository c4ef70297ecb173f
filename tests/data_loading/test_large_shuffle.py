"""The shuffle of a dataset that is too large for a list of its indices."""

import tracemalloc

import numpy as np
import pytest

from launcher.data.plan import MAX_LISTED_EXAMPLES, ComputedOrder, epoch_order
from tests.data_loading.test_order import data_of, examples
from tests.toys import Toy


@pytest.mark.parametrize("size", [1, 2, 5, 64, 65, 40_001])
def test_each_index_comes_once_however_the_epoch_is_cut(size):
    order = ComputedOrder(size, 3, 1)
    in_batches = np.concatenate([order[start : min(size, start + 999)] for start in range(0, size, 999)])
    assert sorted(in_batches) == list(range(size)) and (ComputedOrder(size, 3, 1)[0:size] == in_batches).all()


def test_it_looks_random_and_differs_by_seed_and_epoch():
    orders = [ComputedOrder(10**8, seed, epoch)[0:50_000] for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    related = np.corrcoef([*orders, np.roll(orders[0], 1), np.arange(50_000)]) - np.eye(5)
    assert abs(related).max() < 0.02
    for bins in (orders[0] // 10**7, orders[0] % 10):
        assert abs(np.bincount(bins) - 5000).max() < 300


def test_the_order_of_stored_runs_never_changes():
    assert ComputedOrder(10**8, 0, 0)[0:4].tolist() == [85790789, 72032948, 80424459, 66508330]
    assert epoch_order(10, 0, 0).tolist() == [0, 5, 7, 3, 8, 2, 6, 9, 4, 1]


def test_100_million_examples_take_little_memory_and_resume():
    tracemalloc.start()
    try:
        data = data_of(Toy(range(10**8)))
        data.next_step()
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()
    resumed = data_of(Toy(range(10**8)))
    resumed.train.load_state_dict(data.train.state_dict())
    assert examples(resumed.next_step()) == examples(data.next_step())


@pytest.mark.long
def test_a_run_that_began_with_a_list_keeps_it_through_every_resume():
    size = MAX_LISTED_EXAMPLES + 1
    first, second = data_of(Toy(range(size))), data_of(Toy(range(size)))
    state = first.train.state_dict()
    del state["computed_order"]
    first.train.load_state_dict(state)
    seen = examples(first.next_step())
    second.train.load_state_dict(first.train.state_dict())
    assert seen + examples(second.next_step()) == epoch_order(size, 0, 0)[:4].tolist()
