"""A user's own Hydra tree: top-level keys, groups and resolvers."""

import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from launcher import Refusal
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.sweep import HydraSweep
from launcher.config.yaml_file import to_yaml
from tests.toys import write_files

TREE = {
    "conf/config.yaml": """
        defaults:
          - _self_
          - model: small
          - data: points
          - paths: default
          - hydra: default
          - logger: null
          - optional local: default
          - experiment: null
        task: fit
        recipe:
          _target_: task.py:Task
          net: ${model.net}
          folder: ${data.folder}
        optimizer: ${model.optimizer}
        global_batch_size: ${data.batch_size}
    """,
    "conf/model/small.yaml": """
        defaults:
          - optimizer: adam
        net: {_target_: torch.nn.Linear, in_features: 2, out_features: "${..width}"}
        width: 3
    """,
    "conf/model/large.yaml": "defaults: [small]\nwidth: 30",
    "conf/model/optimizer/adam.yaml": "{_target_: torch.optim.Adam, _partial_: true, lr: 0.01}",
    "conf/model/optimizer/sgd.yaml": "{_target_: torch.optim.SGD, _partial_: true, lr: 0.5}",
    "conf/data/points.yaml": "batch_size: 4\nfolder: ${paths.root}/points",
    "conf/paths/default.yaml": "root: /data\nlogs: logs",
    "conf/hydra/default.yaml": """
        run:
          dir: ${paths.logs}/${hydra:job.name}
        sweep:
          dir: ${paths.logs}/sweep
        job:
          name: ${task}
    """,
    "conf/experiment/long.yaml": """
        # @package _global_
        defaults:
          - override /model: large
          - override /logger: tensorboard
        data: {batch_size: 8}
    """,
    "task.py": "class Task:\n    def __init__(self, net=None, folder=None, width=1, login=None): ...",
}


@pytest.fixture(autouse=True)
def tree(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(TREE)


def composed(*overrides):
    return compose(Request(overrides, [] if any(text.startswith("config=") for text in overrides) else [Path("conf")]))


def config(*overrides):
    return composed(*overrides).config


def refused(*overrides):
    with pytest.raises(Refusal) as caught:
        composed(*overrides)
    return str(caught.value)


def linear(width, **more):
    return {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": width, **more}


def test_groups_and_keys_reach_the_job_through_interpolations():
    first = composed()
    job = first.config
    assert job.recipe == {"_target_": f"{Path.cwd()}/task.py:Task", "net": linear(3), "folder": "/data/points"}
    assert job.optimizer == {"_target_": "torch.optim.Adam", "lr": 0.01} and job.global_batch_size == 4
    assert job.run_dir == f"{Path.cwd()}/logs/fit" and first.notes == []
    assert config("config=conf/config.yaml") == job
    Path("saved.yaml").write_text(to_yaml(job))
    assert vars(config("config=saved.yaml")) == vars(job) | {"run_dir": None}


def test_groups_and_keys_can_be_overridden_on_either_side():
    job = config("model=large", "model/optimizer=sgd", "paths.root=/mnt", "+model.net.bias=false", "optimizer.lr=2")
    assert (job.recipe["net"], job.recipe["folder"]) == (linear(30, bias=False), "/mnt/points")
    assert job.optimizer == {"_target_": "torch.optim.SGD", "lr": 2}
    assert config("recipe.net.out_features=7").recipe["net"] == linear(7)


def test_an_experiment_wins_over_the_choices_of_the_root_file():
    job = config("experiment=long")
    assert (job.recipe["net"], job.global_batch_size, job.logger["log_dir"]) == (linear(30), 8, "tensorboard")


def test_a_sweeps_folder_may_come_from_own_keys():
    assert HydraSweep(Request(["model=small,large", "paths.logs=out"], [Path("conf")])).folder == "out/sweep"


def test_a_users_option_is_used_in_place_of_a_built_in_one():
    write_files({"mine/optimizer/adam.yaml": "{_target_: torch.optim.Adam, _partial_: true, lr: 0.25}"})
    job = compose(Request(["optimizer=adam"], [Path("mine")])).config
    assert job.optimizer == {"_target_": "torch.optim.Adam", "lr": 0.25}


def test_a_whole_recipe_may_be_an_interpolation():
    write_files({"job.yaml": "model: {_target_: task.py:Task, width: 2}\nrecipe: ${model}", "task.yaml": "seed: 5"})
    job = config("config=job.yaml", "recipe.folder=a", "model.width=4")
    assert (job.recipe, job.seed) == ({"_target_": f"{Path.cwd()}/task.py:Task", "width": 4, "folder": "a"}, 5)


HELPER = "sizes:\n  width: 3\nrecipe:\n  _target_: task.py:Task\n  width: ${sizes.width}\n"


@pytest.mark.parametrize(
    "reference", ["${sizes.width}", "${..sizes.width}", "${oc.select:sizes.width,1}", "${sizes[width]}"]
)
def test_an_interpolation_makes_a_key_known(reference):
    Path("job.yaml").write_text(HELPER.replace("${sizes.width}", reference))
    assert config("config=job.yaml").recipe["width"] == 3
    assert config("config=job.yaml", "sizes.width=4").recipe["width"] == 4


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.widht=4", "Did you mean model.width?"),
        ("modle.width=4", "Did you mean model.width?"),
        ("+data.unheard_of=1", "There is no key data.unheard_of"),
        ("model=larg", "Did you mean model=large?"),
        ("slot=2", "Did you mean slots?"),
        ("experiment=typo", "Did you mean slots?"),
        ("experiment=no_header", "@package _global_"),
        ("config=job.yaml", "There is no key sizes.width"),
    ],
)
def test_a_typo_is_still_refused(overrides, words):
    head = "# @package _global_\n"
    files = {"typo": f"{head}slot: 2", "no_header": "slots: 2"}
    write_files({f"conf/experiment/{name}.yaml": text for name, text in files.items()})
    Path("job.yaml").write_text(HELPER.replace("${sizes.width}", "\\${sizes.width}"))
    assert words in refused(overrides)


