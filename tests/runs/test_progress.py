import pytest

from launcher.config.schema import Config
from launcher.runs.progress import describe_job


@pytest.mark.parametrize("job", [{"script": "train.py"}, {"recipe": {"_target_": "net.py:Net"}}])
def test_the_banner_names_simulated_gpus(job):
    assert "on 8 slots, simulated GPUs" in describe_job(Config(slots=8, nodes=1, device="simulated", **job))
    assert "simulated" not in describe_job(Config(slots=8, nodes=1, device="cuda", **job))
