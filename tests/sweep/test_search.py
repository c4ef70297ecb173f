"""`hydra/sweeper=optuna`."""

import os
import shlex
import signal
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from launcher import Refusal
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.sweep import HydraSweep
from launcher.config.schema import Objective
from launcher.launch.cores import usable_cores
from launcher.sweep.folder import SweepFolder
from launcher.sweep.search_settings import read_search_settings
from tests.sweep.sweeps import BOWL, Bowl, bowl_loss, jobs, value_of
from tests.toys import records, until

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental", "ignore:The distribution is spec")
SEARCH = (*BOWL, "hydra/sweeper=optuna", "optimizer.lr=interval(0.01,0.5)", "hydra.sweeper.sampler.seed=0")


def stored(url="sqlite:///sweep/optuna.db"):
    (name,) = optuna.get_all_study_names(url)
    return optuna.load_study(study_name=name, storage=url).trials


def states(trials):
    return [trial.state.name for trial in trials]


@pytest.fixture
def study_of():
    """The study of a command line, without any jobs."""
    from launcher.sweep.search import open_study

    def study_of(*words, folder=None):
        hydra = HydraSweep(Request(["hydra/sweeper=optuna", *words]))
        study, space = open_study(read_search_settings(hydra), hydra, Objective(), folder, print)
        return study, space

    return study_of


def test_hydras_sweeps_become_optunas_distributions(study_of):
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    words = "a=1,x,null b=range(1,9,2) c=range(0,1,0.5) d=interval(0,1) +e=int(interval(1,5)) f=tag(log,interval(1,9))"
    params = "hydra.sweeper.params={a:3,g:'tag(log,int(interval(1,8)))',h:'interval(0,1)',i:'4,5'}"
    _, space = study_of(*words.split(), "h=2", "optimizer=glob(adam*)", params)
    assert space.fixed == ["h=2"] and space.distributions == {
        "a": CategoricalDistribution([1, "x", "null"]),
        "b": IntDistribution(1, 9, step=2),
        "c": FloatDistribution(0, 1, step=0.5),
        "d": FloatDistribution(0, 1),
        "+e": IntDistribution(1, 5),
        "f": FloatDistribution(1, 9, log=True),
        "g": IntDistribution(1, 8, log=True),
        "i": CategoricalDistribution([4, 5]),
        "optimizer": CategoricalDistribution(["adam", "adamw"]),
    }


@pytest.mark.parametrize("sampler", ["tpe", "random", pytest.param("cmaes", marks=pytest.mark.long), "nsgaii", "grid"])
def test_each_sampler_of_hydras_plugin_works(study_of, sampler):
    study, _ = study_of(
        f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.sampler.seed=1", "a=range(0,2)", "b=range(0,2)"
    )
    for value in range(4):
        study.tell_completed(study.ask({}, None), 4.0 - value, [])
    assert "best_value: 1.0" in study.best_as_yaml()
    assert sampler != "grid" or (study.size, len({tuple(trial.overrides) for trial in study.trials})) == (4, 4)


BRUTE_FORCE = "hydra.sweeper.sampler._target_=optuna.samplers.BruteForceSampler"


@pytest.mark.parametrize("sampler", ["hydra/sweeper/sampler=grid", BRUTE_FORCE])
@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("range(1,10,2)", [1, 3, 5, 7, 9]),
        ("range(0,10,3)", [0, 3, 6, 9]),
        ("range(0,6,2)", [0, 2, 4]),
        ("range(0,0.5,0.2)", [0, 0.2, 0.4]),
        ("range(3,0,-1)", [1, 2, 3]),
        ("int(interval(1,3))", [1, 2, 3]),
    ],
)
def test_a_sampler_that_tries_all_values_has_hydras_and_ends_well(study_of, sampler, sweep, values):
    study, _ = study_of(sampler, f"a={sweep}")
    for trial in [study.ask({}, None) for _ in range(study.size)]:
        study.tell_completed(trial, 1.0, [])
    assert sorted(float(trial.overrides[0][2:]) for trial in study.trials) == values


