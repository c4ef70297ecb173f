import pytest

from launcher.distributed.accelerator import is_simulated
from tests.toys import same_weights


@pytest.fixture
def on_gpus(train):
    """A short job with deterministic kernels. Simulated GPUs have no others."""

    def on_gpus(recipe, *overrides, **settings):
        defaults = {"slots": 1, "global_batch_size": 8, "max_length.steps": 10, "reproducible": not is_simulated()}
        typed = {text.partition("=")[0] for text in overrides}
        defaults = {key: value for key, value in defaults.items() if key not in typed}
        return train(recipe, *overrides, **defaults | {"device": "cuda"} | settings)

    return on_gpus


@pytest.fixture
def both_ways(on_gpus):
    """Trains without and with graphs, requires the same bits, and returns the run with graphs."""

    def both_ways(recipe, *overrides, **settings):
        eager, replayed = (on_gpus(recipe, *overrides, **settings, cuda_graphs=flag) for flag in (False, True))
        assert eager.summary["cuda_graphs"]["replayed"] == 0
        assert (replayed.run_dir / "metrics.jsonl").read_text() == (eager.run_dir / "metrics.jsonl").read_text()
        assert same_weights(replayed, eager)
        return replayed

    return both_ways
