import shlex
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.sweep import determined_overrides
from launcher.config.schema import Length

OLD = """
description: digits
data: {url: somewhere}
hyperparameters: {learning_rate: 0.5, global_batch_size: 32, n_filters1: 8, colour: red}
resources: {slots_per_trial: 4}
optimizations: {aggregation_frequency: 2, mixed_precision: O0, average_aggregated_gradients: false}
searcher: {name: single, metric: validation_accuracy, smaller_is_better: false, max_steps: 3}
min_validation_period: 2
max_restarts: 5
"""
NEW = """
hyperparameters:
  global_batch_size: {type: const, val: 32}
searcher: {name: single, metric: validation_loss, max_length: {epochs: 2}}
min_checkpoint_period: {records: 100}
min_validation_period: {epochs: 1}
"""
SEARCH = """
hyperparameters:
  learning_rate: {type: log, base: 10, minval: -2, maxval: 0, count: 3}
  n_filters1: {type: categorical, vals: [8, 16]}
searcher: {name: NAME, metric: validation_loss, max_trials: 6, max_length: {batches: 10}}
"""
RANDOM = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra/sweeper/sampler=random"]
LOG_RANGE = "optimizer.lr=tag(log,interval(0.01,1.0))"


def load(text, *overrides):
    Path("const.yaml").write_text(text)
    return compose(Request(["determined=const.yaml", *overrides]))


def test_the_old_spelling():
    composed = load(OLD)
    job = composed.config
    assert (job.slots, job.aggregation_frequency, job.global_batch_size, job.max_restarts) == (4, 2, 32, 5)
    assert (job.optimizer["lr"], job.recipe["n_filters1"], job.average_aggregated_gradients) == (0.5, 8, False)
    assert (job.max_length, job.validate.every, job.rules) == (Length(batches=300), "200batches", "determined")
    assert vars(job.objective) == {"metric": "accuracy", "mode": "max"}
    assert composed.notes == ["Ignoring these keys of const.yaml: description, data.url, hyperparameters.colour."]


def test_the_new_spelling():
    job = load(NEW).config
    assert (job.global_batch_size, job.max_length) == (32, Length(epochs=2))
    assert (job.checkpoint.every, job.validate.every) == ("4batches", "1epochs")


def test_the_command_line_wins_and_determineds_rule_holds():
    assert load(OLD, "slots=2", "max_length.steps=1").config.max_length == Length(steps=1)
    with pytest.raises(Refusal, match="Determined does not support"):
        load(OLD, "amp.level=O1")
    assert load(OLD, "amp.level=O1", "rules=native").config.amp.enabled


def test_an_empty_file_is_refused_and_a_count_may_be_in_quotes():
    with pytest.raises(Refusal, match="empty"):
        load("")
    assert load("searcher: {max_steps: '2'}").config.max_length == Length(batches=200)


def test_native_parallel_is_refused():
    with pytest.raises(Refusal, match="DataParallel"):
        load("resources: {native_parallel: true}")


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("grid", ["optimizer.lr=choice(0.01,0.1,1)"]),
        ("random", [*RANDOM, LOG_RANGE]),
        # Determined's 5 rungs would need 4 ** 4 trials, and as many batches.
        ("adaptive_asha", [*RANDOM, "prune=asha", "prune.rungs=2", "prune.divisor=4", LOG_RANGE]),
    ],
)
def test_a_search_is_answered_with_its_sweep(name, rest):
    with pytest.raises(Refusal) as refused:
        load(SEARCH.replace("NAME", name))
    command = shlex.split(refused.value.problems[0].fix.removeprefix("Run: "))
    assert command == [
        "python",
        "-m",
        "launcher",
        "-m",
        "determined=const.yaml",
        *rest,
        "recipe.n_filters1=choice(8,16)",
    ]
    assert load(SEARCH.replace("NAME", name), "optimizer.lr=0.1", "recipe.n_filters1=16").config.optimizer["lr"] == 0.1


