"""The step, against values worked out by hand and against plain PyTorch."""

import math

import pytest
import torch
from torch import nn

from launcher import Phase, Recipe
from tests.toys import HUGE, INF, Net, Points, Toy, Weight, column, distance, rank, weight

FP16 = ("amp.level=O1", "amp.init_scale=1024")
exchanges = pytest.mark.parametrize("exchange", ["auto", "ddp"])


def test_batches_are_weighted_by_their_tokens(toy):
    run = toy(Toy([[4], [0, 0, 0]]), slots=1, global_batch_size=1, aggregation_frequency=2)
    assert weight(run) == -1.0  # 4 over 4 tokens; a mean of means would give -2


@exchanges
def test_ranks_are_weighted_by_their_tokens(toy, exchange):
    assert weight(toy(Toy([[8], [0] * 7]), global_batch_size=2, exchange=exchange)) == -1.0


@exchanges
def test_a_micro_batch_of_no_items_adds_nothing(toy, exchange):
    run = toy(Toy([[8], []]), *FP16, global_batch_size=2, exchange=exchange)
    assert (weight(run), run.summary["skipped"]) == (-8.0, 0)


def test_a_step_of_no_items_changes_nothing(toy):
    run = toy(
        Toy([[], [], [2], [2]]), *FP16, "amp.growth_interval=1", "optimizer.weight_decay=0.5", global_batch_size=2
    )
    assert column(run, "loss_scale") == [1024, 1024] and column(run, "count") == [0, 2] and weight(run) == -2.0


def test_a_short_last_step_is_applied_as_a_mean(toy):
    run = toy(Toy(), "optimizer.lr=0.1", "max_length.batches=5", global_batch_size=2, aggregation_frequency=4)
    assert weight(run) == pytest.approx(-0.2) and column(run, "batches") == [4, 5]


def test_summed_gradients_are_the_batches_means_added(toy):
    run = toy(Toy([1, 3, 5, 7]), global_batch_size=2, aggregation_frequency=2, average_aggregated_gradients=False)
    assert weight(run) == -8.0  # 2 + 6


@exchanges
def test_a_last_batch_of_one_example_counts_once(toy, exchange):
    run = toy(Toy([1, 1, 1, 1, 6]), global_batch_size=4, exchange=exchange)
    assert weight(run) == -7.0 and column(run, "count") == [4, 1]


def test_batchnorm_on_one_example_suggests_drop_last(run, train):
    assert "drop_last=true" in run(Net(size=9, norm=True), global_batch_size=8).error
    assert train(Net(size=9, norm=True), global_batch_size=8, drop_last=True).summary["steps"] == 1


@exchanges
def test_one_rank_overflowing_in_one_batch_makes_all_skip(toy, exchange):
    data = [1, 1, 1, HUGE, 1, 1, 1, 1] + [2] * 8
    run = toy(Toy(data), *FP16, global_batch_size=2, aggregation_frequency=4, exchange=exchange)
    assert column(run, "skipped") == [True, False] and column(run, "loss_scale") == [1024, 512]
    assert run.metrics()[0]["overflow"] == {"ranks": [1], "parameters": ["w"], "loss_nonfinite": False}
    assert weight(run) == -2.0


@exchanges
def test_a_parameter_outside_the_model_overflows_for_all(toy, exchange):
    class Outside(Toy):
        def param_groups(self, model):
            self.loose = nn.Parameter(torch.zeros(()))
            return [{"params": [model.w, self.loose]}]

        def loss(self, model, batch):
            steep = self.loose.sqrt() if batch[0] == 3 else self.loose  # finite, with an infinite slope at 0
            return model(batch).mean() + steep

    run = toy(Outside([1, 3, 1, 1]), *FP16, global_batch_size=2, exchange=exchange)
    assert column(run, "skipped") == [True, False] and run.summary["loss_scale"] == 512 and weight(run) == -1.0
    assert run.metrics()[0]["overflow"]["loss_nonfinite"] is False


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_moves_neither_schedule_nor_optimizer(toy, fused):
    from launcher.checkpoint.serialization import read_state

    halving = ("scheduler=step", "scheduler.step_size=1", "scheduler.gamma=0.5")
    run = toy(
        Toy([1, 1, 1, INF, 1, 1, 1, 1]),
        *FP16,
        *halving,
        "optimizer=adam",
        f"optimizer.fused={fused}",
        global_batch_size=2,
    )
    assert [step["lr"] for step in run.metrics() if not step["skipped"]] == [1, 0.5, 0.25]
    assert weight(run) == pytest.approx(-1.75)
    (piece,) = read_state(run.run_dir / "checkpoints/step-4/state-0.safetensors")["optimizers"]["main"]
    assert piece["state"]["step"] == 3


