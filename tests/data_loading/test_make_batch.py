"""A recipe's `make_batch(model, batch)`."""

import pytest
import torch
from torch import nn

from launcher import Phase, Recipe, TrainingError
from launcher.build.engine import build_engine
from launcher.checks.overflow.replays import trace_ops
from launcher.config.schema import Config
from launcher.data.seeding import derive_seed
from launcher.distributed.context import Context
from launcher.evaluation.validate import validate_sets
from tests.toys import HUGE, Toy, column, distance, rank, same_weights, weight


class SelfTrain(Toy):
    """Each step adds 1 to the weight. `made_with` is the weight that made the step's batch."""

    def make_batch(self, model, batch):
        assert not torch.is_grad_enabled()
        return model(batch)

    def loss(self, model, batch):
        return -model(torch.ones_like(batch)).mean(), {"made_with": batch.mean()}


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.long), 1])
def test_the_batches_are_made_with_the_current_weights(toy, workers):
    run = toy(SelfTrain([1.0] * 32, [1.0]), "global_batch_size=4", f"loader.workers={workers}")
    assert column(run, "made_with") == list(range(8))
    assert run.validation["made_with"] == 8


class Bandit(Recipe):
    """Samples three actions per state, and learns those that were rewarded. Their number differs, and may be 0."""

    def build_model(self):
        return nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 4))

    def dataset(self, split):
        return torch.randn(14 if split == "train" else 5, 2, generator=torch.Generator().manual_seed(0))

    def make_batch(self, model, batch):
        states = batch.repeat(3, 1)
        actions = torch.distributions.Categorical(logits=model(states).float()).sample()
        rewarded = actions == (states[:, 0] > 0)
        return states[rewarded], actions[rewarded]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def plain_loop(recipe, epochs):
    """Steps of 8 states, in micro-batches of 1. Returns the weights, and the counts of the micro-batches."""
    torch.manual_seed(0)
    model, states, counts = recipe.build_model(), recipe.dataset("train"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(epochs):
        for places in (range(8), range(8, 14)):
            losses = []
            counts.append([])
            for place in places:
                seed = derive_seed(0, "train", "forward", epoch, place)
                torch.manual_seed(derive_seed(seed, "make_batch"))
                with torch.no_grad():
                    batch = recipe.make_batch(model, states[place : place + 1])
                counts[-1].append(len(batch[1]))
                torch.manual_seed(seed)
                losses += [recipe.loss(model, batch) * len(batch[1])] if len(batch[1]) else []
            optimizer.zero_grad()
            (sum(losses) / sum(counts[-1])).backward()
            optimizer.step()
    return model.state_dict(), counts


BANDIT = ("global_batch_size=4", "aggregation_frequency=2", "micro_batch_size=1", "optimizer=sgd", "optimizer.lr=0.5")


def test_rollouts_are_the_plain_loop_through_a_resume_on_other_slots(train):
    first = train(Bandit(), *BANDIT, "shuffle=false", "max_length.steps=3", slots=3)
    resumed = train(Bandit(), "max_length.epochs=3", resume=first.run_dir, slots=1)
    weights, counts = plain_loop(Bandit(), epochs=3)
    assert 0 in counts[0]
    assert column(resumed, "count") == list(map(sum, counts))
    assert distance(resumed.state_dict(), weights) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_rollouts_in_fp16_have_the_same_bits_on_any_slots(train, level):
    settings = (*BANDIT, "max_length.epochs=2", "amp=default", f"amp.level={level}", "amp.init_scale=8")
    one, three = (train(Bandit(), *settings, "reproducible=true", slots=slots) for slots in (1, 3))
    assert same_weights(one, three)
    assert (one.validation["count"], one.summary["skipped"]) == (three.validation["count"], 0)
    assert one.validation["loss"] == pytest.approx(three.validation["loss"])


@pytest.mark.long
@pytest.mark.gpus(2)
def test_a_skipped_step_on_gpus(toy):
    class Doubling(Toy):
        def make_batch(self, model, batch):
            assert batch.is_cuda
            assert (batch[None] @ batch[:, None]).dtype == torch.float16
            return 2 * batch

        def count(self, batch):
            assert batch.is_cpu
            return len(batch)

    recipe = Doubling([1.0, 2.0, 1.0, HUGE, 3.0, 4.0], [1.0])
    run = toy(recipe, "global_batch_size=2", "amp=default", "amp.init_scale=8", device="cuda")
    assert (column(run, "skipped"), weight(run), run.validation["x"]) == ([False, True, False], -10, 2)


@pytest.mark.long
def test_running_out_of_memory_while_a_batch_is_made_halves_the_size(toy):
    class Hungry(SelfTrain):
        def make_batch(self, model, batch):
            if len(batch) > 1 and rank() == 1:
                raise torch.OutOfMemoryError
            return model(batch)

    run = toy(Hungry([1.0] * 16), "global_batch_size=8", "micro_batch_size=auto")
    assert (column(run, "made_with"), column(run, "count")) == ([0, 1], [8, 8])


@pytest.mark.long
def test_a_collective_in_make_batch_with_an_idle_slot_is_an_error(run):
    class Centered(Toy):
        def make_batch(self, model, batch):
            torch.distributed.all_reduce(total := batch.sum())
            return batch - total

    assert "Step 2 leaves slot 1 idle" in run(Centered([1.0] * 3), "global_batch_size=2").error


def one_step(recipe, **settings):
    config = Config(global_batch_size=4, optimizer={"_target_": "torch.optim.SGD", "lr": 1}, shuffle=False, **settings)
    engine, data = build_engine(recipe, config, Context(torch.device("cpu")))
    return engine, data, engine.train_step(data.next_step(), data.halve_micro_batches)[1]


def test_all_phases_get_one_result_which_is_not_a_view_of_a_weight():
    class TwoPhases(SelfTrain):
        calls = 0

        def make_batch(self, model, batch):
            self.calls += 1
            return model.w.expand(len(batch))

        def phases(self, model):
            return [Phase(name, model, self.loss) for name in "ab"]

    *_, results = one_step(recipe := TwoPhases(start=5.0))
    assert ([result.metrics["made_with"] for result in results.values()], recipe.calls) == ([5, 5], 1)


def test_buffers_and_modes_are_put_back_and_lazy_layers_get_the_made_batch():
    class Widening(Toy):
        def build_model(self):
            return nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2))

        def make_batch(self, model, batch):
            model(wide := batch[:, None].repeat(1, 3))
            model.eval()
            return wide

        def count(self, batch):
            return batch.numel() / 8

    engine, data, results = one_step(recipe := Widening([1.0, 2.0, 3.0, 4.0], [1.0]))
    assert (engine.model[1].num_batches_tracked, engine.model.training, results["main"].count) == (1, True, 1.5)
    assert validate_sets(engine, data.validation, recipe.loss, recipe)["count"] == 3 / 8
    assert trace_ops(engine, "main", engine.made(data.train.first_micro_batch()))


@pytest.mark.parametrize(("made", "message"), [(None, "returned None"), (3.0, "a float whose examples cannot be")])
def test_a_wrong_result_is_explained(made, message):
    class Wrong(Bandit):
        def make_batch(self, model, batch):
            return made

    with pytest.raises(TrainingError, match=message):
        one_step(Wrong())
