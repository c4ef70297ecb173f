"""`encode` and `batch_loss`, held against one process that keeps the graph of the whole step."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import launcher
from launcher import Phase, Recipe
from launcher.data.seeding import derive_seed
from tests.toys import HUGE, Toy, column, distance, printed, rank, same_weights, weight

long = pytest.mark.long


class Towers(nn.Module):
    def __init__(self, dropout, norm):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout))
            for _ in range(2)
        )
        self.head = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.unused = nn.Linear(4, 1)
        self.log_factor = nn.Parameter(torch.tensor(0.5))


class Pairs(Recipe):
    """CLIP's loss. Only `batch_loss` uses the head and the factor. No gradient reaches `unused`."""

    def __init__(self, size=40, dropout=0.3, norm=False):
        self.size, self.dropout, self.norm = size, dropout, norm

    def build_model(self):
        return Towers(self.dropout, self.norm)

    def dataset(self, split):
        return torch.randn(self.size if split == "train" else 21, 2, 4, generator=torch.Generator().manual_seed(1))

    def encode(self, model, batch):
        left, right = (tower(batch[:, side]) for side, tower in enumerate(model.towers))
        return {"left": left, "right": right, "sign": (batch[:, 0, 0] > 0).long(), "unused": model.unused(batch[:, 0])}

    def batch_loss(self, model, encoded):
        logits = model.log_factor.exp() * model.head(encoded["left"]) @ encoded["right"].T
        places = torch.arange(len(logits), device=logits.device)
        order = (encoded["sign"] * places).sum()
        return functional.cross_entropy(logits, places), {"rows": len(logits), "order": order}


