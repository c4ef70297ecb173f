"""A recipe's `order` that gives lists of indices, as a batch sampler does."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler

from launcher import Refusal, TrainingError
from launcher.build.data import build_data
from launcher.build.settings import resolve_settings
from launcher.config.schema import Config, Length, Loading
from launcher.distributed.context import Context
from tests.data_loading.test_order import Ordered, data_of, examples, rest_of
from tests.toys import Net, column, distance, same_weights

EPOCHS = [[[0], [1, 2, 3], [4, 5]], [[9, 8, 7, 6, 5]], [[1], [1], [2, 3], [4]]]
BATCHES = list(itertools.chain(*EPOCHS))


@pytest.mark.parametrize(
    "make",
    [
        lambda: BatchSampler(range(6), 3, False),
        lambda: torch.arange(6).view(2, 3),
        lambda: torch.arange(6).split(3),
        lambda: np.split(np.arange(6), 2),
        lambda: (range(start, start + 3) for start in (0, 3)),
    ],
)
def test_batches_may_come_in_any_container(make):
    data = data_of(Ordered(lambda epoch: make()), epochs=2, drop_last=True, global_batch_size=64)
    assert (data.train.total_steps, rest_of(data)) == (4, [[0, 1, 2], [3, 4, 5]] * 2)


@pytest.mark.parametrize(
    ("settings", "total_steps", "steps"),
    [
        ({"max_length": Length(epochs=1)}, 3, EPOCHS[0]),
        ({"max_length": Length(epochs=3), "loader": Loading(1)}, None, BATCHES),
        ({"max_length": Length(batches=5), "aggregation_frequency": 2}, 3, [[0, 1, 2, 3], [4, 5, 9, 8, 7, 6, 5], [1]]),
        ({"max_length": Length(steps=5)}, 5, BATCHES[:5]),
        ({"max_length": Length(records=3)}, 2, [[0], [1, 2]]),
        ({"max_length": Length(records=8)}, None, [*EPOCHS[0], [9, 8]]),
    ],
)
def test_epochs_may_differ_with_a_length_in_each_unit(settings, total_steps, steps):
    data = data_of(Ordered(EPOCHS.__getitem__), **settings)
    assert (data.train.total_steps, rest_of(data)) == (total_steps, steps)


def test_asking_for_later_epochs_changes_nothing_and_a_late_change_is_named(capsys):
    calls = itertools.count()
    data = data_of(Ordered(lambda epoch: [[next(calls)]] * (1 + epoch // 4)), epochs=5)
    assert (data.train.total_steps, rest_of(data)) == (5, [[0], [1], [2], [3], [4], [4]])
    assert "has 2 batches, and the number of steps was worked out from 1" in capsys.readouterr().err


def test_all_epochs_must_give_batches_or_none():
    with pytest.raises(TrainingError, match="gave no batches, unlike in epoch 0"):
        rest_of(data_of(Ordered(lambda epoch: [0] if epoch else [[0]]), epochs=2))


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_a_resume_keeps_the_batches_of_its_epoch_and_their_cut(steps):
    first = data_of(Ordered(EPOCHS.__getitem__), epochs=3, slots=2)
    seen = [examples(first.next_step()) for _ in range(steps)]
    state, config = first.train.state_dict(), Config(max_length=Length(epochs=3))
    epoch, context = first.train.position.epoch, Context(torch.device("cpu"))
    # Without the saved batches, the begun epoch would be another.
    recipe = Ordered(lambda each: EPOCHS[each][::-1] if each == epoch and steps != 3 else EPOCHS[each])
    resumed = build_data(recipe, config, resolve_settings(config, context), context, state)
    resumed.train.load_state_dict(state)
    rest = list(iter(resumed.next_step, None))
    assert seen + list(map(examples, rest)) == BATCHES and resumed.train.total_steps is None
    assert [len(step.micro_steps) for step in rest] == [min(2, len(batch)) for batch in BATCHES[steps:]]


class Ragged(Net):
    def order(self, dataset, epoch):
        return torch.randperm(20, generator=torch.Generator().manual_seed(epoch)).split(
            [9, 1, 10] if epoch else [13, 7]
        )


@pytest.mark.long
def test_the_run_is_the_plain_loop_through_a_resume_on_other_slots(train):
    settings = ("optimizer=sgd", "optimizer.lr=0.1")
    first = train(Ragged(), *settings, "max_length.steps=3", slots=3)
    resumed = train(Ragged(), "max_length.epochs=3", resume=first.run_dir, slots=1)
    torch.manual_seed(0)
    recipe = Ragged()
    model, dataset = recipe.build_model(), recipe.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for indices in itertools.chain(*(recipe.order(dataset, epoch) for epoch in range(3))):
        optimizer.zero_grad()
        recipe.loss(model, recipe.collate([dataset[index] for index in indices])).backward()
        optimizer.step()
    assert column(resumed, "count") == [13, 7, 9, 1, 10, 9, 1, 10]
    assert distance(resumed.state_dict(), model.state_dict()) < 1e-6


@pytest.mark.long
def test_a_schedule_needs_its_length_and_the_bits_are_the_same_on_any_slots(train):
    settings = ("max_length.epochs=2", "scheduler=cosine", "reproducible=true", "micro_batch_size=4")
    with pytest.raises(Refusal, match=r"Add scheduler\.total_steps"):
        train(Ragged(), *settings, slots=1)
    one, two = (train(Ragged(dropout=0.5), *settings, "scheduler.total_steps=5", slots=slots) for slots in (1, 2))
    assert same_weights(one, two)


@pytest.mark.long
def test_a_stored_run_keeps_the_batches_of_its_epoch_and_their_cut(train, monkeypatch):
    """Its two slots took [7, 1], and then [0, 2] of an epoch that goes on with [1, 3, 5, 7] and [4, 6]."""
    shutil.copytree(Path(__file__).parents[1] / "data/run-v2-batches", "old")
    monkeypatch.setenv("STORED_LATER", "1")  # `order` now gives [7, 1] for that epoch too.
    run = train(None, "python_path=[old]", "max_length.epochs=3", resume="old", slots=1)
    assert (column(run, "count"), column(run, "rows")) == ([2, 2, 4, 2, 2], [1, 1, 2, 1, 1])
    assert run.state_dict()["weight"].item() == -(4 + 1 + 4 + 5 + 4)