class TransposedGradient(Net):
    """The gradient of the first weight has other strides than the weight."""

    def build_model(self):
        def transpose_in_memory(parameter):
            parameter.grad = parameter.grad.t().contiguous().t()

        model = super().build_model()
        model[0].weight.register_post_accumulate_grad_hook(transpose_in_memory)
        return model


@pytest.mark.parametrize("slots", [1, 2])
def test_adamw_is_fused_and_takes_a_gradient_with_other_strides(train, slots):
    from launcher.checkpoint.serialization import read_state

    job = ("optimizer=adamw", "optimizer.lr=0.01", "global_batch_size=8", "max_length.steps=4", f"slots={slots}")
    run, plain = train(TransposedGradient(), *job), train(Net(), *job, "optimizer.fused=false")
    torch.testing.assert_close(run.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)
    (group,) = read_state(run.run_dir / "checkpoints/step-4/state-0.safetensors")["learners"]["main"]["groups"]
    assert group["fused"]


@pytest.mark.parametrize("slots", [1, 2])
def test_linear_decay_does_not_depend_on_the_slots(toy, slots):
    run = toy(Toy(), "scheduler=linear", "max_length.steps=10", slots=slots, global_batch_size=2)
    assert column(run, "lr") == pytest.approx([1 - step / 10 for step in range(10)])


def test_warm_up_and_cosine_end_at_the_floor(toy):
    shape = ("scheduler=cosine", "scheduler.warmup_steps=2", "scheduler.min_lr=0.2", "scheduler.total_steps=4")
    assert column(toy(Toy(), *shape, "max_length.steps=6", slots=1), "lr") == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


def test_a_loss_that_is_always_nan_fails_the_run(run):
    result = run(
        Toy([1, math.nan] * 8), "amp=default", "amp.init_scale=8", "amp.max_skips=5", shuffle=False, global_batch_size=2
    )
    assert result.exit_code == 1 and column(result, "loss_scale") == [8] * 5 and column(result, "loss")[0] is None
    assert "step 5" in result.error and "on rank 1" in result.error and "loss itself was NaN" in result.error
    assert result.summary["skipped"] == 5 and "Traceback" not in result.error


@pytest.mark.parametrize("amp", ["none", "bf16"])
def test_nan_gradients_are_skipped_without_a_scale(toy, amp):
    run = toy(Toy([1, math.nan, 1, 1]), f"amp={amp}", global_batch_size=2)
    assert column(run, "skipped") == [True, False] and column(run, "loss_scale") == [1, 1] and weight(run) == -1.0


def test_the_scale_stops_at_its_ceiling(toy):
    run = toy(Toy([0, 0]), "amp=default", "amp.growth_interval=1", "max_length.steps=200", global_batch_size=2)
    assert run.summary["loss_scale"] == 2**24 and run.summary["skipped"] == 0


@pytest.mark.parametrize("bad_rank", [0, 1])
def test_a_skipped_step_leaves_batchnorm_alone(train, bad_rank):
    class Poisoned(Net):
        def dataset(self, split):
            points = super().dataset(split)
            if split == "train":
                points.x[16 + 4 * bad_rank] = INF
            return points

    two, three = (
        train(Poisoned(norm=True), *FP16, f"max_length.steps={n}", shuffle=False, global_batch_size=8) for n in (2, 3)
    )
    assert column(three, "skipped") == [False, False, True] and math.isfinite(three.validation["loss"])
    assert distance(two.state_dict(), three.state_dict()) == 0 and three.state_dict()["1.num_batches_tracked"] == 4


@exchanges
def test_clipping_comes_after_unscaling(toy, exchange):
    class Pair(Toy):
        def build_model(self):
            return Weight([0.0, 0.0])

        def loss(self, model, batch):
            return model(batch.new_tensor([3, 4])).sum()

    run = toy(Pair([1, 1]), *FP16, clip_norm=1, global_batch_size=2, exchange=exchange)
    assert column(run, "grad_norm") == [5] and run.state_dict()["w"].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("gradient", [40000.0, 2.0**-24])
def test_o2_reduces_in_fp32(toy, gradient):
    run = toy(
        Toy([gradient] * 2), "amp.level=O2", "amp.dynamic_loss_scaling=false", "amp.init_scale=1", global_batch_size=2
    )
    assert (weight(run), run.summary["skipped"]) == (-gradient, 0)


