"""Which changes of the config a resume accepts, reports or refuses."""

import pytest

from launcher import AMPConfig, Refusal
from launcher.config.schema import Config
from launcher.runs.resume import carry_over
from tests.toys import Toy, weight


def reported(earlier, config):
    messages = []
    carry_over(earlier, config, messages.append)
    return [message.split()[0] for message in messages]


def test_a_run_that_began_without_tf32_keeps_that():
    for off in (False, "recipe"):
        assert carry_over(Config(tf32=off), Config(), pytest.fail).tf32 == off
    assert reported(Config(tf32=True), Config()) == reported(Config(), Config(tf32=False)) == ["tf32"]


def test_the_memory_of_simulated_gpus_may_change():
    assert reported(Config(), Config(simulated_memory_gb=1.0)) == []


def test_arguments_are_treated_as_their_group_but_paths_may_move():
    earlier = Config(recipe={"_target_": "/a/net.py:Net", "data": "/a"})
    moved = Config(recipe={"_target_": "/b/net.py:Net", "data": "/b"}, logger={"log_dir": "b"})
    assert reported(earlier, moved) == ["recipe._target_", "recipe.data"]
    with pytest.raises(Refusal, match=r"recipe\.width=2"):
        reported(earlier, Config(recipe=earlier.recipe | {"width": 2}))


def test_amp_keys_count_only_if_amp_is_on():
    assert reported(Config(), Config(amp=AMPConfig(hysteresis=2))) == []
    with pytest.raises(Refusal, match=r"amp\.hysteresis=2"):
        reported(Config(amp=AMPConfig(True)), Config(amp=AMPConfig(True, hysteresis=2)))


class Scaled(Toy):
    def __init__(self, factor=2, **others):
        super().__init__(**others)
        self.factor = factor + 0

    def loss(self, model, batch):
        return model(batch).mean() * self.factor


def test_an_arguments_own_default_is_no_change(toy):
    folder = toy(Scaled, "max_length.steps=1", slots=1).run_dir
    config = (folder / "config.yaml").read_text()
    for override, advice in [("recipe.factor=null", "recipe.factor=2"), ("optimizer.maximize=true", "maximize=false")]:
        with pytest.raises(Refusal, match=f"Use .*{advice},"):
            toy(Scaled, override, slots=1, resume=folder)
    assert (folder / "config.yaml").read_text() == config
    defaults = ("recipe.factor=2", "recipe.start=0.0", f"recipe.train={[1.0] * 8}", "optimizer.dampening=0")
    assert weight(toy(Scaled, *defaults, "max_length.steps=2", slots=1, resume=folder)) == -4
    assert weight(toy(Scaled, "max_length.steps=3", slots=1, resume="auto", run_dir=folder)) == -6
