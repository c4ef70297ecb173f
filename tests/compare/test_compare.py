"""The comparer finds planted bugs, and passes jobs that are equivalent."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher import Recipe, Refusal, TrainingError
from launcher.cli import compare as compare_command
from launcher.cli.main import main
from launcher.compare import Evaluator, Mismatch, ModelComparer, get_default_comparer
from launcher.compare.drift import Drift
from launcher.compare.tolerance import Difference, ToleranceCheck
from launcher.launch.forkserver.client import warm_servers
from launcher.testing import load_config
from tests.toys import Alone, Points, Toy, target

TOY = {"optimizer": "sgd", "shuffle": False, "global_batch_size": 2, "device": "cpu"}
NET = (target("Net"), "global_batch_size=8", "max_length.steps=6", "device=cpu")
SMALL_MNIST = ("recipe.n_filters1=8", "recipe.n_filters2=8", "max_length.steps=5", "device=cpu")


class Tokens(Recipe):
    """Sequences of very unequal length. `bug` plants a mean of means or a missing unscale."""

    def __init__(self, bug=None):
        self.bug = bug

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))

    def dataset(self, split):
        points = Points(400, 0.0).x
        return [points[10 * index : 10 * index + (1 if index % 4 < 2 else 10)] for index in range(16)]

    def collate(self, examples):
        return torch.cat(examples)

    def count(self, batch):
        return 1 if self.bug == "means" else len(batch)

    def loss(self, model, batch):
        loss = (model(batch)[:, 0] - batch.sum(1)).square().mean()
        if self.bug == "unscale":
            loss.register_hook(lambda gradient: gradient * 128)
        return loss


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("bug", ["means", "unscale", "rate"])
@pytest.mark.long
def test_a_planted_bug_is_found_at_its_first_step(bug, optimizer):
    job = {"optimizer": optimizer, "optimizer.lr": 0.01, "global_batch_size": 4, "shuffle": False, "device": "cpu"}
    half = job | {"slots": 2, "amp.level": "O1", "amp.init_scale": 4, "recipe": Tokens()}
    wrong = half | {"recipe": Tokens(bug)} | ({"optimizer.lr": 0.02} if bug == "rate" else {})
    with pytest.raises(Mismatch, match="wrong differs from fp32 at step 1") as found:
        ModelComparer({"fp32": job | {"recipe": Tokens()}, "sound": half, "wrong": wrong}).compare()
    assert found.value.differences[0].relative > 0.5


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
def test_equivalent_jobs_pass(seed):
    variants = {
        "one": "slots=1",
        "two": "slots=2",
        "fp16": "slots=2 amp.level=O1",
        "bf16": "amp.level=O2 amp.dtype=bf16",
    }
    comparer = ModelComparer({name: [*SMALL_MNIST, f"seed={seed}", *own.split()] for name, own in variants.items()})
    comparer.compare()
    worst = {name: max(errors.values()) for name, errors in comparer.largest_errors.items()}
    assert worst["two"] < worst["fp16"] < worst["bf16"]


def test_compare_fn_gets_every_nth_steps_matching_tensors():
    seen = []
    engines = {name: TOY | {"recipe": Toy([1] * 12), "optimizer.lr": lr} for name, lr in (("a", 1), ("b", 2))}
    comparer = ModelComparer(engines, "w$", compare_fn=lambda *call: seen.append((*call[:3], *map(float, call[3:]))))
    comparer.compare(n_iters=3)
    assert seen == [("a", "b", "w", -3, -6), ("a", "b", "w", -6, -12)]


def test_gradients_outputs_and_loaders():
    seen = {}
    engines = {"a": TOY | {"recipe": Toy(start=2.0)}, "b": TOY | {"recipe": Toy(start=2.0), "slots": 2}}
    comparer = ModelComparer(
        engines, compare_fn=lambda *call: seen.update({call[2]: call[4].tolist()}), gradients=True, outputs=True
    )
    comparer.compare(loaders={"a": [1, 3], "b": torch.utils.data.DataLoader([1, 3])})
    assert seen == {"w": pytest.approx(1.98), "grad:w": 2, "grad:(norm)": 2, "output:loss": 4, "output:model": [2, 6]}


def test_what_compare_fn_raises_comes_through():
    def strict(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        ModelComparer({"a": NET, "b": NET}, compare_fn=strict).compare()


def test_the_default_comparer():
    get_default_comparer(rtol=0.1)("a", "b", "k", torch.tensor([1.0, torch.nan]), torch.tensor([1.05, torch.nan]))
    for comparer, other in ((get_default_comparer(0.01, 0), 1.05), (get_default_comparer(equal_nan=False), torch.nan)):
        with pytest.raises(AssertionError, match="k differs between a and b"):
            comparer("a", "b", "k", torch.tensor(other), torch.tensor(1.0 if other == other else other))


def test_evaluators_compare_outputs():
    engines = {"a": Evaluator(load_config(*NET)), "b": Evaluator([*NET, "slots=2", "amp=bf16"])}
    comparer = ModelComparer(engines)
    comparer.compare()
    assert 0 < comparer.largest_errors["b"]["output:model"] < 0.05
    with pytest.raises(Mismatch, match="output:model"):
        ModelComparer(engines, compare_fn=get_default_comparer(1e-6)).compare()


def test_a_key_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="matches nothing"):
        ModelComparer({"a": NET, "b": NET}, [r"0\.weight", "head"]).compare()


def test_an_engine_that_dies_ends_the_comparison_with_its_error():
    with pytest.raises(TrainingError, match=r"engine b failed(.|\n)*planted"):
        ModelComparer({"a": NET, "b": [*NET, "slots=2", "recipe.fault=raise"]}).compare()


def test_concurrency_bounds_the_engines_that_compute():
    comparer = ModelComparer({name: {"recipe": Alone(), "global_batch_size": 2} for name in "abc"}, concurrency=1)
    comparer.compare()
    assert max(comparer.largest_errors["c"].values()) == 0


def test_unequal_effective_batches_are_refused_and_equal_ones_see_the_same_micro_batches():
    with pytest.raises(Refusal, match="effective batches differ: 8 and 16"):
        ModelComparer({"a": NET, "b": [*NET, "aggregation_frequency=2"]}).compare()
    noisy = [*NET, "recipe.dropout=0.5", "recipe.norm=true", "recipe.size=48"]
    comparer = ModelComparer(
        {"a": [*noisy, "slots=3"], "b": [*noisy, "global_batch_size=4", "aggregation_frequency=2"]}
    )
    comparer.compare()
    assert not comparer.notes and comparer.largest_errors["b"]["1.running_mean"] < 1e-5


def test_one_tensor_must_differ_a_lot_or_three_times_in_a_row():
    def verdicts(key, *errors):
        check = ToleranceCheck(load_config(), load_config("amp=default"))
        return [bool(check.failures([Difference(key, 1.0, error)])) for error in errors]

    assert verdicts("bias", 0.3, 0.3, 0.01, 0.3, 0.3, 0.3) == [False] * 5 + [True]
    assert verdicts("bias", 1.0) == verdicts("bias", float("nan")) == verdicts("grad:(all)", 0.11) == [True]


def test_drift_stays_bounded_and_keeps_its_peaks():
    drift = Drift(0.1)
    for step in range(1, 5000):
        drift.add(step, [Difference("w", 0, 0.5 if step == 77 else 0.001)])
    assert len(drift.points) <= 256 and drift.largest() == {"w": 0.5}


@pytest.fixture
def compare(monkeypatch, capsys):
    """The command in this process, on the suite's warm server."""
    from contextlib import nullcontext

    monkeypatch.setattr(compare_command, "shared_servers", lambda: nullcontext(warm_servers()))
    return lambda *words: (main(["compare", *words]), "".join(capsys.readouterr()))