def whole_loss(recipe, model, data, start, micro, epoch=None):
    parts = []
    for offset in range(0, len(data), micro):
        torch.manual_seed(derive_seed(0, "train", "forward", epoch, start + offset))
        parts.append(recipe.encode(model, data[offset : offset + micro]))
    return recipe.batch_loss(model, {name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def plain_loop(recipe, rows, micro, epochs=1, factor=1):
    """Returns the weights, each step's loss and metrics, and the validation loss."""
    torch.manual_seed(0)
    model, data, steps = recipe.build_model(), recipe.dataset("train"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.01)
    for epoch in range(epochs):
        for start in range(0, len(data), rows):
            loss, metrics = whole_loss(recipe, model, data[start : start + rows], start, micro, epoch)
            optimizer.zero_grad()
            (loss * factor).backward()
            optimizer.step()
            steps.append((loss.item(), int(metrics["order"])))
    groups = recipe.dataset("validation").split(rows)
    total = sum(whole_loss(recipe, model.eval(), group, 0, micro)[0].item() * len(group) for group in groups)
    return model.state_dict(), steps, total / sum(map(len, groups))


SGD = ("optimizer=sgd", "optimizer.lr=0.5", "optimizer.weight_decay=0.01", "shuffle=false")
SIXTEEN = (*SGD, "global_batch_size=8", "aggregation_frequency=2", "micro_batch_size=2")


def assert_is_plain(run, expected, tolerance=1e-5):
    weights, steps, validation = expected
    assert distance(run.state_dict(), weights) < tolerance
    assert column(run, "loss") == pytest.approx([loss for loss, _ in steps], rel=tolerance)
    assert column(run, "order") == [order for _, order in steps]
    assert run.validation["loss"] == pytest.approx(validation, rel=tolerance)
    assert run.validation["count"] == 21


def test_256_examples_in_micro_batches_of_8_on_3_slots_give_the_gradient_of_one_process(train):
    run = train(Pairs(256), *SGD, "global_batch_size=256", "micro_batch_size=8", "max_length.epochs=1", slots=3)
    assert_is_plain(run, plain_loop(Pairs(256), 256, 8))
    assert run.state_dict()["log_factor"] != 0.5


def test_aggregation_and_a_resume_on_other_slots(train):
    first = train(Pairs(48), *SIXTEEN, "max_length.steps=2", slots=3)
    resumed = train(Pairs(48), "max_length.epochs=2", resume=first.run_dir, slots=1)
    assert_is_plain(resumed, plain_loop(Pairs(48), 16, 2, epochs=2))
    assert resumed.validation["rows"] == pytest.approx((16 * 16 + 5 * 5) / 21)


@pytest.mark.parametrize(
    ("slots", "micro", "switches"),
    [
        (3, 6, "exchange=ddp"),  # One micro-batch per slot keeps its graph. The last step leaves a slot idle.
        pytest.param(1, 16, "", marks=long),
        pytest.param(3, 2, "exchange=ddp", marks=long),
        pytest.param(3, 2, "shard_optimizer=true", marks=long),
        pytest.param(3, 2, "shard_model=true", marks=long),
        pytest.param(3, 6, "shard_model=true", marks=long),
        pytest.param(3, 2, "reproducible=true", marks=long),
        pytest.param(2, 2, "activation_checkpointing=true", marks=long),
    ],
)
def test_other_ways_to_run_the_step(train, slots, micro, switches):
    sizes = "global_batch_size=16", f"micro_batch_size={micro}", "max_length.epochs=2"
    run = train(Pairs(), *SGD, *sizes, *switches.split(), slots=slots)
    assert_is_plain(run, plain_loop(Pairs(), 16, micro, epochs=2))


@long
def test_compile(train):
    run = train(Pairs(32, dropout=0), *SIXTEEN, "max_length.epochs=1", "compile=true", slots=1, timeout=300)
    weights, *rest = plain_loop(Pairs(32, dropout=0), 16, 2)
    # torch.compile gives an unused output a gradient of zeros, so weight decay changes that layer.
    weights |= {name: value for name, value in run.state_dict().items() if name.startswith("unused.")}
    assert_is_plain(run, (weights, *rest))


@long
def test_summed_batches_count_the_loss_once_for_each(train):
    run = train(Pairs(32), *SIXTEEN, "average_aggregated_gradients=false", "max_length.epochs=1")
    assert_is_plain(run, plain_loop(Pairs(32), 16, 2, factor=2))


@long
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_fp16_follows_the_plain_loop(train, slots, level):
    amp = f"amp.level={level}", "amp.dtype=fp16", "amp.init_scale=256"
    run = train(Pairs(dropout=0), *SIXTEEN, *amp, "max_length.epochs=1", slots=slots)
    assert not any(column(run, "skipped"))
    assert_is_plain(run, plain_loop(Pairs(dropout=0), 16, 2), tolerance=5e-3)


@pytest.mark.gpus(2)
@pytest.mark.parametrize("switches", ["amp.level=O1", pytest.param("amp.level=O2 shard_model=true", marks=long)])
def test_on_gpus(train, switches):
    amp = "amp.dtype=fp16", "amp.init_scale=256", *switches.split()
    run = train(Pairs(dropout=0), *SIXTEEN, *amp, "max_length.epochs=1", device="cuda")
    assert_is_plain(run, plain_loop(Pairs(dropout=0), 16, 2), tolerance=5e-3)


@long
@pytest.mark.gpus(2)
def test_dropout_on_gpus_is_the_same_in_both_passes(train):
    sizes = *SGD, "global_batch_size=8", "micro_batch_size=4", "max_length.epochs=1"
    one_pass, two_passes = (train(Pairs(), *sizes, device="cuda", slots=slots) for slots in (2, 1))
    assert distance(one_pass.state_dict(), two_passes.state_dict()) < 1e-5


@long
@pytest.mark.gpus(2)
def test_synchronised_batch_norm_in_both_functions(train):
    recipe, sizes = Pairs(32, dropout=0, norm=True), ("global_batch_size=16", "micro_batch_size=8", "drop_last=true")
    run = train(recipe, *SGD, *sizes, "max_length.epochs=1", "sync_batchnorm=true", device="cuda")
    assert_is_plain(run, plain_loop(recipe, 16, 16), tolerance=1e-4)


@long
def test_buffers_move_once(train):
    run = train(
        Pairs(32, norm=True), *SGD, "global_batch_size=16", "micro_batch_size=4", "max_length.epochs=1", slots=1
    )
    assert_is_plain(run, plain_loop(Pairs(32, norm=True), 16, 4))
    assert run.state_dict()["towers.0.1.num_batches_tracked"] == 8
    assert run.state_dict()["head.num_batches_tracked"] == 2


class Queue(Pairs):
    """`encode` counts its calls in an attribute. `batch_loss` keeps the step's rows as negatives for the next."""

    counts = True

    def build_model(self):
        model = super().build_model()
        model.calls = 0
        model.register_buffer("queue", torch.zeros(16, 8))
        return model

    def encode(self, model, batch):
        model.calls += model.training and self.counts
        return super().encode(model, batch * (1 + model.calls))

    def batch_loss(self, model, encoded):
        loss, metrics = super().batch_loss(model, encoded)
        loss = loss + (encoded["left"] @ model.queue.T).mean()
        if model.training:
            model.queue = encoded["right"].detach()
        return loss, metrics


class OnlyQueue(Queue):
    counts = False


@pytest.mark.parametrize("slots", [1, pytest.param(3, marks=long)])
def test_state_that_the_passes_change_is_that_of_the_plain_loop(train, slots):
    run = train(Queue(48), *SIXTEEN, "max_length.epochs=1", slots=slots)
    assert_is_plain(run, plain_loop(Queue(48), 16, 2), tolerance=1e-4)


@long
def test_state_that_only_batch_loss_changes_does_not_depend_on_the_slots(train):
    run = train(OnlyQueue(48), *SIXTEEN, "max_length.epochs=1", slots=3)
    assert_is_plain(run, plain_loop(OnlyQueue(48), 16, 2))
    assert "take turns" not in printed(run)


@long
def test_reproducible_gives_the_same_bits_with_batch_norm(train):
    settings = *SGD, "global_batch_size=16", "micro_batch_size=4", "max_length.epochs=1", "reproducible=true"
    one, three = (train(Pairs(norm=True), *settings, slots=slots) for slots in (1, 3))
    assert same_weights(one, three)
    assert one.state_dict()["head.num_batches_tracked"] == 3


class Gathers(Pairs):
    """Code from a hand-written distributed loop, which gathers the rows itself."""

    def batch_loss(self, model, encoded):
        if dist.is_initialized():
            assert dist.get_world_size() == 1
            dist.all_reduce(encoded["sign"])
        return super().batch_loss(model, encoded)


@long
def test_batch_loss_runs_as_in_one_process(train):
    assert_is_plain(train(Gathers(), *SIXTEEN, "max_length.epochs=1"), plain_loop(Gathers(), 16, 2))


class Mean(Toy):
    """The gradient is the mean of `x`, as for a `Toy`."""

    loss = Recipe.loss

    def encode(self, model, batch):
        return {"y": model(batch)}

    def batch_loss(self, model, rows):
        return rows["y"].mean()


FP16 = ("amp.level=O1", "amp.dtype=fp16")


@pytest.mark.parametrize("slots", [pytest.param(1, marks=long), 3])
def test_an_overflow_on_one_slot_skips_the_step_on_all(toy, slots):
    data = [1.0] * 4 + [1.0, HUGE, 1.0, 1.0] + [3.0] * 4
    run = toy(Mean(data), *FP16, "global_batch_size=4", "micro_batch_size=1", slots=slots)
    assert column(run, "skipped") == [False, True, False]
    assert weight(run) == -4
    assert run.metrics("train")[1]["overflow"]["ranks"] == [1 % slots]


class Spread(Pairs):
    """The loss of one row alone is NaN. One example makes the left tower overflow."""

    def dataset(self, split):
        data = super().dataset(split)
        data[1::4, 0] *= 1e6
        return data

    def batch_loss(self, model, encoded):
        return encoded["left"].float().std(0).mean()


@long
def test_a_diagnosis_replays_a_micro_batch_among_the_other_rows(run):
    result = run(Spread(400), *SGD, *FP16, "global_batch_size=4", "micro_batch_size=1")
    assert result.status == "failed"
    assert "towers.0.0" in result.error
    assert "std" not in result.error


class NoMemory(Pairs):
    def encode(self, model, batch):
        if len(batch) > 4 and rank() == 1:
            raise torch.OutOfMemoryError("out of memory")
        return super().encode(model, batch)


@long
def test_auto_halves_the_micro_batches(train):
    run = train(NoMemory(), *SGD, "global_batch_size=16", "micro_batch_size=auto", "max_length.epochs=1")
    assert_is_plain(run, plain_loop(Pairs(), 16, 4))


class TwoPhases(Mean):
    def batch_loss(self, model, encoded):
        return encoded["y"].max()

    def phases(self, model):
        return [Phase("whole", model, self.batch_loss), Phase("each", model, lambda model, batch: model(batch).mean())]


@long
def test_one_of_several_phases(toy):
    run = toy(TwoPhases([1.0, 2.0, 3.0, 6.0], start=1.0), "global_batch_size=4", "micro_batch_size=1")
    assert weight(run) == 1 - 6 - 3


class Released(Toy):
    def encode(self, model, batch):
        return {"y": model(batch)}

    def batch_loss(self, model, encoded):
        return 100 * encoded["y"].mean()


@long
def test_a_recipe_that_has_loss_too_trains_with_loss(toy):
    run = toy(Released([2.0] * 4), "global_batch_size=4")
    assert weight(run) == -2 and "does not call its batch_loss()" in printed(run)


class OwnGenerator(Mean):
    def encode(self, model, batch):
        self.generator = getattr(self, "generator", None) or torch.Generator()
        return {"y": model(batch) * torch.rand(1, generator=self.generator)}


class Scalar(Mean):
    def encode(self, model, batch):
        return {"y": model(batch), "temperature": model.w}


class NoDict(Mean):
    def encode(self, model, batch):
        return model(batch)


class NotAMean(Mean):
    def batch_loss(self, model, encoded):
        return encoded["y"]


class HalfOfIt(Mean):
    encode = launcher.Recipe.encode


@long
@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (OwnGenerator, "the second call returned another 'y'"),
        (Scalar, "'temperature' from encode() is a scalar"),
        (NoDict, "encode() returned a Tensor"),
        (NotAMean, "batch_loss() returned a tensor of shape (4,)"),
    ],
)
def test_mistakes_are_named(run, recipe, message):
    result = run(recipe(start=1.0), "global_batch_size=4", "micro_batch_size=1", slots=1)
    assert message in result.error