def added(searcher, *overrides):
    """What a sweep's command line gets from a file with that searcher, by key."""
    Path("search.yaml").write_text(f"{SEARCH.partition('searcher:')[0]}searcher: {{{searcher}}}")
    words = determined_overrides(Request(["determined=search.yaml", *overrides], in_sweep=True))
    return dict(word.split("=", 1) for word in words)


@pytest.mark.parametrize(
    "length", ["max_length: {batches: 900}, budget: {batches: 6400}", "target_trial_steps: 9, step_budget: 64"]
)
def test_an_adaptive_searchs_budget_becomes_its_trials(length):
    # 27 trials train 1 unit, 9 of them 2 more, and 3 of those 6 more. That is 63.
    searcher = f"name: adaptive, mode: aggressive, divisor: 3, max_rungs: 3, {length}"
    settings = added(searcher)
    assert [settings[key] for key in ("hydra.sweeper.n_trials", "prune.rungs", "prune.divisor")] == ["27", "3", "3"]
    job = compose(Request(["determined=search.yaml"], in_sweep=True))
    assert (job.config.max_length, job.notes) == (Length(batches=900), [])


def test_the_users_overrides_win_over_the_search():
    asha = "name: adaptive_asha, max_trials: 64, max_concurrent_trials: 2"
    assert added(asha, "hydra.sweeper.n_trials=3", "optimizer.lr=interval(1,2)", "prune.rungs=2", "seed=7") == {
        "hydra/sweeper": "optuna",
        "hydra.sweeper.n_jobs": "2",
        "hydra/sweeper/sampler": "random",
        "hydra.sweeper.sampler.seed": "7",
        "prune": "asha",
        "prune.divisor": "4",
        "recipe.n_filters1": "choice(8,16)",
    }
    with_tpe = added(asha, "hydra/sweeper=optuna", "prune=none", "optimizer.lr=1")
    assert list(with_tpe) == ["hydra.sweeper.n_trials", "hydra.sweeper.n_jobs", "recipe.n_filters1"]
    assert added(asha, "optimizer.lr=1", "recipe.n_filters1=2", "seed=1,2") == {}
    Path("own.yaml").write_text("hydra: {sweeper: {params: {optimizer.lr: '1,2'}}}")
    assert list(added("name: grid", "config=own.yaml")) == ["recipe.n_filters1"]


@pytest.mark.parametrize("wrong", ["divisor: 1", "divisor: .nan", "max_rungs: many", "max_trials: 0", "budget: true"])
def test_a_searcher_with_a_wrong_number_is_refused(wrong):
    with pytest.raises(Refusal, match=f"searcher.{wrong.partition(':')[0]}: .* in const.yaml"):
        load(f"{SEARCH.partition('searcher:')[0]}searcher: {{name: adaptive_asha, {wrong}}}")


@pytest.mark.parametrize("unit", ["batches", "records", "epochs"])
def test_max_time_is_the_length(unit):
    added(f"name: adaptive_asha, mode: aggressive, max_trials: 16, time_metric: {unit}, max_time: 937")
    job = compose(Request(["determined=search.yaml"], in_sweep=True))
    assert (job.config.max_length, job.notes) == (Length(**{unit: 937}), [])
    assert added(f"name: adaptive_asha, max_trials: 999, time_metric: {unit}, max_time: 16")["prune.rungs"] == "3"


@pytest.mark.parametrize("length", ["time_metric: tokens, max_time: 9", "max_time: 9", "max_length: {hours: 9}"])
def test_a_length_in_an_unknown_unit_is_refused_unless_one_is_typed(length):
    with pytest.raises(Refusal, match="unit is not batches"):
        load(f"searcher: {{{length}}}")
    assert load(f"searcher: {{{length}}}", "max_length.steps=3").config.max_length == Length(steps=3)


def test_a_search_that_would_be_another_one_is_refused():
    with pytest.raises(Refusal, match="no searcher like it"):
        load(SEARCH.replace("NAME", "pbt"))
    with pytest.raises(Refusal, match=r"hyperparameters\.depth"):
        load(SEARCH.replace("NAME", "random").replace("n_filters1", "depth"))