def test_the_command_names_the_first_step_and_the_tensors_and_plots_the_drift(compare):
    code, output = compare(
        *NET, "--variant", "slots=1", "--variant", "slots=2 scheduler=linear", "--plot", "drift.html"
    )
    assert code == 1 and "differs from [slots=1] at step 2" in output
    assert re.search(r"0\.weight +absolute error [\d.e-]+ +relative error 0\.167", output)
    assert Path("drift.html").read_text().count("<svg") == 2


def test_a_step_that_only_one_side_skips_is_reported_as_that(compare):
    code, output = compare(*NET, "--variant", "", "--variant", "amp.level=O1 amp.init_scale=1e7")
    assert (
        code == 1
        and "Step 1 was skipped by [amp.level=O1 amp.init_scale=1e7]" in output
        and "differs from" not in output
    )


@pytest.mark.long
def test_a_saved_baseline_serves_later(compare):
    assert compare(*NET, "--save", "saved")[0] == 0
    assert compare("--against", "saved")[0] == compare(*NET, "slots=2", "amp=default", "--against", "saved")[0] == 0
    assert compare(*NET, "optimizer.lr=0.002", "--against", "saved")[0] == 1
    assert compare(*NET, "--save", "saved")[0] == compare(*NET, "--against", "nowhere")[0] == compare(*NET)[0] == 2
