"""Loss spikes: what is one, which checkpoints stay, and `skip_spikes`."""

import json
import math
import random
from pathlib import Path

import pytest

from launcher import Phase
from launcher.checks.spikes import SpikeWindow
from launcher.reporting.page import write_report
from tests.toys import Toy, column, printed, weight

long = pytest.mark.long


def spikes_in(losses, norms=None, count=64):
    window, found = SpikeWindow(), []
    for step, loss in enumerate(losses):
        point = [loss, norms[step] if norms else 1.0, count[step] if isinstance(count, list) else count]
        found += [step] if (is_spike := window.is_spike(*point)) else []
        window.add(point, is_spike)
        window = SpikeWindow(**json.loads(json.dumps(vars(window)))) if step % 50 == 0 else window
    return found


def noisy(steps, mean=2.0, deviation=0.03):
    generator = random.Random(0)
    return [generator.gauss(mean, deviation) for _ in range(steps)]


def test_a_sudden_and_a_gradual_rise_are_spikes():
    assert spikes_in([*noisy(200), 4.0, *noisy(3), 4.0], count=4096) == [200, 204]
    assert spikes_in([*noisy(200), 2.1, 2.2, 2.5, 3.0, 4.0], count=4096) == [202, 203, 204]
    assert spikes_in([*noisy(40, mean=-5), 20.0]) == [40]
    assert spikes_in(noisy(41), norms=[*noisy(40), 100.0]) == [40]
    assert spikes_in([*noisy(6), 1e6, math.inf, math.nan, 1e6]) == [6, 9]


def test_ordinary_noise_is_no_spike():
    generator = random.Random(0)
    errors = [generator.gauss(0, 1) for _ in range(5000)]
    assert spikes_in([each**2 for each in errors], list(map(abs, errors)), count=1) == []
    # A model that fits all but a few hard examples, and a short last batch.
    fitted = [2.3 * 0.95**step + 1e-4 for step in range(500)]
    assert spikes_in([*fitted, 2.0], count=8) == spikes_in([*fitted, 9.0], count=[64] * 500 + [1]) == []
    assert spikes_in([*fitted, 9.0], count=64) == [500]


def test_a_lasting_shift_becomes_the_new_level():
    assert spikes_in([*noisy(50), *noisy(200, mean=100)]) == list(range(50, 58))
    assert spikes_in([*noisy(50), *[100.0, 2.0] * 200]) == list(range(50, 66, 2))


class Level(Toy):
    """The loss is the mean of the examples, and so is its gradient. 1, 2 and 3 are ordinary examples."""

    def __init__(self, steps=30, bad=(), size=2):
        super().__init__([1e6 if step in bad else 1.0 + step % 3 for step in range(1, steps + 1) for _ in range(size)])

    def loss(self, model, batch):
        product = model(batch).mean()
        return product - product.detach() + batch.mean()


def spiked(run):
    return [record["step"] for record in run.metrics("train") if "loss_spike" in record]


def kept(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("checkpoints/step-*"))


def test_spikes_are_named_and_the_first_and_the_latest_checkpoints_before_them_stay(toy):
    keys = ("recipe.steps=60", "recipe.bad=[13,14,23,33,43]", "global_batch_size=2", "checkpoint.every=5")
    run = toy(Level, *keys, slots=1, upload_to=f"file://{Path('store').absolute()}")
    assert spiked(run) == [13, 23, 33, 43] and not any(column(run, "skipped"))
    assert kept(run.run_dir) == [10, 30, 40, 55, 60] and {10, 30, 40, 60} <= set(kept("store"))
    assert "Step 13 has a loss spike: the loss is 1e+06, and it was about 2." in printed(run)
    assert f"is kept: {run.run_dir}/checkpoints/step-10" in printed(run)
    write_report([run.run_dir], Path("report.html"))
    page = Path("report.html").read_text()
    assert "Loss spikes" in page and "<td>13</td><td>main</td>" in page


@long
@pytest.mark.parametrize(
    "keys",
    [
        ("global_batch_size=2", "amp.level=O1", "amp.dtype=fp16", "amp.init_scale=8"),
        ("global_batch_size=1", "aggregation_frequency=2"),
        pytest.param(("global_batch_size=2", "device=simulated", "cuda_graphs=true"), marks=pytest.mark.simulated),
    ],
)
def test_a_spike_is_skipped_also_right_after_a_resume_on_other_slots(toy, train, keys):
    first = toy(Level, "recipe.bad=[13,20]", "skip_spikes=true", "max_length.steps=12", *keys, slots=1)
    run = train(None, "max_length.steps=30", *keys, resume=first.run_dir, slots=2)
    assert [step for step, skipped in enumerate(column(run, "skipped"), 1) if skipped] == spiked(run) == [13, 20]
    assert weight(run) == -(60 - 2 - 3) and len(set(column(run, "loss_scale"))) == 1


class TwoPhases(Level):
    def phases(self, model):
        calm = Phase("calm", model, lambda model, batch: self.loss(model, batch.clamp(max=1)))
        return [calm, Phase("wild", model, self.loss)]


@long
def test_each_phase_decides_alone_and_a_shift_is_trained_on(toy):
    run = toy(TwoPhases, f"recipe.bad={list(range(21, 31))}", "global_batch_size=2", "skip_spikes=true", slots=1)
    assert spiked(run) == list(range(21, 29)) and run.metrics("train")[20]["loss_spike"] == ["wild"]
    assert weight(run) == -(30 + 41 + 2e6) and "the data seem to have changed" in printed(run)