def test_a_brute_force_search_of_a_custom_space_ends_when_the_sampler_says_so(study_of):
    study, _ = study_of(BRUTE_FORCE, "a=1,2,3", f"hydra.sweeper.custom_search_space={__name__}.suggest_width")
    while len(study.trials) < min(study.size, 20):
        study.tell_completed(study.ask({}, None), 1.0, [])
    assert sorted(trial.overrides for trial in study.trials) == [[f"a={a}", "recipe.width=4"] for a in (1, 2, 3)]


def test_the_sampler_learns_from_trials_that_wait_at_a_rung(study_of):
    study, paused = study_of("a=interval(0,1)", "hydra.sweeper.sampler.seed=0")[0], {}
    for _ in range(40):
        trial = study.ask(paused, None)
        paused[trial.number] = [abs(float(trial.overrides[0][2:]) - 0.9)]
    # Of uniform draws, a quarter would be this near.
    assert sum(value < 0.15 for (value,) in list(paused.values())[20:]) >= 10


def suggest_width(config, trial):
    trial.suggest_int("recipe.width", 4, 4)


def test_a_config_file_for_hydras_plugin_works_also_if_that_is_installed(study_of, monkeypatch, capsys):
    repo = ConfigStore.instance().repo
    monkeypatch.setitem(repo["hydra"], "sweeper", dict(repo["hydra"]["sweeper"]))
    ConfigStore.instance().store("optuna", {"defaults": [{"sampler": "tpe"}], "n_trials": 1}, "hydra/sweeper")
    Path("search.yaml").write_text("""
        defaults:
          - override hydra/sweeper: optuna
          - override hydra/sweeper/sampler: tpe
        hydra:
          sweeper:
            _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
            direction: minimize
            custom_search_space: tests.sweep.test_search.suggest_width
            sampler: {_target_: optuna.samplers.TPESampler, seed: 1, n_ehvi_candidates: 3}
            params:
              optimizer.lr: choice(0.5)
    """)
    study, _ = study_of("config=search.yaml")
    assert study.ask({}, None).overrides == ["optimizer.lr=0.5", "recipe.width=4"]
    assert "Ignoring hydra.sweeper.sampler.n_ehvi_candidates" in capsys.readouterr().out


@pytest.mark.long
def test_a_study_keeps_no_secret_and_follows_its_folder(study_of):
    with closing(SweepFolder("a?b%20")) as folder:
        study, _ = study_of("a=interval(0,1)", "recipe.hf_token=abcdefgh123", folder=folder)
        trial = study.ask({}, None)
        os.rename("a?b%20", "sweep")
        study.tell_completed(trial, None, [])
        assert [each.value for each in stored()] == [float("inf")]
        assert b"abcdefgh123" not in Path("sweep/optuna.db").read_bytes()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("hydra.sweeper.n_trials=many", "a whole number from 1 to 10,000"),
        ("hydra.sweeper.direction=[minimize,maximize]", "one objective"),
        ("+hydra.sweeper.n_trial=3", "Did you mean n_trials?"),
        ("hydra.sweeper.params=3", "must be a section"),
        ("hydra.sweeper.search_space={seed:{type:int,low:1,high:8}}", "Give the ranges in hydra.sweeper.params"),
        ("hydra.sweeper.max_failure_rate=0.0", "never ends the search"),
        ("hydra/sweeper/sampler=motpe", "Use hydra/sweeper/sampler=tpe"),
        ("seed=tag(log,interval(0,1))", "cannot be searched"),
        ("hydra/sweeper/sampler=grid", "An interval has no list of values"),
        ("hydra.sweeper.direction=maximize", "would look for the highest loss"),
        ("objective.mode=max hydra.sweeper.direction=minimize", "Give only objective.mode"),
        ("prune=asha objective.mode=min hydra.sweeper.direction=maximize", "Give only objective.mode"),
        pytest.param("slot=2", "Did you mean slots?", marks=pytest.mark.long),
    ],
)
def test_a_search_that_cannot_work_is_refused(run_sweep, words, reason):
    code, output = run_sweep(*SEARCH, *words.split())
    assert code == 2 and output.count(reason) == 1 and not Path("sweep").exists(), output


