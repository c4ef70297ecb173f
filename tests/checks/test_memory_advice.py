"""What a job is told when it runs out of memory."""

import re

import pytest
import torch
from torch import nn

from tests.toys import Toy, printed

pytestmark = pytest.mark.simulated

JOB = {"device": "simulated", "global_batch_size": 8}
ADAM = ("optimizer=adamw", "max_length.steps=2")


class Wide(Toy):
    """8 MiB of weights in 16 blocks, whose passes each save 2 KiB per row. An example has `rows` rows.

    Pass number `fail_at` runs out of memory, and so do the `failures` - 1 after it.
    """

    def __init__(self, rows=1, fail_at=100, failures=1):
        super().__init__([1.0] * 16)
        self.rows, self.failing, self.calls = rows, range(fail_at, fail_at + failures), 0

    def build_model(self):
        def block():
            return nn.Sequential(nn.Linear(128, 512, bias=False), nn.Tanh(), nn.Linear(512, 128, bias=False))

        return nn.Sequential(*(block() for _ in range(16)))

    def blocks(self, model):
        return list(model)

    def loss(self, model, batch):
        self.calls += 1
        if self.calls in self.failing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return model(batch[:, None].repeat(self.rows, 128)).mean()

    def on_end(self, model):
        if self.progress.rank == 0:
            (self.progress.run_dir / "peak").write_text(str(torch.cuda.max_memory_allocated() / 2**20))


def memory(mib):
    return f"simulated_memory_gb={mib / 1024}"


def sizes(text):
    """The MiB of each indented line, by its first words."""
    return {name: float(size) for name, size in re.findall(r"^    (\S.*?):? +([\d.]+) MiB", text, re.MULTILINE)}


def parts(run):
    assert run.status == "failed"
    return sizes(run.error.partition("A slot needs")[2].partition("Each of these")[0])


def fitting(run):
    return sizes(run.error.partition("would fit")[2].partition("needs less")[0])


def test_the_error_has_the_sizes_of_this_job_and_what_would_fit(run):
    # The first pass fails, so the optimizer has no state yet.
    failed = run(Wide(rows=256), *ADAM, "ema.decay=0.9", memory(54), slots=1, **JOB)
    # 2,048 rows of 128 + 512 floats in each block, and two of the largest tensor for the backward pass.
    assert parts(failed) == {"weights": 8, "gradients": 8, "optimizer state": 16, "EMA": 8, "activations": 88}
    assert fitting(failed) == {"activation_checkpointing=true micro_batch_size=2": 47.3}  # 40 + (16 + 5 + 8) / 4
    assert re.match(
        r".*\ntorch.OutOfMemoryError.*\n  That was at .*test_memory_advice.py:\d+: return model", failed.error
    )
    assert "Traceback" not in failed.error and re.search(r"launcher/training/run.py.*in loss\n", printed(failed), re.S)
    assert "needs about 128 MiB, and its GPU has 54 MiB" in failed.error and "micro_batch_size=auto" in failed.error


class Limited(Wide):
    def on_start(self, model):
        torch.cuda.set_per_process_memory_fraction(0.25)


def test_the_limit_is_the_fraction_that_the_process_may_use(run):
    failed = run(Limited(rows=256), *ADAM, "ema.decay=0.9", memory(216), slots=1, **JOB)
    assert "set_per_process_memory_fraction leaves it 54 MiB of its GPU's 216 MiB" in failed.error
    assert fitting(failed) == {"activation_checkpointing=true micro_batch_size=2": 47.3}


@pytest.mark.long
def test_workers_that_share_a_gpu_share_its_memory(run):
    failed = run(Wide(rows=256, fail_at=1), *ADAM, memory(128), "slots=2", "slots_per_gpu=2", **JOB)
    assert "slots_per_gpu leaves it 64 MiB of its GPU's 128 MiB" in failed.error and "should fit" not in failed.error


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "weights", "gradients"),
    [
        ("slots=1 reproducible=true", 8, 3 * 8),  # `.grad`, this rank's sum, and the total
        ("slots=4 reproducible=true", 8, 4 * 8),  # and what the other ranks send
        ("slots=2", 8, 2 * 8),
        ("slots=2 amp.level=O2", 4 + 8, 4 + 8),
    ],
)
def test_the_gradients_are_those_that_the_reducer_holds(run, words, weights, gradients):
    found = parts(run(Wide(fail_at=2), *ADAM, "micro_batch_size=2", *words.split(), **JOB))
    assert (found["weights"], found["gradients"]) == (weights, gradients)


@pytest.mark.long
def test_a_model_that_does_not_fit_at_all_is_told_how_many_slots_it_needs(run):
    failed = run(Wide(), *ADAM, memory(7), slots=1, **JOB)
    assert "before the first step" in failed.error and "activations      not known" in failed.error
    assert parts(failed) == {"weights": 8, "gradients": 8, "optimizer state": 16}
    assert list(fitting(failed)) == ["shard_model=true on 16 slots"]


@pytest.mark.long
@pytest.mark.parametrize(("size", "gradients"), [(1, 4 + 4), ("auto", 4 + 8)])  # DDP's buckets are in fp16
def test_without_an_estimate_that_explains_it_nothing_is_promised(run, size, gradients):
    words = (*ADAM, "amp.level=O3", "shard_optimizer=true", f"micro_batch_size={size}")
    failed = run(Wide(fail_at=1, failures=100), *words, **JOB)
    assert parts(failed) == {"weights": 4, "gradients": gradients, "optimizer state": 4}
    assert "would fit" not in failed.error and "shard_optimizer=true" not in failed.error


@pytest.mark.long
@pytest.mark.parametrize(
    ("rows", "words", "mib", "expected"),
    [
        (1, ["slots=4"], 30, {"shard_model=true"}),
        (256, [], 70, {"micro_batch_size=2", "activation_checkpointing=true"}),
        (256, ["shard_model=true"], 45, {"micro_batch_size=1", "activation_checkpointing=true"}),
    ],
)
def test_what_is_said_to_fit_does_fit_in_about_that_memory(run, train, rows, words, mib, expected):
    job = (Wide(rows), *ADAM, memory(mib), *words)
    advice = fitting(failed := run(*job, **JOB))
    assert expected <= advice.keys() and "needs about" in failed.error, failed.error
    for change, need in advice.items():
        peak = float((train(*job, *change.split(), **JOB).run_dir / "peak").read_text())
        assert 0.7 * need < peak < 1.1 * need, change
