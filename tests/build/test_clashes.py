"""A name that the launcher uses on a recipe, and that is something else there, is refused."""

import functools
import pickle

import pytest
import torch

from launcher import Recipe, Refusal
from launcher.api.progress import current_run
from launcher.build.engine import build_engine, build_recipe
from launcher.config.schema import Config
from launcher.config.targets import Given
from launcher.distributed.context import Context
from tests.toys import Toy


def build(recipe, **keys):
    config = Config(global_batch_size=1, device="cpu", optimizer={"_target_": "torch.optim.SGD"}, **keys)
    return build_engine(build_recipe(config, lambda: Given(recipe)), config, Context(torch.device("cpu")))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("blocks", 4, r"calls blocks\(self, model\), but it is an attribute of the type int"),
        ("blocks", torch.nn.ModuleList(), "of the type ModuleList"),
        ("on_end", property(lambda self: 1 / 0), "it is a property"),
        ("order", functools.cached_property(lambda self: 1 / 0), "it is a property"),
        ("after_step", lambda self, model: None, r"it takes \(model\).\n.*after_step\(self, model, result\)"),
        ("export", lambda self, model, folder, more: None, r"it takes \(model, folder, more\)"),
        ("progress", 0.0, "another name"),
    ],
)
def test_a_clash_in_the_class_is_refused(name, value, message):
    with pytest.raises(Refusal, match=f"(?s)Mine.{name}.*{message}"):
        build(type("Mine", (Toy,), {name: value})())


@pytest.mark.parametrize("method", ["__init__", "dataset", "build_model"])
@pytest.mark.parametrize("name", ["blocks", "order", "after_step", "progress"])
def test_a_clash_is_refused_whenever_it_is_set(method, name):
    def setting(self, *arguments):
        setattr(self, name, 4)
        return getattr(Toy, method)(self, *arguments)

    with pytest.raises(Refusal, match=f"Mine.*{name}"):
        build(type("Mine", (Toy,), {method: setting})(), activation_checkpointing=True)


def test_a_mixin_that_a_default_would_hide_is_refused():
    class Mixin:
        def before_step(self, model):
            pass

    with pytest.raises(Refusal, match=r"(?s)Mixin.before_step would not be called.*class Mine\(Mixin, Recipe\)"):
        build(type("Mine", (Toy, Mixin), {})())
    build(type("Mine", (Mixin, Toy), {})())


def test_the_names_of_a_batch_loss_count_only_where_it_is_used():
    helpers = {"encode": lambda self, text: text, "batch_loss": lambda self, model, encoded: None}
    build(type("Mine", (Toy,), helpers)())
    with pytest.raises(Refusal, match=r"Mine.encode"):
        build(type("Mine", (Toy,), helpers | {"loss": Recipe.loss})())


def test_a_function_in_an_attribute_is_called_and_a_job_adds_no_attribute():
    recipe = Toy([3])
    recipe.collate = torch.tensor
    _, data = build(recipe)
    assert data.next_step().micro_steps[0].batch.dtype is torch.int64 and recipe.progress.total_steps == 1
    assert list(vars(pickle.loads(pickle.dumps(recipe)))) == ["data", "start", "collate"]


@pytest.mark.long
def test_a_compiled_loss_that_uses_progress_is_noticed_and_compiled_once():
    class Ranked(Toy):
        def loss(self, model, batch):
            return model(batch).mean() + self.progress.rank

    graphs, recipe = [], Ranked()
    engine, _ = build(recipe)
    loss = torch.compile(recipe.loss, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for was_used in (False, True, False):
        current_run().was_used = was_used
        loss(engine.model, torch.ones(1))
        assert current_run().was_used
    assert len(graphs) == 1