def test_the_optuna_of_hydras_plugin_is_refused(run_sweep, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "2.10.1")
    code, output = run_sweep(*SEARCH)
    assert code == 2 and "pip uninstall hydra-optuna-sweeper; pip install --upgrade" in output


@pytest.mark.parametrize("plus", ["+", ""])
def test_a_grids_params_may_be_typed_as_a_dict(run_sweep, plus):
    code, output = run_sweep(*BOWL, f"{plus}hydra.sweeper.params={{slots:'0,-1'}}")
    assert code == 2 and "slots=0" in output and "slots=-1" in output


class Score(Bowl):
    """Its score is `rate` times the step, and NaN for a rate above 0.06."""

    def __init__(self, rate=0.01):
        super().__init__()
        self.rate = rate

    def loss(self, model, batch):
        score = self.rate * self.progress.step if self.rate <= 0.06 else float("nan")
        return sum(weight.sum() for weight in model.parameters()) * 0, {"score": score}


def search_in_a_file(run_sweep, *words):
    Path("search.yaml").write_text("""
        defaults: [override /hydra/sweeper: optuna, _self_]
        objective: {metric: score}
        hydra:
          sweeper:
            {direction: maximize, n_trials: 4, n_jobs: 1, sampler: {seed: 1}, params: {recipe.rate: 'interval(0,0.1)'}}
    """)
    code, output = run_sweep(*BOWL, "config=search.yaml", f"recipe={__file__}:Score", *words)
    assert code == 0, output
    return OmegaConf.load("sweep/optimization_results.yaml").best_value


@pytest.mark.long
def test_a_direction_in_a_file_counts(run_sweep):
    assert search_in_a_file(run_sweep) == pytest.approx(0.0417, abs=1e-5)


@pytest.mark.long
def test_the_direction_also_picks_each_jobs_best_validation_and_ranks_the_jobs(run_sweep):
    assert search_in_a_file(run_sweep, "max_length.steps=2", "validate.every=1") == pytest.approx(0.0834, abs=1e-5)
    assert OmegaConf.load("sweep/sweep.json").objective.mode == "max"


@pytest.mark.long
def test_a_second_command_continues_the_study(run_sweep):
    assert run_sweep(*SEARCH, "hydra.sweeper.n_trials=2")[0] == 0
    first = jobs()
    code, output = run_sweep(*SEARCH, "hydra.sweeper.n_trials=4")
    assert code == 0 and jobs()[:2] == first and len(set(map(value_of, jobs()))) == 4, output
    assert [trial.value for trial in stored()] == pytest.approx([bowl_loss(value_of(job), 1) for job in jobs()])
    assert f"optimizer.lr: {max(map(value_of, jobs()))}" in Path("sweep/optimization_results.yaml").read_text()


@pytest.mark.long
def test_each_folder_adds_its_trials_to_a_shared_study(run_sweep):
    shared = ("hydra.sweeper.storage=sqlite:///all.db", "hydra.sweeper.study_name=bowl", "hydra.sweeper.n_trials=1")
    assert [run_sweep(*SEARCH, *shared, f"run_dir={folder}")[0] for folder in ("one", "two", "two")] == [0, 0, 0]
    assert len({trial.value for trial in stored("sqlite:///all.db")}) == len(stored("sqlite:///all.db")) == 2


@pytest.mark.long
def test_a_refused_or_failed_trial_is_the_worst(run_sweep):
    space = ("hydra/sweeper/sampler=grid", "recipe.fails_at=1,null", "micro_batch_size=1,2", "optimizer.lr=0.5")
    for _ in range(2):
        assert run_sweep(*SEARCH, *space)[0] == 1
        assert sorted(jobs("status")) == ["completed", "failed", "refused", "refused"]
        assert sorted(trial.value for trial in stored()) == [0.125, *[float("inf")] * 3]


