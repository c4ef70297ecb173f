"""Hydra's own settings work, or are refused."""

from pathlib import Path

import pytest
from hydra.experimental.callback import Callback

from launcher.cli.main import main
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.hydra_sweep import HydraSweep
from tests.config.test_compose import config, refused


class PerJob(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        pass


class PerSweep(Callback):
    def on_multirun_end(self, config, **kwargs):
        pass


def test_hydras_resolver_works_with_a_config_dir():
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("recipe:\n  data_dir: ${hydra:runtime.cwd}")
    assert config(config_dirs=[Path("conf")], config_name="train").recipe["data_dir"] == str(Path.cwd())
    assert HydraSweep(Request(["seed=1,2", "run_dir=a"], [Path("conf")], "train")).folder == "a"


def test_a_run_folder_can_be_named_after_the_overrides():
    style = "hydra.job.config.override_dirname.exclude_keys=[slots]"
    folder = "hydra.run.dir=${hydra:runtime.choices.optimizer}/${hydra.job.override_dirname}"
    assert config("seed=3", "optimizer=sgd", "slots=2", style, folder).run_dir.endswith("/sgd/optimizer=sgd,seed=3")
    assert not compose(Request(["hydra.run.dir=MULTIRUN"])).multirun


def test_defaults_and_what_is_true_here_anyway_are_accepted():
    settings = "hydra.job.chdir=false hydra.verbose=false hydra.output_subdir=null hydra.job.name=x hydra.mode=RUN"
    groups = "hydra/job_logging=disabled hydra/hydra_logging=default hydra.job.env_copy=[HOME]"
    callback = f"+hydra.callbacks.mine._target_={__name__}.PerSweep"
    assert config(*settings.split(), *groups.split(), callback) == config()


def test_settings_without_an_effect_are_refused_in_a_run_and_in_a_sweep(capsys):
    settings = {
        "hydra.job.chdir=true": "hydra.job.chdir=false",
        "+hydra.job.env_set.MINE=1": "MINE=VALUE python -m launcher",
        f"+hydra.callbacks.mine._target_={__name__}.PerJob": "on_job_end would never be called",
        "hydra.verbose=true": "hydra.verbose=true",
        "hydra/job_logging=stdout": "hydra.job_logging",
        "hydra.output_subdir=mine": "config.yaml",
        "hydra.help.app_name=mine": "--help",
    }
    assert main(["-m", "seed=1,2", *settings]) == 2 and not Path("multirun").exists()
    for message in (capsys.readouterr().err, str(refused(*settings))):
        assert [words for words in settings.values() if words not in message] == []


@pytest.mark.parametrize("text", ["hydra: {job: {chdir: true}}", "defaults: [{override hydra/job_logging: stdout}]"])
def test_a_file_is_checked_too(text):
    Path("mine.yaml").write_text(text)
    assert refused("config=mine.yaml").problems[0].what.startswith("hydra.job")


def test_submitit_applies_env_set_itself():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    assert not HydraSweep(Request(["hydra/launcher=submitit_local", "+hydra.job.env_set.MINE=1"])).uses_pool


@pytest.mark.parametrize("key", ["run_dir", "hydra.sweep.dir"])
def test_a_sweeps_folder_must_be_local(key, capsys):
    assert main(["-m", "seed=1,2", f"{key}=s3://bucket/sweep"]) == 2 and list(Path().iterdir()) == []
    assert "must be a local folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("+hydra.sweeper.sampler.colour=red", "unexpected keyword argument 'colour'"),
        ("hydra.sweeper.storage=nothing", "Could not parse"),
    ],
)
def test_an_error_inside_a_sweeper_shows_its_reason(setting, reason, capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    assert main(["-m", "hydra/sweeper=optuna", "seed=1,2", setting]) != 0
    assert reason in capsys.readouterr().err
