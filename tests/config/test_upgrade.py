"""The configs that earlier releases have saved."""

import shutil
from pathlib import Path

import pytest

from launcher.config.compose.composer import Request, compose
from launcher.config.targets import load_target
from launcher.config.upgrade import upgrade_config
from launcher.config.yaml_file import read_yaml
from launcher.runs.loggers.mlflow import MLflow
from launcher.runs.loggers.tensorboard import TensorBoard
from launcher.storage.start import take_folder_and_store

STORED = Path(__file__).parents[1] / "data/run-v1-sharded"


@pytest.mark.parametrize("source", ["resume=old", "config=old/config.yaml", "resume=file://{cwd}/old"])
def test_a_stored_config_gets_todays_logger_and_derives_its_scale_again(source):
    shutil.copytree(STORED, "old")
    config = compose(Request([source.format(cwd=Path.cwd()), "amp.dtype=bf16"])).config
    assert load_target(config.logger["_target_"]) is TensorBoard and not config.amp.dynamic_loss_scaling


def test_a_logger_among_several_is_moved_too():
    saved = {"a": {"_target_": "launcher.runs.logger_mlflow.MLflow", "experiment": "x"}, "b": {"_target_": "my.Own"}}
    loggers = upgrade_config({"logger": saved})["logger"]
    assert load_target(loggers["a"].pop("_target_")) is MLflow
    assert loggers == {"a": {"experiment": "x"}, "b": {"_target_": "my.Own"}}


@pytest.mark.parametrize("place", ["run_dir=old", "upload_to=file://{cwd}/old"])
def test_the_old_command_with_resume_auto_goes_on_as_the_run_began(place):
    shutil.copytree(STORED, "old")
    command = read_yaml(STORED / "config.yaml") | {"run_dir": None, "logger": {}}
    config = compose(
        Request(layers=[command, {"resume": "auto"}, dict([place.format(cwd=Path.cwd()).split("=")])])
    ).config
    assert config.amp.widen_weights and not config.keep_eval_mode
    said = []
    held, _ = take_folder_and_store(config, said.append)
    held.release()
    assert (held.config.keep_eval_mode, held.config.amp.widen_weights, held.config.amp.round_inputs) == (
        True,
        False,
        True,
    )
    assert not [text for text in said if "bit-identical" in text]