class FirstWaitsForThird(Bowl):
    def build_model(self):
        if self.progress.run_dir.name == "0":
            until(Path("sweep/2/summary.json").exists, 120)
        return super().build_model()


@pytest.mark.long
@pytest.mark.skipif(usable_cores() < 2, reason="needs 2 cores")
def test_a_free_slot_gets_a_new_trial_at_once(run_sweep):
    code, output = run_sweep(*SEARCH, f"recipe={__file__}:FirstWaitsForThird", "hydra.sweeper.n_trials=3")
    assert code == 0 and jobs("status") == ["completed"] * 3, output


@pytest.mark.long
def test_a_pruned_search_that_is_killed_goes_on_with_its_trials(cli, run_sweep):
    words = (*SEARCH, "prune=asha", "hydra.sweeper.n_trials=9", "max_length.steps=27", "recipe.pause=0.05")
    launcher = cli.start("-m", *words, "hydra.sweeper.n_jobs=1")
    until(lambda: any(len(records(f"sweep/{n}")) > 4 for n in range(3)), 200)
    os.killpg(launcher.pid, signal.SIGKILL)
    assert not cli.leftovers() and set(states(stored())) == {"RUNNING"}
    before = jobs("overrides")
    code, output = run_sweep(*words)
    assert code == 0 and jobs("overrides")[: len(before)] == before and len(set(map(value_of, jobs()))) == 9, output
    assert states(stored()) == [{"completed": "COMPLETE", "pruned": "PRUNED"}[each] for each in jobs("status")]
    assert max(jobs(), key=value_of)["status"] == "completed" and sum(jobs("steps")) <= 9 * 27 / 2
    assert [trial.intermediate_values[1] for trial in stored()] == [rungs[0]["objective"] for rungs in jobs("rungs")]
    ended = jobs()
    assert run_sweep(*words)[0] == 0 and jobs() == ended


@pytest.mark.long
def test_a_search_runs_through_submitit(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    code, output = cli(
        "-m", *SEARCH, "hydra/launcher=submitit_local", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"
    )
    assert code == 0 and output.count("Handing 1 job") == 2 and states(stored()) == ["COMPLETE"] * 2, output


@pytest.mark.long
@pytest.mark.parametrize(("name", "steps"), [("grid", [4] * 2), ("adaptive_asha", [1, 1, 1, 4])])
def test_a_determined_search_runs_with_the_users_overrides(run_sweep, name, steps):
    Path("search.yaml").write_text(f"""
        hyperparameters: {{learning_rate: {{type: double, minval: 0.1, maxval: 0.5, count: 2}}}}
        searcher: {{name: {name}, metric: validation_loss, max_trials: 4, max_length: {{batches: 4}}}}
    """)
    words = ("determined=search.yaml", *BOWL)
    code, output = run_sweep(*words)
    assert code == 0 and [job["steps"] for job in sorted(jobs(), key=value_of)] == steps, output
    assert jobs("objective") == pytest.approx([bowl_loss(value_of(job), job["steps"]) for job in jobs()], rel=1e-5)

    with pytest.raises(Refusal) as refused:
        compose(Request(words))
    ended = jobs()
    assert run_sweep(*shlex.split(refused.value.problems[0].fix)[5:])[0] == 0 and jobs() == ended


class NoValidationLoss(Bowl):
    def loss(self, model, batch):
        return super().loss(model, batch) if model.training else None


@pytest.mark.long
def test_a_search_without_an_objective_ends_after_its_first_trial(run_sweep):
    search = (
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=5",
        "hydra.sweeper.n_jobs=1",
        "optimizer.lr=interval(0,1)",
    )
    code, output = run_sweep(*BOWL, f"recipe={__file__}:NoValidationLoss", *search)
    assert code == 2 and "a search without an objective" in output
    assert len(jobs()) == 1 and not Path("sweep/optimization_results.yaml").exists()