def test_keys_without_an_effect_are_named_and_never_resolved():
    write_files({"conf/trainer/default.yaml": "max_epochs: 3\nroot: ${oc.env:NOT_SET}\nneeded: ???"})
    (note,) = composed("+trainer=default").notes
    assert "trainer.max_epochs (the launcher's is max_length.epochs), trainer.root, trainer.needed." in note
    write_files({"conf/experiment/more.yaml": "# @package _global_\ndata: {batch_sise: 2}"})
    (note,) = composed("experiment=more").notes
    assert note.endswith("no effect: data.batch_sise.")
    (note,) = composed("data.batch_size=2", "global_batch_size=16").notes
    assert note.endswith("no effect: data.batch_size (the launcher's is global_batch_size).")


@pytest.mark.parametrize(("written", "saved"), [("${oc.env:MY_PASSWORD}",) * 2, ("hunter2hunter2", "'***'")])
def test_a_secret_from_an_own_key_stays_hidden(monkeypatch, written, saved):
    monkeypatch.setenv("MY_PASSWORD", "hunter2hunter2")
    write_files({"job.yaml": f"db:\n  password: {written}\nrecipe: task.py:Task\nrecipe.login: ${{db.password}}"})
    job = config("config=job.yaml", "recipe.net=${db}")
    assert job.recipe["login"] == job.recipe["net"]["password"] == "hunter2hunter2"
    assert f"login: {saved}" in to_yaml(job) and f"password: {saved}" in to_yaml(job)


RESOLVERS = """
import pathlib
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("test_times", lambda a, b: a * b)
OmegaConf.register_new_resolver("test_pair", lambda a: (a, pathlib.Path("b")))
OmegaConf.register_new_resolver("test_object", lambda: object())
class Task: ...
"""


def test_the_recipes_module_registers_resolvers(request):
    for name in ("times", "pair", "object"):
        request.addfinalizer(lambda name=name: OmegaConf.clear_resolver(f"test_{name}"))
    Path("with_resolvers.py").write_text(RESOLVERS)
    recipe = "recipe=with_resolvers.py:Task"
    job = config(recipe, "seed='${test_times:${model.width},2}'", "recipe.pair=${test_pair:1}")
    assert (job.seed, job.recipe["pair"]) == (6, [1, "b"])
    assert "There is no resolver test_tims" in refused(recipe, "seed=${test_tims:2,3}")
    assert "value of type object" in refused(recipe, "recipe.x=${test_object:}")
    Path("broken.py").write_text("import not_installed")
    assert "No module named 'not_installed'" in refused("recipe=broken.py:Task", "seed=${test_plus:2,3}")
