"""A recipe's `order(dataset, epoch)`."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from launcher import Refusal, TrainingError
from launcher.build.data import build_data
from launcher.build.settings import resolve_settings
from launcher.config.schema import Config, Length, Loading
from launcher.data.seeding import derive_seed
from launcher.distributed.context import Context
from tests.data_loading.test_loader import Stream
from tests.toys import HUGE, Net, Toy, column, distance, rank, weight


class Ordered(Toy):
    def __init__(self, indices, train=range(10)):
        super().__init__(train)
        self.indices = indices

    def order(self, dataset, epoch):
        return self.indices(epoch)


def data_of(recipe, epochs=1, **settings):
    config = Config(**{"global_batch_size": 2, "max_length": Length(epochs=epochs)} | settings)
    context = Context(torch.device("cpu"))
    return build_data(recipe, config, resolve_settings(config, context), context)


def examples(step):
    return [int(x) for micro in step.local_micro_batches() for x in micro.batch]


def rest_of(data):
    return [examples(step) for step in iter(data.next_step, None)]


@pytest.mark.parametrize(
    "kind",
    [
        *(list, tuple, iter, torch.tensor, np.array),
        lambda indices: np.array(indices[::-1], np.uint8)[::-1],
        lambda indices: (torch.tensor(index) for index in indices),
    ],
)
def test_the_indices_may_come_in_any_container_and_may_repeat(kind):
    data = data_of(Ordered(lambda epoch: kind([7, 7, epoch])), epochs=2)
    assert data.train.total_steps == 4
    assert rest_of(data) == [[7, 7], [0], [7, 7], [1]]


def test_the_length_of_the_order_is_the_length_of_an_epoch():
    recipe = Ordered(lambda epoch: [epoch] * 5, train=range(3))
    dropping = data_of(recipe, epochs=2, drop_last=True, aggregation_frequency=3)
    assert (dropping.train.total_steps, rest_of(dropping)) == (2, [[0, 0, 0, 0, 1, 1], [1, 1]])
    by_records = data_of(recipe, max_length=Length(records=6))
    assert (by_records.train.total_steps, rest_of(by_records)) == (4, [[0, 0], [0, 0], [0], [1]])
    with pytest.raises(Refusal, match=r"order\(\) gives 5 examples, which is less than one batch"):
        data_of(recipe, global_batch_size=6, drop_last=True)


def test_all_generators_are_seeded_from_the_seed_and_the_epoch():
    recipe = Ordered(lambda epoch: [*SubsetRandomSampler(range(10)), *np.random.permutation(10), random.randrange(10)])
    first, second = rest_of(data_of(recipe, epochs=2, global_batch_size=21))
    assert first[:10] != second[:10]
    assert first[10:20] != second[10:20]
    assert rest_of(data_of(recipe, epochs=2, global_batch_size=21)) == [first, second]
    assert rest_of(data_of(recipe, global_batch_size=21, seed=1)) != [first]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_is_asked_for_once_and_only_when_it_begins(workers):
    seen = []
    data = data_of(Ordered(lambda epoch: [len(seen)] * 4), epochs=3, loader=Loading(workers))
    while step := data.next_step():
        seen.append(examples(step))
    assert seen == [[0, 0], [0, 0], [2, 2], [2, 2], [4, 4], [4, 4]]


def test_smaller_micro_batches_keep_the_order_of_a_step_that_spans_two_epochs():
    calls = itertools.count()
    data = data_of(Ordered(lambda epoch: [next(calls)] * 2), epochs=4, aggregation_frequency=2)
    assert examples(data.next_step()) == examples(data.halve_micro_batches()) == [0, 0, 1, 1]


@pytest.mark.parametrize("steps", [1, 3])
def test_a_resumed_epoch_keeps_its_indices(steps):
    first = data_of(Ordered(lambda epoch: [epoch, 5, 6, 7]), epochs=2)
    for _ in range(steps):
        first.next_step()

    def rest(state, last, **settings):
        resumed = data_of(Ordered(lambda epoch: [epoch, 5, 6, last]), epochs=2, **settings)
        resumed.train.load_state_dict(state)
        resumed.train.load_state_dict(resumed.train.state_dict())
        return rest_of(resumed)

    assert rest(first.train.state_dict(), 8) == [[6, 7], [1, 5], [6, 8]][: 4 - steps]
    # Of a very long order, and in older checkpoints, there is only a checksum.
    state = first.train.state_dict()
    del state["order_indices"]
    assert rest(state, 7)[0] == [6, 7] and rest(state, 8, allow_changed_data=True)[0] == [6, 8]
    with pytest.raises(Refusal, match="gave other indices for epoch"):
        rest(state, 8)
    for changed in (Ordered(lambda epoch: [1, 2]), Toy(range(10))):
        with pytest.raises(Refusal, match="An epoch had 4 examples, and now it has"):
            data_of(changed).train.load_state_dict(first.train.state_dict())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "returned None"),
        (torch.tensor(3), "returned array"),
        ([], "gave no indices"),
        ([0, 10], "gave the index 10, and the dataset has 10 examples"),
        (np.array([-1]), "gave the index -1"),
        ([2**70], "as an index"),
        (torch.tensor([0.5]), "gave 0.5 as an index.*\n.*WeightedRandomSampler"),
        (torch.tensor([True]), "For a mask"),
        ([0, [1, 2]], r"gave \[1, 2\] as an index.*\n.*either one index after another"),
        ([[1, 2], 0], "gave 0 as a batch"),
        ([[1], []], "gave no indices for batch 1"),
        ([[1], [[2]]], r"gave \[2\] as an index"),
        ([[1], [0.5]], "gave 0.5 as an index"),
        ([[1], [10]], "gave the index 10"),
        pytest.param(itertools.cycle([0]), "may have no end", marks=pytest.mark.long),
    ],
)
def test_wrong_indices_are_explained(given, message):
    with pytest.raises(TrainingError, match=message):
        data_of(Ordered(lambda epoch: given))


def test_a_stream_has_no_order():
    with pytest.raises(Refusal, match="is a stream, which has no indices"):
        data_of(Ordered(lambda epoch: [0], train=Stream([1])))


class Sampled(Net):
    def order(self, dataset, epoch):
        return WeightedRandomSampler(torch.arange(len(dataset)), num_samples=22)


def plain_loop(recipe, epochs):
    torch.manual_seed(0)
    model, dataset = recipe.build_model(), recipe.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        torch.manual_seed(derive_seed(0, "order", epoch))
        for batch in torch.utils.data.DataLoader(dataset, 8, sampler=list(recipe.order(dataset, epoch))):
            optimizer.zero_grad()
            recipe.loss(model, batch).backward()
            optimizer.step()
    return model.state_dict()


def test_weighted_sampling_is_the_plain_loop_through_a_resume_on_other_slots(train):
    settings = ("global_batch_size=8", "micro_batch_size=2", "optimizer=sgd", "optimizer.lr=0.1")
    first = train(Sampled(), *settings, "max_length.steps=4", slots=3)
    resumed = train(Sampled(), "max_length.epochs=3", "loader.workers=1", resume=first.run_dir, slots=1)
    assert column(resumed, "count") == [8, 8, 6] * 3
    assert distance(resumed.state_dict(), plain_loop(Sampled(), 3)) < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def test_an_order_with_fp16_aggregation_and_a_skipped_step(toy, device):
    recipe = Ordered(lambda epoch: [0, 1, 1, 2 if epoch == 1 else 0], train=[1.0, 3.0, HUGE])
    settings = ("global_batch_size=2", "aggregation_frequency=2", "max_length.epochs=3", "amp=default")
    settings += ("micro_batch_size=1",)
    run = toy(recipe, *settings, "amp.init_scale=8", device=device, slots=3 if device == "cpu" else 1)
    assert (column(run, "skipped"), weight(run)) == ([False, True, False], -4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (lambda epoch: [0, rank() * epoch], "order(dataset, 1) gave other indices on rank 1 than on rank 0"),
        (lambda epoch: [0] * (2 + epoch), "order(dataset, 1) gave 3 indices, and epoch 0 had 2"),
    ],
)
def test_a_wrong_order_in_a_later_epoch_fails_the_run_after_a_save(run, indices, message):
    failed = run(Ordered(indices), "global_batch_size=2", "max_length.epochs=2")
    assert message in failed.error
    assert (failed.run_dir / "checkpoints/step-1").is_dir()


def test_a_micro_batch_knows_the_indices_of_its_examples():
    step = data_of(Ordered(lambda epoch: [7, 2, 5]), global_batch_size=3, micro_batch_size=2).next_step()
    assert [micro.examples.numbers for micro in step.local_micro_batches()] == [[7, 2], [5]]


@pytest.mark.parametrize("make", [lambda: Ordered(lambda epoch: [3, 1, 2, epoch]), lambda: Toy(Stream([3, 1, 2, 0]))])
def test_the_state_after_the_last_whole_step_can_be_had_while_the_next_one_runs(make):
    whole, data = rest_of(data_of(make(), epochs=2)), data_of(make(), epochs=2)
    for done in range(4):
        running = data.next_step()
        assert examples(running) == whole[done] and data.train.state_after(done + 1)["position"]["steps"] == done + 1
        resumed = data_of(make(), epochs=2)
        resumed.train.load_state_dict(data.train.state_after(done))
        assert rest_of(resumed) == whole[done:]
