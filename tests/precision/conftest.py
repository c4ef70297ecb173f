import pytest
import torch

from launcher.config.amp import AMPConfig
from launcher.precision.levels import Precision


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def precise(one_thread):
    """Makes a Precision from `amp.*` settings, applies it to a model if given one, and closes it after the test."""
    made = []

    def make(model=None, device="cpu", **settings):
        made.append(Precision(AMPConfig(**settings), torch.device(device)))
        if model is not None:
            made[-1].apply(model.to(device))
        return made[-1]

    torch.manual_seed(0)
    yield make
    for precision in reversed(made):
        precision.close()
