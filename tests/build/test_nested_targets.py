"""A `_target_` in the argument of a recipe or a callback, and a user's Hydra tree in each command."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch
from omegaconf import DictConfig
from safetensors.torch import load_file
from torch import nn

from launcher import Refusal
from launcher.build.nested_targets import build_arguments
from tests.toys import records, write_files

TANH = {"_target_": "torch.nn.Tanh"}


def built(annotation, value, **more):
    def recipe(net): ...

    recipe.__annotations__ = {} if annotation is None else {"net": annotation}
    return build_arguments("recipe", recipe, {"_target_": "mine.Recipe", "net": value, **more}, [])["net"]


@pytest.mark.parametrize("annotation", [nn.Module, nn.Module | None, "nn.Module | None", Callable[..., Any]])
def test_a_target_is_built_if_the_annotation_rules_out_a_dict(annotation):
    assert type(built(annotation, TANH)) is nn.Tanh
    assert built(annotation, TANH, _recursive_=False) == TANH


@pytest.mark.parametrize("annotation", [None, Any, object, dict, dict[str, Any], Mapping, DictConfig, nn.Module | dict])
def test_a_released_recipe_still_gets_the_dict(annotation):
    assert built(annotation, TANH) == TANH
    assert type(built(annotation, TANH, _recursive_=True)) is nn.Tanh


def test_containers_partials_and_files_work_as_in_hydra(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert [type(each) for each in built(list[nn.Module], [TANH, TANH])] == [nn.Tanh] * 2
    assert type(built(dict[str, nn.Module], {"a": TANH})["a"]) is nn.Tanh
    assert built(Callable, {"_target_": "torch.nn.Linear", "_partial_": True, "in_features": 2})(
        out_features=3
    ).bias.shape == (3,)
    Path("nested_pair.py").write_text("def pair(a, b):\n    return a, b")
    first, text = built(tuple, {"_target_": "nested_pair.py:pair", "a": TANH, "b": "${kept}"})
    assert type(first) is nn.Tanh and text == "${kept}"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"_target_": "torch.nn.Tan"}, "torch.nn.Tan"),
        ({"_target_": "torch.nn.Linear", "in_features": 2}, "out_features"),
    ],
)
def test_a_target_that_cannot_be_built_is_refused_by_its_key(node, words):
    with pytest.raises(Refusal, match=rf"(?s)recipe\.net\._target_.*failed.*{words}"):
        built(nn.Module, node)


RECIPE = """
import torch
from omegaconf import OmegaConf
from torch import nn
from launcher import Callback, Recipe

OmegaConf.register_new_resolver("times", lambda a, b: a * b, replace=True)

class R(Recipe):
    def __init__(self, net: nn.Module | None = None, width: int = 1):
        self.net, self.width = net, width

    def build_model(self):
        return nn.Linear(2, self.width) if self.net is None else self.net

    def dataset(self, split):
        return torch.arange(16.0).view(8, 2) / 16

    def loss(self, model, batch):
        return model(batch).square().mean()

    def predict(self, model, batch):
        return {"y": model(batch)}

class Show(Callback):
    def __init__(self, function: nn.Module):
        self.function = function

    def after_step(self, model, result):
        self.progress.log("shown", self.function(torch.tensor(-1.0)))
"""
HEAD = "recipe:\n  _target_: hydra_target.py:R\n"


@pytest.mark.parametrize(
    ("text", "width"),
    [
        (HEAD + "  net: {_target_: torch.nn.Linear, in_features: 2, out_features: 3}", 3),
        (HEAD + "  width: ${sizes.width}\nsizes: {width: 3}", 3),
    ],
    ids=["nested", "helper_key"],
)
def test_a_file_reaches_the_model_which_is_built_after_seeding(train, text, width):
    write_files({"hydra_target.py": RECIPE, "job.yaml": text})
    weights = train(None, "config=job.yaml", "optimizer.lr=0", "optimizer=sgd", "seed=5").state_dict()
    torch.manual_seed(5)
    assert torch.equal(weights["weight"], nn.Linear(2, width).weight)


@pytest.mark.long
def test_a_resolver_of_the_recipes_file_works_in_a_real_command(cli):
    write_files({"hydra_target.py": RECIPE, "resolver.yaml": HEAD + "  width: ${times:2,3}"})
    status, output = cli("config=resolver.yaml", "run_dir=run")
    assert status == 0 and "width: 6" in Path("run/config.yaml").read_text(), output


TREE = {
    "project/pkg/task.py": RECIPE,
    "project/pkg/nets.py": "import torch\n\ndef linear(width):\n    return torch.nn.Linear(2, width)",
    "project/conf/config.yaml": """
        defaults: [{model: small}, {callbacks: show}, _self_]
        slope: 0.25
        recipe: {_target_: pkg.task.R, net: "${model.net}"}
        optimizer: ${model.optimizer}
        global_batch_size: 4
    """,
    "project/conf/model/small.yaml": """
        width: 1
        net: {_target_: pkg.nets.linear, width: "${times:${model.width},2}"}
        optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}
    """,
    "project/conf/model/large.yaml": "defaults: [small]\nwidth: 5",
    "project/conf/callbacks/show.yaml": """
        show:
          _target_: pkg.task.Show
          function: {_target_: torch.nn.LeakyReLU, negative_slope: "${slope}"}
    """,
}


@pytest.fixture
def command(cli, monkeypatch):
    write_files(TREE)
    monkeypatch.chdir("project")

    def command(*words, status=0):
        found, output = cli(*words)
        assert found == status, output
        return output

    return command


@pytest.mark.long
def test_a_run_from_a_tree_is_resumed_evaluated_and_used_from_another_folder(command, monkeypatch, tmp_path):
    run, whole = tmp_path / "run", tmp_path / "whole"
    command("--config-dir", "conf", f"run_dir={whole}", "max_length.steps=3", "slots=2")
    command("--config-dir", "conf", f"run_dir={run}", "max_length.steps=1", "slots=2")
    command("--config-dir", "conf", f"run_dir={run}", "max_length.steps=2", "slots=2", "resume=auto")
    assert "recipe.net" in command("--config-dir", "conf", f"resume={run}", "model=large", status=2)
    monkeypatch.chdir(tmp_path)
    command("resume=run", "max_length.steps=3")
    assert (run / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert [record["numbers"]["shown"] for record in records(run, "logged.jsonl")] == [-0.25] * 3

    command("evaluate", "run", "--weights", "last", "--out", "metrics.json")
    last = json.loads((run / "summary.json").read_text())["validation"]
    assert json.loads(Path("metrics.json").read_text())["loss"] == pytest.approx(last["loss"])
    command("predict", "run", "--out", "rows.jsonl")
    assert [len(row["y"]) for row in records(tmp_path, "rows.jsonl")] == [2] * 8


@pytest.mark.long
def test_a_tree_is_checked_and_swept(command):
    command("check", "--config-dir", "conf", "model=large")
    assert "pkg.nets.liner" in command("check", "--config-dir", "conf", "model.net._target_=pkg.nets.liner", status=2)
    command("-m", "--config-dir", "conf", "model=small,large", "slope=0.5", "run_dir=sweep")
    jobs = [Path("sweep", job["folder"]) for job in json.loads(Path("sweep/sweep.json").read_text())["jobs"]]
    assert [len(load_file(job / "model.safetensors")["bias"]) for job in jobs] == [2, 10]
    assert [records(job, "logged.jsonl")[0]["numbers"]["shown"] for job in jobs] == [-0.5] * 2
