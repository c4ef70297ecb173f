import pytest
import torch

from launcher import Loader
from launcher.data.loader import internal_of
from launcher.distributed.context import Context
from launcher.distributed.team import Team


@pytest.fixture
def team():
    """One slot, in this process."""
    return Team(Context(torch.device("cpu")))


@pytest.fixture
def loader(team):
    """Makes a `Loader` whose micro-batches are plain lists of examples."""
    return lambda dataset, **options: Loader(dataset, team, **{"global_batch_size": 4, "collate": list} | options)


@pytest.fixture
def read():
    """The examples in some steps."""
    return lambda steps: [x for step in steps for micro in internal_of(step).local_micro_batches() for x in micro.batch]
