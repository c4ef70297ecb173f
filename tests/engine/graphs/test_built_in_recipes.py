"""The built-in recipes have graphs by default. Those replay nearly all passes, and change no bit."""

import pytest

from tests.engine.graphs.recipes import passes

pytestmark = [pytest.mark.gpus(1), pytest.mark.long]
JOB = ("amp.level=O1", "amp.init_scale=64", "validate.every=5")


@pytest.mark.parametrize(
    "options",
    [
        "recipe=mnist recipe.n_filters1=2 recipe.n_filters2=2 recipe.channels_last=true",
        "recipe=gpt recipe.width=16 recipe.context=8 recipe.dropout=0.1 recipe.validation_tokens=64",
        "recipe=gan recipe.width=8",
    ],
)
def test_only_the_first_step_is_eager(both_ways, options):
    run = both_ways(None, *options.split(), *JOB)
    replayed, eager = passes(run)
    assert replayed == 9 * eager, run.summary["cuda_graphs"]