@exchanges
def test_layers_that_only_some_ranks_use_train_and_unused_ones_stay(toy, exchange):
    class Branches(Toy):
        def build_model(self):
            return nn.ModuleDict({name: Weight(1.0) for name in ("even", "odd", "never")})

        def loss(self, model, batch):
            return model["odd" if rank() else "even"](batch).mean()

    run = toy(Branches([2, 4]), "optimizer.weight_decay=0.5", global_batch_size=2, exchange=exchange)
    assert {name: w.item() for name, w in run.state_dict().items()} == {"even.w": -0.5, "odd.w": -1.5, "never.w": 1.0}


@exchanges
def test_each_optimizer_has_its_own_scale(toy, exchange):
    class Three(Toy):
        def build_model(self):
            return nn.ModuleDict({name: Weight() for name in "abc"})

        def phases(self, model):
            return [
                Phase("a", model["a"], lambda model, batch: (model["a"](batch) + model["b"](batch)).mean()),
                Phase(
                    "b",
                    model["b"],
                    lambda model, batch: model["b"](batch * torch.where(batch == 2, HUGE / 4, 1)).mean(),
                    every=2,
                ),
                Phase("c", model["c"], lambda model, batch: batch.mean()),
            ]

    run = toy(Three([1, 1, 2, 2, 3, 3, 4, 4]), *FP16, "amp.growth_interval=2", global_batch_size=2, exchange=exchange)
    scales = [{name: phase["loss_scale"] for name, phase in step["phases"].items()} for step in run.metrics()]
    assert [step["a"] for step in scales] == [1024, 1024, 2048, 2048]
    assert [step.get("b") for step in scales] == [None, 1024, None, 512] and {step["c"] for step in scales} == {1024}
    assert {name: w.item() for name, w in run.state_dict().items()} == {"a.w": -10, "b.w": -4, "c.w": 0}


@pytest.mark.parametrize("frequency", [1, 2])
def test_the_ema_follows_applied_updates_across_a_resume(toy, frequency):
    data = [x for x in (1, INF, 1) for _ in range(2 * frequency)]
    settings = {"global_batch_size": 2, "aggregation_frequency": frequency, "run_dir": "ema", "resume": "auto"}
    runs = (toy(Toy(data, [1]), "ema.decay=0.2", f"max_length.steps={steps}", **settings) for steps in (1, 2, 3))
    first = -9 / 11  # The decay of update 1 is 2/11. That of update 2 would be 3/12, which is above `ema.decay`.
    expected = [pytest.approx((value, value)) for value in (first, first, 0.2 * first + 0.8 * -2)]
    assert [(weight(run), run.validation["loss"]) for run in runs] == expected


def plain_loop(frequency, dtype):
    """50 points in batches of 12 for 10 batches, in one process, with torch's own autocast and scaler."""
    torch.manual_seed(0)
    model = Net().build_model()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype is torch.float16)
    batches = list(torch.utils.data.DataLoader(Points(50, 0.0), 12)) * 2
    for first in range(0, 10, frequency):
        x, y = (torch.cat(part) for part in zip(*batches[first : first + frequency], strict=True))
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return start, model.state_dict()


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("frequency", [1, 4])
@pytest.mark.parametrize(
    ("amp", "dtype", "tolerance"),
    [(["amp=none"], None, 1e-6), (FP16, torch.float16, 2e-3), (["amp=bf16"], torch.bfloat16, 2e-2)],
    ids=["fp32", "fp16", "bf16"],
)
def test_the_weights_are_those_of_plain_pytorch(toy, slots, frequency, amp, dtype, tolerance):
    sgd = ("optimizer.lr=0.1", "optimizer.momentum=0.9", "max_length.batches=10")
    run = toy(Net(), *amp, *sgd, slots=slots, aggregation_frequency=frequency, global_batch_size=12)
    start, expected = plain_loop(frequency, dtype)
    assert distance(run.state_dict(), expected) <= tolerance * distance(start, expected)


def test_a_planted_overflow_is_diagnosed_and_its_cure_works(run, train):
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    class Squared(Recipe):
        def build_model(self):
            model = nn.Sequential()
            model.add_module("linear", nn.Linear(1, 1, bias=False))
            model.add_module("square", Square())
            nn.init.ones_(model.linear.weight)
            return model

        def dataset(self, split):
            return torch.full((16, 1), 300.0)

        def loss(self, model, batch):
            return model(batch).mean() * 1e-5

    job = (Squared(), "amp.level=O1", "amp.max_skips=3", "amp.init_scale=4", "global_batch_size=4")
    error = run(*job).error
    assert "came from mul in module square" in error and "Try amp.ops.fp32=[mul]" in error
    assert train(*job, "amp.ops.fp32=[mul]").summary["skipped"] == 0