@long
def test_batch_loss_without_encode_is_refused(run):
    with pytest.raises(launcher.Refusal, match="Both encode and batch_loss may take the place of loss"):
        run(HalfOfIt(), slots=1)


class Ragged(Mean):
    def collate(self, examples):
        return torch.tensor(examples[0])[None] if examples[0] else torch.zeros(0, 1)


@long
def test_rows_of_different_widths_are_padded_and_empty_micro_batches_are_left_out(toy):
    run = toy(Ragged([[1.0], [], [2.0, 3.0, 6.0]]), "global_batch_size=3", "micro_batch_size=1")
    assert weight(run) == pytest.approx(-12 / 6)
    assert "padded with zeros" in printed(run)


@long
def test_evaluate_gives_the_validation_loss_on_other_slots(train):
    run = train(Pairs(), *SIXTEEN, "max_length.epochs=1", slots=1)
    metrics = launcher.evaluate(run.run_dir, recipe=Pairs(), slots=3)
    assert metrics["loss"] == pytest.approx(plain_loop(Pairs(), 16, 2)[2], rel=1e-5)


@long
def test_the_built_in_recipe_learns(train):
    run = train(None, "recipe=contrastive", "max_length.batches=40", "micro_batch_size=64")
    assert run.validation["accuracy"] > 20 / 256
    assert run.validation["loss"] < math.log(256) - 2


@long
def test_the_comparer_finds_two_slot_counts_equal(cli):
    words = "recipe=contrastive", "global_batch_size=32", "micro_batch_size=8", "max_length.batches=3"
    status, output = cli("compare", *words, "--variant", "slots=1", "--variant", "slots=3")
    assert status == 0, output
