"""`Recipe.lengths` with `micro_batch_tokens`."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import launcher
from launcher import Refusal
from launcher.api.recipe import refuse_clashes
from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.config.tree.layers import stack
from launcher.data.by_length import cut_by_length, deal
from launcher.data.micro_batches import MicroBatcher
from launcher.data.plan import plan_epoch, plan_own_batches
from tests.data_loading.length_toys import LENGTHS, Counted, Made, Neighbours, Texts
from tests.data_loading.test_loader import Stream
from tests.data_loading.test_order import data_of, rest_of
from tests.toys import Toy, column, distance, same_weights


def planned(lengths, batch_size, tokens):
    return list(cut_by_length(plan_epoch(None, 0, 0, len(lengths), batch_size, batch_size), lengths, tokens))


def parts_of(batch, lengths):
    return [lengths[batch.indices[start:stop]] for start, stop in batch.parts]


@pytest.mark.parametrize(
    ("lengths", "tokens", "parts"),
    [
        ([9, 1, 100, 1, 8, 1], 20, [[1, 1, 1], [8, 9], [100]]),
        ([5] * 10, 25, [[5] * 5] * 2),
        ([3, 1, 2, 1, 2], 1000, [[1, 1, 2, 2, 3]]),
        ([0, 0, 0], 1, [[0, 0, 0]]),
        ([0.5, 2.5, 0.4375], 1, [[0.4375, 0.5], [2.5]]),
    ],
)
def test_a_batch_is_sorted_and_cut(lengths, tokens, parts):
    (batch,) = planned(np.array(lengths), 10, tokens)
    assert [part.tolist() for part in parts_of(batch, np.array(lengths))] == parts


def test_the_cut_keeps_the_batch_and_the_limit_with_little_padding():
    batches, padded = planned(LENGTHS[:-9], 64, 1024), 0
    for batch in batches:
        assert sorted(np.concatenate([batch.indices[a:b] for a, b in batch.parts])) == sorted(batch.indices)
        assert (batch.indices == batch.offset + batch.places).all()
        sizes = [len(part) * part.max() for part in parts_of(batch, LENGTHS)]
        assert max(sizes) <= 1024
        padded += sum(sizes)
    assert padded / LENGTHS[:-9].sum() < 1.3 and sum(len(batch.parts) for batch in batches) < 9 * len(batches)


def test_a_batch_is_cut_alike_wherever_the_plan_begins_and_whatever_is_beside_it():
    def cuts(start):
        plan = plan_own_batches(np.arange(6400), np.arange(114).cumsum(), 0, start, 6400, 1, None)
        return [(batch.indices.tolist(), batch.parts) for batch in cut_by_length(plan, LENGTHS, 300)]

    assert cuts(0)[99:] == cuts(4950)
    assert len(planned(LENGTHS, 8, 300)) == 800


@pytest.mark.parametrize(("ranks", "per_step", "limit"), [(2, 1, 1.05), (3, 1, 1.12), (8, 4, 1.15)])
def test_the_ranks_get_equal_work_in_the_order_of_the_cut(ranks, per_step, limit):
    starts = itertools.cycle([True] + [False] * (per_step - 1))
    batches = list(deal(planned(LENGTHS, 64, 1024), ranks, False, starts))
    work = np.zeros((len(batches) // per_step, ranks))
    for number, batch in enumerate(batches):
        np.add.at(work[number // per_step], batch.owners, batch.work)
    assert work.max(axis=1).sum() / work.mean(axis=1).sum() < limit
    for batch in batches[:4]:
        read = [MicroBatcher(64, 64, rank, ranks, 0, "train", list, None) for rank in range(ranks)]
        rounds = zip(*(each.read_indexed(range(6400), batch).micro_batches for each in read), strict=True)
        found = [micro.batch for each in rounds for micro in each if micro]
        assert found == [batch.indices[start:stop].tolist() for start, stop in batch.parts]


def test_ranks_that_wait_for_each_other_get_the_fewest_rounds():
    for batch in deal(planned(LENGTHS[:640], 64, 1024), 3, True, itertools.repeat(False)):
        assert batch.owners[::-1] == [2 - number % 3 for number in range(len(batch.parts))]


class Given(Toy):
    def __init__(self, given, train=(1, 2, 3), validation=None):
        super().__init__(train, validation)
        self.given = given

    def lengths(self, dataset):
        return self.given(dataset) if callable(self.given) else self.given


def cut_of(recipe, **settings):
    data = data_of(recipe, **{"global_batch_size": 4, "micro_batch_tokens": 9, "shuffle": False} | settings)
    return [[micro.batch.tolist() for micro in step.local_micro_batches()] for step in iter(data.next_step, None)]


def as_column(lengths):
    return pytest.importorskip("datasets").Dataset.from_dict({"length": lengths})["length"]


@pytest.mark.parametrize(
    "kind",
    [
        *(list, tuple, iter, torch.tensor, np.uint8),
        lambda lengths: torch.tensor(lengths).bfloat16(),
        lambda lengths: list(torch.tensor(lengths)),
        pytest.param(as_column, marks=pytest.mark.long),
    ],
)
def test_lengths_may_come_in_any_container(kind):
    assert cut_of(Given(lambda dataset: kind([4, 200, 4]))) == [[[1, 3], [2]]]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Toy(), "Toy does not define lengths"),
        (Given(None), "returned None, which is not one row of numbers"),
        (Given(3), "returned 3,"),
        (Given([[1], [2, 3], [4]]), "not one row"),
        (Given({0: 1, 1: 1, 2: 1}), "not one row"),
        (Given(["1", "2", "3"]), "not one row"),
        (Given([1, 2]), "2 lengths, and the dataset has 3 examples"),
        (Given([1, 2, 3], validation=[1]), r'(?s)dataset\("validation"\).*3 lengths, and the dataset has 1'),
        (Given([1, -2, 3]), "Example 1 has the length -2"),
        (Given([1, 2, float("nan")]), "Example 2 has the length nan"),
        (Given([1], Stream([1])), "micro_batch_tokens=9 with a stream"),
    ],
)
def test_wrong_lengths_are_refused(recipe, message):
    with pytest.raises(Refusal, match=message):
        cut_of(recipe)


def test_lengths_count_only_with_the_key_and_for_the_data_that_have_them(capsys):
    assert rest_of(data_of(Given(None), shuffle=False)) == [[1, 2], [3]]
    assert cut_of(Given(NotImplemented), slots=2) == [[[1, 2], [3]]]
    assert "so micro_batch_size is 2" in capsys.readouterr().out


def test_the_name_is_free_without_the_key():
    recipe = Toy()
    recipe.lengths = [1, 2]
    refuse_clashes(recipe)
    with pytest.raises(Refusal, match="it is an attribute of the type list"):
        cut_of(recipe)


def test_lengths_are_asked_for_again_after_set_epoch():
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = [1 + 8 * epoch] * 2

    assert cut_of(Given(list, Growing([0, 0])), epochs=2) == [[[1, 1]], [[9], [9]]]


def test_a_later_cut_replaces_an_earlier_one_and_both_at_once_are_refused():
    size, tokens = {"micro_batch_size": 2}, {"micro_batch_tokens": 9}
    assert (stack([tokens, size]), stack([size, tokens])) == (size, tokens)
    config = Config(micro_batch_tokens=9)
    assert [each.rule for each in check_rules(replace(config, **size))] == ["one-cut"]
    assert "tokens-cannot" in [each.rule for each in check_rules(replace(config, sync_batchnorm=True))]


SETTINGS = ("optimizer=sgd", "optimizer.lr=0.5", "shuffle=false", "global_batch_size=12", "micro_batch_tokens=32")


def plain_loop(recipe, batch_size=12):
    """The weights and the validation loss of one process that does not cut its batches."""

    def loss(examples):
        batch = recipe.collate(examples)
        is_coupled = isinstance(recipe, Neighbours)
        return recipe.batch_loss(model, recipe.encode(model, batch)) if is_coupled else recipe.loss(model, batch)

    torch.manual_seed(0)
    model, dataset = recipe.build_model(), recipe.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for start in range(0, len(dataset), batch_size):
        optimizer.zero_grad()
        loss(dataset[start : start + batch_size]).backward()
        optimizer.step()
    return model.state_dict(), loss(recipe.dataset("validation")).item()


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Texts(), "slots=3"),
        long(Texts(), "slots=1 loader.workers=1"),
        # The first step has no padding that would show what the loss ignores.
        long(Texts(sizes=(4,) * 6 + (20,) * 6 + (3, 4, 5, 30) * 6), "slots=2"),
        long(Neighbours(), "slots=3 global_batch_size=9 aggregation_frequency=2"),
        long(Made(), "slots=3 global_batch_size=6 aggregation_frequency=2 exchange=ddp"),
        long(Counted(), "slots=3 shard_model=true"),
    ],
)
def test_the_run_is_that_of_one_process_that_does_not_cut(train, recipe, settings):
    result = train(recipe, *SETTINGS, *settings.split())
    weights, loss = plain_loop(recipe, 18 if isinstance(recipe, Neighbours) else 12)
    assert distance(result.state_dict(), weights) < 1e-5
    assert (result.validation["loss"], result.validation["in_order"]) == (pytest.approx(loss, rel=1e-5), 1)


@pytest.mark.long
def test_the_bits_are_the_same_on_any_slots_and_through_a_resume(train, capfd):
    recipe = Counted(dropout=0.3, norm=True)
    settings = (*SETTINGS, "shuffle=true", "reproducible=true", "aggregation_frequency=2")
    whole = train(recipe, *settings, "max_length.steps=3", slots=1)
    first = train(recipe, *settings, "max_length.steps=1", slots=3)
    resumed = train(recipe, "max_length.steps=3", resume=first.run_dir, slots=2)
    assert same_weights(whole, resumed)
    shown = "".join(capfd.readouterr())
    assert "micro-batch of up to 32 tokens" in shown and "micro_batch_size" not in shown


@pytest.mark.long
def test_batchnorm_does_not_depend_on_the_dealing_and_predict_keeps_the_order(train):
    recipe = Counted(dropout=0.3, norm=True)
    one, three = (train(recipe, *SETTINGS, slots=slots) for slots in (1, 3))
    assert distance(one.state_dict(), three.state_dict()) < 1e-5
    launcher.predict(three.run_dir, recipe=recipe, split="train", out="lines.jsonl", slots=2)
    with open("lines.jsonl") as file:
        assert list(map(json.loads, file)) == [{"index": n, "name": f"text\n{n}"} for n in range(36)]


@pytest.mark.long
@pytest.mark.parametrize("slots", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 3)])
def test_fp16_with_aggregation_graphs_and_a_resume_is_a_plain_loop_over_the_same_micro_batches(train, slots):
    recipe = Counted(sizes=(2, 2, 2, 8, 8, 30) * 6)
    settings = (*SETTINGS, "global_batch_size=6", "aggregation_frequency=2", "device=cuda", "cuda_graphs=true")
    settings += ("amp=default", "amp.dtype=fp16", "amp.init_scale=64")
    first = train(recipe, *settings, "max_length.steps=1", slots=slots)
    run = train(recipe, "max_length.steps=6", resume=first.run_dir, slots=slots, device="cuda")

    torch.manual_seed(0)
    model, texts = recipe.build_model().cuda(), recipe.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scale = 64 * 3  # The launcher multiplies the loss scale by a batch's micro-batches, and fp16 rounds after that.
    for step in [0, 12, 24] * 2:
        optimizer.zero_grad()
        for start, stop in [(0, 3), (3, 5), (5, 6), (6, 9), (9, 11), (11, 12)]:
            batch = recipe.collate(texts[step + start : step + stop]).cuda()
            with torch.autocast("cuda", torch.float16):
                loss = recipe.loss(model, batch)
            (loss * scale * batch.count_nonzero() / 104).backward()  # A step has 104 tokens.
        for parameter in model.parameters():
            parameter.grad /= scale
        optimizer.step()
    assert distance(run.state_dict(), model.cpu().state_dict()) < 1e-5
    assert run.summary["cuda_graphs"]["replayed"] and not any(column(run, "skipped"))


@pytest.mark.long
def test_idle_slots_are_named_and_a_resume_may_change_the_cut(train, capfd):
    first = train(Counted(), *SETTINGS, "micro_batch_tokens=100000", "max_length.steps=1")
    note = "work for only about 1 of the 2 slots. To use all, raise global_batch_size, or set micro_batch_tokens=128."
    assert note in "".join(capfd.readouterr())  # The batch has 391 tokens.
    train(Counted(), "micro_batch_size=5", "max_length.steps=2", resume=first.run_dir, slots=1)
    last = train(Counted(), *SETTINGS, "max_length.steps=3", resume="auto", run_dir=first.run_dir, slots=1)
    assert "The run keeps micro_batch_size=5" in "".join(capfd.readouterr())
    assert distance(last.state_dict(), plain_loop(Counted())[0]) < 1e-5
