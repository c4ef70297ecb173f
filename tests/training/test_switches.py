"""`reproducible`, and the switches for large models, each with AMP, aggregation, an overflow and a resume."""

import json

import pytest

from launcher import Refusal
from tests.toys import Net, Toy, column, distance, same_weights, weight


class Overflowing(Net):
    """Example 29 makes the gradient overflow: with batches of 12 on 2 slots, it is rank 0's in the second step."""

    def dataset(self, split):
        points = super().dataset(split)
        if split == "train":
            return [(x, y + 1e6 * (index == 29)) for index, (x, y) in enumerate(points)]
        return points


JOB = ("amp.level=O1", "amp.init_scale=256", "aggregation_frequency=2", "global_batch_size=12", "shuffle=false")
SGD = ("optimizer=sgd", "optimizer.lr=0.001", "optimizer.momentum=0.9")


@pytest.fixture(scope="module")
def plain_weights():
    """The weights of the job without any switch, by its number of steps. The first test that needs them trains them."""
    return {}


@pytest.mark.parametrize(
    ("switch", "tolerance"),
    [
        pytest.param("compile=true", 1e-2, marks=pytest.mark.long),
        ("gradient_compression=fp16", 1e-2),
        ("gradient_compression=bf16", 5e-2),
        ("shard_optimizer=true", 0),
        ("shard_optimizer=true exchange=ddp", 0),
        ("exchange=ddp bucket_mb=0.0001", 0),
        ("exchange=buffers shard_optimizer=false", 0),
        ("profile=true", 0),
    ],
)
@pytest.mark.long
def test_a_switch_keeps_the_run(train, plain_weights, switch, tolerance):
    recipe, job = Overflowing(size=96, width=300), (*JOB, *SGD)
    for steps in {1, 4} - plain_weights.keys():
        plain_weights[steps] = train(recipe, *job, f"max_length.steps={steps}").state_dict()
    one, expected = plain_weights[1], plain_weights[4]
    unbroken = train(recipe, *job, *switch.split(), "max_length.steps=4")
    assert column(unbroken, "skipped") == [False, True, False, False] and unbroken.summary["loss_scale"] == 128
    assert distance(unbroken.state_dict(), expected) <= tolerance * distance(one, expected)
    assert "compression" not in switch or distance(unbroken.state_dict(), expected) > 0
    first = train(recipe, *job, *switch.split(), "max_length.steps=3")
    assert same_weights(train(recipe, "max_length.steps=4", resume=first.run_dir), unbroken)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.long, pytest.mark.gpus(2)])])
@pytest.mark.parametrize(
    ("dtype", "gradient", "rounded"), [("bf16", 257, 256), ("fp16", 2049, 2048), ("fp16", 257, 257)]
)
def test_compression_rounds_the_gradient(toy, device, dtype, gradient, rounded):
    run = toy(Toy([gradient] * 2), gradient_compression=dtype, global_batch_size=2, device=device)
    assert weight(run) == -rounded


def test_the_profile_has_a_trace_for_each_rank(train):
    run = train(Net(), "max_length.steps=4", profile=True, global_batch_size=8)
    for rank in (0, 1):
        events = json.loads((run.run_dir / f"profile/rank-{rank}.json").read_text())["traceEvents"]
        assert "aten::addmm" in {event.get("name") for event in events}


def test_sharding_an_optimizer_that_needs_whole_tensors_is_refused(train):
    with pytest.raises(Refusal, match="shard_optimizer=false"):
        train(Net(), "optimizer=torch.optim.Adafactor", shard_optimizer=True)


class Spiking(Net):
    """The gradient of step 2 is too large for fp16."""

    def loss(self, model, batch):
        return super().loss(model, batch) * (1e6 if self.progress.step == 2 else 1)


@pytest.mark.parametrize("amp", ["amp=none", "amp.level=O1 amp.init_scale=16", "amp.level=O2 amp.dtype=bf16"])
def test_reproducible_gives_the_same_bits_on_any_slots_and_across_a_resume(train, amp):
    recipe = Spiking(size=70, width=5000, dropout=0.3, noise=0.1, norm=True)
    job = (
        "reproducible=true",
        "global_batch_size=28",
        "micro_batch_size=4",
        "aggregation_frequency=2",
        "clip_norm=0.5",
    )
    runs = [train(recipe, *job, *amp.split(), "max_length.steps=6", slots=slots) for slots in (1, 2, 3, 5)]
    first = train(recipe, *job, *amp.split(), "max_length.steps=4", slots=3)
    runs.append(train(recipe, "max_length.steps=6", slots=2, resume=first.run_dir))
    assert len({run.summary["checksum"] for run in runs}) == 1
    assert column(runs[0], "skipped") == [False, "O1" in amp, False, False, False, False]


@pytest.mark.long
def test_mnist_has_one_checksum_on_five_slot_counts(train):
    job = ("reproducible=true", "micro_batch_size=8", "amp.level=O1", "max_length.batches=6")
    assert len({train(*job, slots=slots).summary["checksum"] for slots in (1, 2, 3, 4, 8)}) == 1
